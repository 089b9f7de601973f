// Integer helpers, safe to use from code built for any instruction set.
#pragma once

#include <cstdint>

// The linker keeps one copy of an inline function, and that could be the AVX one. So whatever
// baseline code and kernels share must never be emitted out of line. Unoptimised checks, which
// would spend most of their time inlining, define this themselves and link the baseline first.
#ifdef __CUDACC__
#define GRADOPS_INLINE __host__ __device__ __forceinline__
#elif !defined(GRADOPS_INLINE)
#define GRADOPS_INLINE [[gnu::always_inline]] inline
#endif

namespace gradops {

using Index = std::int64_t;

GRADOPS_INLINE constexpr Index min(Index a, Index b) { return a < b ? a : b; }
GRADOPS_INLINE constexpr Index max(Index a, Index b) { return a < b ? b : a; }
GRADOPS_INLINE constexpr Index clamp(Index a, Index low, Index high) {
  return max(low, min(a, high));
}

// These take any numerator and a positive denominator.
GRADOPS_INLINE constexpr Index floor_div(Index a, Index b) {
#ifndef __CUDACC__
  // On older x86 cores, 32-bit division is several times faster.
  if (!__builtin_constant_p(b) && ((a | b) >> 32) == 0) {
    return static_cast<std::uint32_t>(a) / static_cast<std::uint32_t>(b);
  }
#endif
  return a / b - (a % b < 0);
}
GRADOPS_INLINE constexpr Index ceil_div(Index a, Index b) { return floor_div(a + b - 1, b); }
GRADOPS_INLINE constexpr Index modulo(Index a, Index b) { return a - floor_div(a, b) * b; }
GRADOPS_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// The smallest size that cuts `total` into as few pieces as size `most` would.
GRADOPS_INLINE constexpr Index even_piece(Index total, Index most) {
  return ceil_div(total, ceil_div(total, max(most, 1)));
}

struct Range {
  Index begin, end;
  GRADOPS_INLINE constexpr Index size() const { return end - begin; }
};

// Piece number `index` of [0, total), cut into pieces of `size`.
GRADOPS_INLINE constexpr Range piece(Index index, Index size, Index total) {
  return {index * size, min((index + 1) * size, total)};
}

// Takes the fastest-changing coordinate, one of `extent`, off a flat index.
GRADOPS_INLINE constexpr Index take_coordinate(Index& flat, Index extent) {
  const Index whole = flat;
  flat = floor_div(whole, extent);
  return whole - flat * extent;
}

// A view of an array.
template <class T>
struct List {
  const T* data = nullptr;
  Index size = 0;
  GRADOPS_INLINE const T* begin() const { return data; }
  GRADOPS_INLINE const T* end() const { return data + size; }
  GRADOPS_INLINE const T& operator[](Index i) const { return data[i]; }
  GRADOPS_INLINE List slice(Range range) const { return {data + range.begin, range.size()}; }
};

}  // namespace gradops
