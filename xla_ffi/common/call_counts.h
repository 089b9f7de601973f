// Counts the calls that each kernel serves, by which tests prove that it ran.
#pragma once

#include <atomic>

#include "common/arithmetic.h"

namespace gradops {

// What explain() shows: a string literal.
using KernelName = const char*;

// A list that only grows, so that counting takes no lock.
class CallCounts {
 public:
  void add(KernelName kernel) {
    for (Entry* entry = first_.load(); entry; entry = entry->next) {
      if (entry->kernel != kernel) continue;
      entry->calls.fetch_add(1, std::memory_order_relaxed);
      return;
    }
    auto* const entry = new Entry{kernel, 1, first_.load()};
    while (!first_.compare_exchange_weak(entry->next, entry)) {
    }
  }

  // Calls visit(kernel, calls). A kernel may come more than once.
  template <class Visit>
  void for_each(Visit visit) const {
    for (Entry* entry = first_.load(); entry; entry = entry->next) {
      visit(entry->kernel, entry->calls.load());
    }
  }

 private:
  struct Entry {
    KernelName kernel;
    std::atomic<Index> calls;
    Entry* next;
  };
  std::atomic<Entry*> first_{nullptr};
};

}  // namespace gradops
