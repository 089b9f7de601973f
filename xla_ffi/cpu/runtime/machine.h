// What a call runs on: an instruction set, for one element type, and a number of threads.
#pragma once

#include "common/arrays.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/tuning.h"

namespace gradops {

struct Machine {
  const Isa& isa;
  Element element;
  Index threads;
  Index work_per_thread = kWorkPerThread;
  bool are_awake = false;  // the threads, since the call as a whole needs them

  template <class Table>
  const Table& kernels() const {
    return kernels_of<Table>(isa.build, element);
  }
  Index lanes() const { return isa.vector_bytes / sum_bytes(element); }
  Index vectors(Index channels) const { return ceil_div(channels, lanes()); }
  Index bytes_of_sums(Index count) const { return count * sum_bytes(element); }
  bool sums_in_place() const { return element_bytes(element) == sum_bytes(element); }
  Index wanted_tasks() const { return threads == 1 ? 1 : threads * kTasksPerThread; }

  // With only as many threads as this much work is worth. The caller pays to wake the first. The
  // others cost it nothing, so far less work is worth one more.
  Machine for_work(double work) const {
    constexpr double kCheaper = 8;
    const double first = work / work_per_thread, worth = kCheaper * first;
    const Index own = first < 2 && !are_awake ? 1
                      : worth >= threads      ? threads
                                              : max(1, static_cast<Index>(worth));
    return {isa, element, own, work_per_thread, own > 1};
  }
  Machine for_moving(double elements) const { return for_work(elements / lanes() * kMoveWork); }
};

}  // namespace gradops
