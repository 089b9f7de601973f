// Finds the allocation that a buffer lies in, which XLA does not tell a handler.
//
// glibc gives a large allocation a mapping of its own, and writes the size at its start. Linux's
// list of mappings is no substitute: it merges neighbours, whoever owns them.
#pragma once

#include <cstdint>

namespace gradops {

using Address = std::uintptr_t;

struct Extent {
  Address begin = 0, end = 0;

  bool holds(Extent part) const { return begin <= part.begin && part.end <= end; }
};

// The mapping that glibc made for the 64-byte aligned allocation round `buffer`, and will remove
// when that is freed. Empty if there is none, as in a heap or with another malloc, or if its start
// is too far to look for.
Extent mapped_block_round(Extent buffer);

}  // namespace gradops
