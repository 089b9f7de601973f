// Vectors of the instruction set being compiled for, and moves between them and arrays.
//
// Everything under kernels/ lives in that instruction set's namespace and calls no inline code from
// outside it, the standard library's included, except what is marked GRADOPS_INLINE.
#pragma once

#include <cstdint>
#include <utility>

#include "common/element.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define GRADOPS_UNROLL _Pragma("GCC unroll 32")

namespace gradops::GRADOPS_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kRegisters = 32;
#else
inline constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
// Moves through this keep their type, which memcpy loses at the price of register spills.
template <class V>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  V lanes;
};
template <class T, int N>
using Lanes = typename VectorOf<T, N>::type;

template <class E>
inline constexpr int kLanes = kVectorBytes / sizeof(Sum<E>);

// A register's worth of elements, widened to their sum type, and as many integers of that width.
template <class E>
using Vec = Lanes<Sum<E>, kLanes<E>>;
template <class E>
using LaneInt = std::conditional_t<sizeof(Sum<E>) == 8, std::int64_t, std::int32_t>;
template <class E>
using Ints = Lanes<LaneInt<E>, kLanes<E>>;

template <class E>
inline constexpr bool kIsHalf = sizeof(E) == 2;

template <class V, class T>
GRADOPS_INLINE V broadcast(T value) {
  return value - V{};  // adding zero would turn -0 into +0
}

// Reads the first `count` lanes, each a T, and zeroes the others. Touches no other memory.
template <class V, class T>
GRADOPS_INLINE V read_lanes(const T* from, Index count) {
  constexpr Index kCount = sizeof(V) / sizeof(T);
  if (__builtin_expect(count >= kCount, 1))
    return reinterpret_cast<const Unaligned<V>*>(from)->lanes;
  V v{};
#if defined(__AVX512F__)
  const std::uint64_t mask = (std::uint64_t{1} << (count * sizeof(T))) - 1;
  if constexpr (sizeof v == 64) return (V)_mm512_maskz_loadu_epi8(mask, from);
  if constexpr (sizeof v == 32) return (V)_mm256_maskz_loadu_epi8(mask, from);
  if constexpr (sizeof v == 16) return (V)_mm_maskz_loadu_epi8(mask, from);
#elif defined(__AVX2__)
  if constexpr (sizeof v == 32) {
    const auto mask = Ints<float>{0, 1, 2, 3, 4, 5, 6, 7} < int(count * sizeof(T) / 4);
    return (V)_mm256_maskload_ps(reinterpret_cast<const float*>(from), (__m256i)mask);
  }
#endif
  GRADOPS_UNROLL
  for (int i = 0; i < kCount - 1; ++i) {
    if (i < count) v[i] = static_cast<std::remove_cvref_t<decltype(v[0])>>(from[i]);
  }
  return v;
}

template <class V, class T>
GRADOPS_INLINE void write_lanes(T* to, V v, Index count) {
  constexpr Index kCount = sizeof(V) / sizeof(T);
  if (__builtin_expect(count >= kCount, 1)) {
    reinterpret_cast<Unaligned<V>*>(to)->lanes = v;
    return;
  }
#if defined(__AVX512F__)
  const std::uint64_t mask = (std::uint64_t{1} << (count * sizeof(T))) - 1;
  if constexpr (sizeof v == 64) return _mm512_mask_storeu_epi8(to, mask, (__m512i)v);
  if constexpr (sizeof v == 32) return _mm256_mask_storeu_epi8(to, mask, (__m256i)v);
  if constexpr (sizeof v == 16) return _mm_mask_storeu_epi8(to, mask, (__m128i)v);
#endif
  // AVX2's masked store is slower than this on AMD.
  GRADOPS_UNROLL
  for (int i = 0; i < kCount - 1; ++i) {
    if (i < count) to[i] = static_cast<T>(v[i]);
  }
}

// Lane i of the result is lane index[i] of v, modulo the number of lanes.
template <class V, class I>
GRADOPS_INLINE V permute(V v, I index) {
#if defined(__clang__)
  constexpr int kCount = sizeof v / sizeof v[0];
  V result;
  GRADOPS_UNROLL
  for (int i = 0; i < kCount; ++i) result[i] = v[index[i] & (kCount - 1)];
  return result;
#else
  return __builtin_shuffle(v, index);
#endif
}

// Alternates the lanes of a and b, from lane kFirst of each on.
template <int kFirst, class T, int... kLane>
GRADOPS_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes<T>)...);
#else
  return __builtin_shuffle(a, b, Ints<T>{(kFirst + kLane / 2 + kLane % 2 * kLanes<T>)...});
#endif
}

template <class T>
GRADOPS_INLINE void transpose(Vec<T> (&rows)[kLanes<T>]) {
  constexpr int kHalf = kLanes<T> / 2;
  constexpr std::make_integer_sequence<int, kLanes<T>> kAll;
  GRADOPS_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes<T>); ++round) {
    Vec<T> mixed[kLanes<T>];
    GRADOPS_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = interleave<0, T>(rows[i], rows[kHalf + i], kAll);
      mixed[2 * i + 1] = interleave<kHalf, T>(rows[i], rows[kHalf + i], kAll);
    }
    GRADOPS_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) rows[i] = mixed[i];
  }
}

// Converts integer lanes to another width. The values must fit; narrow lanes are unsigned.
template <class To, class From>
GRADOPS_INLINE To resize_lanes(From v) {
  // GCC splits these conversions into many small steps.
  [[maybe_unused]] constexpr int kFrom = sizeof v[0], kTo = sizeof(To) / (sizeof v / kFrom);
#if defined(__AVX512F__)
  constexpr __mmask16 kAll = 0xffff;  // the unmasked forms trip -Wmaybe-uninitialized in GCC 12
  if constexpr (kFrom == 1 && kTo == 4) return (To)_mm512_maskz_cvtepu8_epi32(kAll, (__m128i)v);
  if constexpr (kFrom == 2 && kTo == 4) return (To)_mm512_maskz_cvtepu16_epi32(kAll, (__m256i)v);
  if constexpr (kFrom == 4 && kTo == 1) return (To)_mm512_maskz_cvtepi32_epi8(kAll, (__m512i)v);
  if constexpr (kFrom == 4 && kTo == 2) return (To)_mm512_maskz_cvtepi32_epi16(kAll, (__m512i)v);
#elif defined(__AVX2__)
  if constexpr (kFrom == 1 && kTo == 4) {
    return (To)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)v));
  }
  if constexpr (kFrom == 2 && kTo == 4) return (To)_mm256_cvtepu16_epi32((__m128i)v);
  if constexpr (kFrom == 4 && kTo <= 2) {
    const __m256i low_bits = (__m256i)(v & ((1 << (8 * kTo)) - 1));
    const __m128i words =
        _mm_packus_epi32(_mm256_castsi256_si128(low_bits), _mm256_extracti128_si256(low_bits, 1));
    if constexpr (kTo == 2) return (To)words;
    if constexpr (kTo == 1) return (To)_mm_cvtsi128_si64(_mm_packus_epi16(words, words));
  }
#endif
  return __builtin_convertvector(v, To);
}

}  // namespace gradops::GRADOPS_ISA
