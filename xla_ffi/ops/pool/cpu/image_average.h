// The average of whole images with few channels, and its gradient. Channels-first networks end with
// one over planes of a single channel.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/simd/long_sum.h"
#include "ops/pool/cpu/plan.h"

namespace gradops::GRADOPS_ISA {

// The sum of the vectors that start `step` apart in `count` elements.
template <class E>
GRADOPS_INLINE Vec<E> sum_vectors_of(const E* from, Index step, Index count) {
  Vec<E> sum{};
  for (Index i = 0; i < count; i += step) sum += load(from + i, count - i);
  return sum;
}

// Channels recur every `channels` vectors, so each lane of that many sums sees one channel.
template <class E>
GRADOPS_INLINE void sum_periods(const E* image, Index count, Index channels, LongSum<E>* totals) {
  const Index period = channels * kLanes<E>;
  for (Index v = 0; v < channels; ++v) totals[v].clear();
  for (Index first = 0; first < count; first += kSumBlock * period) {
    const Index block = min(kSumBlock * period, count - first);
    for (Index v = 0; v < channels && v * kLanes<E> < block; ++v) {
      totals[v].add(sum_vectors_of(image + first + v * kLanes<E>, period, block - v * kLanes<E>));
    }
  }
}

template <class E>
void sum_image(const ImageAverage& image, double* sums) {
  const Index channels = image.channels;
  LongSum<E> totals[kMostImageAverageChannels];
  sum_periods(static_cast<const E*>(image.source), image.cells * channels, channels, totals);
  for (Index c = 0; c < channels; ++c) {
    sums[c] = 0;
    for (Index j = c; j < channels * kLanes<E>; j += channels) {
      sums[c] += totals[j / kLanes<E>].total[j % kLanes<E>];
    }
  }
}

template <class E>
void divide_sums(const ImageAverage& image, const double* sums, Index parts) {
  for (Index c = 0; c < image.channels; ++c) {
    double sum = 0;
    for (Index part = 0; part < parts; ++part) sum += sums[part * image.channels + c];
    store_one(static_cast<E*>(image.result) + c,
              static_cast<Sum<E>>(sum) / static_cast<Sum<E>>(image.divisor));
  }
}

template <class E>
void average_interleaved(ImageAverage image) {
  for (Index i = 0; i < image.images; ++i) {
    double sums[kMostImageAverageChannels];
    sum_image<E>(image, sums);
    divide_sums<E>(image, sums, 1);
    image.source = static_cast<const E*>(image.source) + image.cells * image.channels;
    image.result = static_cast<E*>(image.result) + image.channels;
  }
}

// Each image is summed in the lanes of a vector, and a transpose adds up those of several.
template <class E>
void average_images(const ImageAverage& average) {
  if (average.channels > 1) return average_interleaved<E>(average);
  const Index cells = average.cells;
  for (Index first = 0; first < average.images; first += kLanes<E>) {
    const Index count = min(kLanes<E>, average.images - first);
    Vec<E> sums[kLanes<E>] = {};
    for (Index i = 0; i < count; ++i) {
      const E* const image = static_cast<const E*>(average.source) + (first + i) * cells;
      if (cells <= kSumBlock * kLanes<E>) {
        sums[i] = sum_vectors_of(image, kLanes<E>, cells);
      } else {
        LongSum<E> total;
        sum_periods(image, cells, 1, &total);
        sums[i] = total.rounded();
      }
    }
    transpose<Sum<E>>(sums);
    GRADOPS_UNROLL
    for (int i = 1; i < kLanes<E>; ++i) sums[0] += sums[i];
    store(static_cast<E*>(average.result) + first, sums[0] / static_cast<Sum<E>>(average.divisor),
          count);
  }
}

template <class E>
void spread_over_images(const ImageAverage& average) {
  const Index channels = average.channels, count = average.cells * channels;
  const auto share = [&](Index i) {
    return load_one(static_cast<const E*>(average.source) + i) /
           static_cast<Sum<E>>(average.divisor);
  };
  for (Index i = 0; i < average.images; ++i) {
    E* const image = static_cast<E*>(average.result) + i * count;
    if (channels == 1) {
      fill_with(image, count, share(i));
      continue;
    }
    Sum<E> period[kMostImageAverageChannels * kLanes<E>];
    const Index length = channels * kLanes<E>;
    for (Index j = 0; j < length; ++j) {
      period[j] = j < channels ? share(i * channels + j) : period[j - channels];
    }
    for (Index j = 0; j < count; j += length) convert(image + j, period, min(length, count - j));
  }
}

}  // namespace gradops::GRADOPS_ISA
