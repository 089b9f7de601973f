// What a call runs on.
#pragma once

#include "cpu/dispatch.h"
#include "cpu/tuning.h"

namespace gradops {

struct Machine {
  const Isa& isa;
  Element element;
  Index threads;
  Index work_per_thread = kWorkPerThread;

  const Kernels& kernels() const { return isa.kernels[static_cast<int>(element)]; }
  Index lanes() const { return isa.vector_bytes / sum_bytes(element); }
  Index vectors(Index channels) const { return ceil_div(channels, lanes()); }
  Index bytes_of_sums(Index count) const { return count * sum_bytes(element); }
  bool sums_in_place() const { return element_bytes(element) == sum_bytes(element); }
  Index wanted_tasks() const { return threads == 1 ? 1 : threads * kTasksPerThread; }

  // With only as many threads as this much work is worth.
  Machine for_work(double work) const {
    const double worth = work / work_per_thread;
    return {isa, element, worth >= threads ? threads : max(1, static_cast<Index>(worth)),
            work_per_thread};
  }
  Machine for_moving(double elements) const { return for_work(elements / lanes() * kMoveWork); }
};

inline const void* advance(const void* data, Index bytes) {
  return static_cast<const std::byte*>(data) + bytes;
}
inline void* advance(void* data, Index bytes) { return static_cast<std::byte*>(data) + bytes; }

}  // namespace gradops
