// Moves a few channels between pixels, where they alternate, and planes of one channel each.
#pragma once

#include "cpu/simd/matrix.h"

namespace gradops::GRADOPS_ISA {

// Each number of channels up to this has shuffles of its own.
inline constexpr Index kMostInterleaved = 4;

// The shuffle by which shuffle_all takes in the lanes of vector kTaken, and keeps those so far.
template <class T, auto kSourceOf, int kTaken>
constexpr int merging(int lane) {
  const int source = kSourceOf(lane), vector = source / kLanes<T>;
  if (vector == kTaken) return kLanes<T> + source % kLanes<T>;
  return kTaken == 1 && vector == 0 ? source : lane;
}

// Lane i of the result is lane kSourceOf(i) of all the vectors together.
template <class T, auto kSourceOf, int kCount, int kTaken = kCount - 1>
GRADOPS_INLINE Vec<T> shuffle_all(const Vec<T> (&vectors)[kCount]) {
  if constexpr (kTaken == 0) {
    return vectors[0];
  } else {
    return shuffle<T, merging<T, kSourceOf, kTaken>>(
        shuffle_all<T, kSourceOf, kCount, kTaken - 1>(vectors), vectors[kTaken]);
  }
}

template <int kStep, int kFirst = 0>
constexpr int spaced(int lane) {
  return kFirst + lane * kStep;
}

template <int kChannels, int kVector, int kCount>
constexpr int alternating(int lane) {
  const int element = kVector * kCount + lane;
  return element % kChannels * kCount + element / kChannels;
}

// to[i] = from[i * kStep], for i < count.
template <int kStep, class E>
void gather_plane(Sum<E>* to, const E* from, Index count) {
  constexpr Index kCount = kLanes<E>;
  Vec<E> vectors[kStep];
  // The last vector would be read past the last element.
  for (; count > kCount; count -= kCount, to += kCount, from += kCount * kStep) {
    GRADOPS_UNROLL
    for (int v = 0; v < kStep; ++v) vectors[v] = load(from + v * kCount);
    store(to, shuffle_all<Sum<E>, spaced<kStep>>(vectors));
  }
  const Index span = (count - 1) * kStep + 1;
  GRADOPS_UNROLL
  for (int v = 0; v < kStep; ++v) {
    vectors[v] = v * kCount < span ? load(from + v * kCount, span - v * kCount) : Vec<E>{};
  }
  store(to, shuffle_all<Sum<E>, spaced<kStep>>(vectors), count);
}

// Whole vectors of the planes are read.
template <int kChannels, class E, int... kVector>
void interleave(E* to, const Sum<E>* planes, Index plane_step, Index count,
                std::integer_sequence<int, kVector...>) {
  constexpr int kCount = kLanes<E>;
  for (Index left = count * kChannels; left > 0; planes += kCount) {
    const Vec<E> vectors[] = {load(planes + kVector * plane_step)...};
    const Vec<E> mixed[] = {
        shuffle_all<Sum<E>, alternating<kChannels, kVector, kCount>>(vectors)...};
    GRADOPS_UNROLL
    for (int v = 0; v < kChannels; ++v, to += kCount, left -= kCount) {
      if (left <= 0) return;
      store(to, mixed[v], left);
    }
  }
}

// `pixels` has a row for each of `count` pixels.
template <class E>
GRADOPS_INLINE void to_planes(Matrix<const E> pixels, Index count, Index channels, Sum<E>* planes,
                              Index plane_step) {
  const Index step = pixels.row_step;
  if (step > kMostInterleaved) {
    return copy_matrix<Sum<E>, E>({planes, 1, plane_step}, pixels, count, channels);
  }
  for (Index c = 0; c < channels; ++c) {
    Sum<E>* const to = planes + c * plane_step;
    const E* const from = pixels.data + c * pixels.column_step;
    if (step == 1) convert(to, from, count);
    if (step == 2) gather_plane<2>(to, from, count);
    if (step == 3) gather_plane<3>(to, from, count);
    if (step == 4) gather_plane<4>(to, from, count);
  }
}

template <class E>
GRADOPS_INLINE void from_planes(Matrix<E> pixels, Index count, Index channels, const Sum<E>* planes,
                                Index plane_step) {
  if (pixels.row_step == 1) {
    for (Index c = 0; c < channels; ++c) {
      convert(pixels.data + c * pixels.column_step, planes + c * plane_step, count);
    }
  } else if (pixels.row_step == channels && pixels.column_step == 1 &&
             channels <= kMostInterleaved) {
    const auto with = [&]<int kChannels>() {
      interleave<kChannels>(pixels.data, planes, plane_step, count,
                            std::make_integer_sequence<int, kChannels>());
    };
    if (channels == 2) with.template operator()<2>();
    if (channels == 3) with.template operator()<3>();
    if (channels == 4) with.template operator()<4>();
  } else {
    copy_matrix<E, Sum<E>>(pixels, {planes, 1, plane_step}, count, channels);
  }
}

}  // namespace gradops::GRADOPS_ISA
