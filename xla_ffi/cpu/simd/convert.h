// Loads and stores of any element type. Half types widen exactly and narrow to nearest even.
#pragma once

#include "cpu/simd/vectors.h"

namespace gradops::GRADOPS_ISA {

using HalfBits = Lanes<std::uint16_t, kLanes<float>>;
using FloatBits = Lanes<std::uint32_t, kLanes<float>>;

GRADOPS_INLINE Vec<float> widen(HalfBits half, BFloat16) {
  return (Vec<float>)(resize_lanes<FloatBits>(half) << 16);
}

// Rounds to bfloat16, which is then the upper half of each lane. A NaN is made quiet.
GRADOPS_INLINE FloatBits bfloat16_bits(Vec<float> v) {
  const FloatBits bits = (FloatBits)v;
  const FloatBits rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return v == v ? rounded : bits | 0x400000;
}

GRADOPS_INLINE HalfBits narrow(Vec<float> v, BFloat16) {
#if defined(__AVX512BF16__)
  // This flushes subnormals, as the dot instruction beside it does.
  return (HalfBits)_mm512_cvtneps_pbh(v);
#else
  return resize_lanes<HalfBits>(bfloat16_bits(v) >> 16);
#endif
}

GRADOPS_INLINE Vec<float> widen(HalfBits half, Float16) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)half);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)half);
#elif defined(__aarch64__) && !defined(GRADOPS_VECTOR_BYTES)
  return vcvt_f32_f16((float16x4_t)half);
#else
  const Ints<float> bits = resize_lanes<Ints<float>>(half), size = bits & 0x7fff;
  // Through an integer, because float32 subnormals are flushed.
  const auto subnormal = (Ints<float>)(__builtin_convertvector(size, Vec<float>) * 0x1p-24f);
  const Ints<float> normal = (size << 13) + ((127 - 15) << 23);
  const Ints<float> wide = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
  return (Vec<float>)((FloatBits)wide | (FloatBits)(bits ^ size) << 16);
#endif
}

GRADOPS_INLINE HalfBits narrow(Vec<float> v, Float16) {
#if defined(__AVX512F__)
  return (HalfBits)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (HalfBits)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__) && !defined(GRADOPS_VECTOR_BYTES)
  return (HalfBits)vcvt_f16_f32(v);
#else
  const FloatBits bits = (FloatBits)v, size = bits & 0x7fffffff;
  const auto magnitude = (Vec<float>)size;
  // Floats near one half are spaced like float16 subnormals, so the addition does the rounding.
  const FloatBits subnormal = (FloatBits)(magnitude + 0.5f) - 0x3f000000;
  const FloatBits normal = (size - ((127 - 15) << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const FloatBits special = v == v ? FloatBits{} + 0x7c00 : FloatBits{} + 0x7e00;
  const FloatBits half = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : special;
  return resize_lanes<HalfBits>(half | (bits ^ size) >> 16);
#endif
}

// With a count, these touch that many elements at most; missing lanes load as zero. Integers
// are only carried, as the bits of a float.
template <class E>
GRADOPS_INLINE Vec<E> load(const E* from, Index count = kLanes<E>) {
  if constexpr (kIsHalf<E>) {
    return widen(read_lanes<HalfBits>(from, count), E{});
  } else if constexpr (std::is_integral_v<E>) {
    return (Vec<E>)resize_lanes<Ints<E>>(read_lanes<Lanes<E, kLanes<E>>>(from, count));
  } else {
    return read_lanes<Vec<E>>(from, count);
  }
}

template <class E>
GRADOPS_INLINE void store(E* to, Vec<E> v, Index count = kLanes<E>) {
  if constexpr (kIsHalf<E>) {
    write_lanes(to, narrow(v, E{}), count);
  } else if constexpr (std::is_integral_v<E>) {
    write_lanes(to, resize_lanes<Lanes<E, kLanes<E>>>((Ints<E>)v), count);
  } else {
    write_lanes(to, v, count);
  }
}

// Stores even[0], odd[0], even[1] and so on: `count` elements at most.
template <class E>
GRADOPS_INLINE void store_interleaved(E* to, Vec<E> even, Vec<E> odd, Index count = 2 * kLanes<E>) {
  constexpr int kCount = kLanes<E>;
  store(to, shuffle<Sum<E>, interleaved<1, kCount, false, kCount>>(even, odd), count);
  if (count <= kCount) return;
  store(to + kCount, shuffle<Sum<E>, interleaved<1, kCount, true, kCount>>(even, odd),
        count - kCount);
}

template <class E>
GRADOPS_INLINE Sum<E> load_one(const E* from) {
  if constexpr (kIsHalf<E>) {
    return load(from, 1)[0];
  } else {
    return *from;
  }
}

template <class E>
GRADOPS_INLINE void store_one(E* to, Sum<E> value) {
  if constexpr (kIsHalf<E>) {
    store(to, broadcast<Vec<E>>(value), 1);
  } else {
    *to = value;
  }
}

// As integers, these order like the magnitudes, with NaN above infinity.
GRADOPS_INLINE Ints<float> magnitude_bits(Vec<float> v) { return (Ints<float>)v & INT32_MAX; }

// The two must not overlap.
template <class To, class From>
GRADOPS_INLINE void convert(To* to, const From* from, Index count) {
  if (count < kLanes<To>) return store(to, load(from, count), count);
  const Index last = count - kLanes<To>;
  for (Index i = 0; i < last; i += kLanes<To>) store(to + i, load(from + i));
  store(to + last, load(from + last));
}

// Pixels of under a vector, as two pieces of kCount or fewer elements that may overlap.
template <int kCount, class E>
GRADOPS_INLINE void copy_narrow_pixels(E* to, Index to_step, const E* from, Index from_step,
                                       Index count, Index channels) {
  if constexpr (kCount > 1) {
    if (channels < kCount)
      return copy_narrow_pixels<kCount / 2>(to, to_step, from, from_step, count, channels);
  }
  const Index last = channels - kCount;
  for (; count > 0; --count, to += to_step, from += from_step) {
    __builtin_memcpy(to, from, kCount * sizeof(E));
    __builtin_memcpy(to + last, from + last, kCount * sizeof(E));
  }
}

// Converts `channels` elements of each of `count` pixels.
template <class To, class From>
void convert_pixels(To* to, Index to_step, const From* from, Index from_step, Index count,
                    Index channels) {
  if (to_step == channels && from_step == channels) return convert(to, from, count * channels);
  if constexpr (std::is_same_v<To, From>) {
    if (0 < channels && channels < kLanes<To>) {
      return copy_narrow_pixels<kLanes<To> / 2>(to, to_step, from, from_step, count, channels);
    }
  }
  for (; count > 0; --count, to += to_step, from += from_step) convert(to, from, channels);
}

// Fills whole vectors, with zeros after the last element.
template <class To, class E>
GRADOPS_INLINE void convert_padded(To* to, const E* from, Index count) {
  for (Index i = 0; i < count; i += kLanes<E>) store(to + i, load(from + i, count - i));
}

template <class E>
GRADOPS_INLINE void fill_with(E* to, Index count, Sum<E> value) {
  Index i = 0;
  for (; i + kLanes<E> <= count; i += kLanes<E>) store(to + i, broadcast<Vec<E>>(value));
  // The last vector overlaps the one before, if there is one.
  if (i < count)
    store(to + max(0, count - kLanes<E>), broadcast<Vec<E>>(value), min(count, kLanes<E>));
}

template <class E>
GRADOPS_INLINE void zero(E* to, Index count) {
  fill_with(to, count, 0);
}

template <class E>
void zero_pixels(E* to, Index step, Index count, Index channels) {
  if (step == channels) return zero(to, count * channels);
  for (; count > 0; --count, to += step) zero(to, channels);
}

}  // namespace gradops::GRADOPS_ISA
