// Fetches memory a little at a time, in the midst of arithmetic. The hardware neither looks far
// enough ahead nor follows the kernels' orders. Addresses may lie outside the arrays.
#pragma once

#include "cpu/runtime/tuning.h"
#include "cpu/simd/vectors.h"

namespace gradops::GRADOPS_ISA {

GRADOPS_INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

template <class E>
GRADOPS_INLINE std::uintptr_t address_of(const E* array, Index offset) {
  return reinterpret_cast<std::uintptr_t>(array) + offset * sizeof(E);
}

// Moves through an array in order, by so many bytes for each unit of work.
struct Cursor {
  std::uintptr_t next = 0;
  Index rate = 0;

  template <int kWork>
  GRADOPS_INLINE void after() {
    // As many lines as a vector for each unit of work fills need no loop.
    constexpr Index kUsual = round_up(kWork * kVectorBytes, kCacheLine);
    const std::uintptr_t end = next + kWork * rate;
    GRADOPS_UNROLL
    for (Index offset = 0; offset < kUsual; offset += kCacheLine) prefetch(next + offset);
    for (std::uintptr_t line = next + kUsual; line < end; line += kCacheLine) prefetch(line);
    next = end;
  }
};

// Spreads a list of addresses, each moved by `offset`, evenly over a known amount of work.
class ListPrefetcher {
 public:
  ListPrefetcher() = default;
  ListPrefetcher(List<std::uintptr_t> addresses, Index offset, Index work)
      : addresses_(addresses),
        offset_(offset),
        rate_(ceil_div(addresses.size << kFractionBits, max(work, 1))) {}

  GRADOPS_INLINE void after(Index work) {
    const Index begin = done_ >> kFractionBits;
    done_ += work * rate_;
    const Index end = min(done_ >> kFractionBits, addresses_.size), offset = offset_;
    const std::uintptr_t* const addresses = addresses_.data;
    for (Index i = begin; i < end; ++i) prefetch(addresses[i] + offset);
  }

 private:
  static constexpr int kFractionBits = 10;
  List<std::uintptr_t> addresses_;
  Index offset_ = 0, rate_ = 0, done_ = 0;
};

}  // namespace gradops::GRADOPS_ISA
