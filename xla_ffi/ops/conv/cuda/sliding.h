// What the depthwise kernels share: a window of source pixels that slides over registers.
//
// Outputs output_period apart and taps tap_period apart both step through the input by the least
// common multiple of stride and dilation. Taken in that order, any geometry slides by one pixel.
#pragma once

#include "cuda/pack.h"
#include "ops/conv/cuda/shape.h"

namespace gradops::cuda {

// The most elements in a pack. Eight halves, widened, would leave room for few threads.
inline constexpr int kSlidingPack = 4;

// That common step. Where it would be longer than the axis nothing slides, so it is cut short.
inline Index common_step(const Axis& axis) {
  const Index periods = axis.stride / std::gcd(axis.stride, axis.dilation);
  const Index longest = axis.input + axis.output * axis.stride + axis.extent();
  return periods > longest / axis.dilation ? longest : periods * axis.dilation;
}

// Reads every step-th pixel of a row, from `at` on, with zeros beyond the row's ends.
template <class E, class I, int V>
struct RowReader {
  const E* row;
  I channels, size, at, step;

  GRADOPS_DEVICE Pack<Sum<E>, V> next() {
    const I own = at;
    at += step;
    return within(own, size) ? load<V>(row + own * channels) : Pack<Sum<E>, V>{};
  }
};

// Calls visit(window, i) for i < count, where window(j) is pixel i + j of the reader, j < kLength.
// Unrolled by kLength, so that the window turns by renaming registers, not by moving them.
template <int kLength, class E, class I, int V, class Visit>
GRADOPS_DEVICE void slide(RowReader<E, I, V> reader, I count, Visit visit) {
  Pack<Sum<E>, V> held[kLength];
  GRADOPS_UNROLL
  for (int j = 0; j < kLength - 1; ++j) held[j] = reader.next();
  for (I first = 0; first < count; first += kLength) {
    GRADOPS_UNROLL
    for (int turn = 0; turn < kLength; ++turn) {
      if (first + turn >= count) break;
      held[(turn + kLength - 1) % kLength] = reader.next();
      visit([&](int j) -> const auto& { return held[(turn + j) % kLength]; }, first + turn);
    }
  }
}

// Packs need every lane to read the same channel of its own group.
inline Index packable_channels(const ConvGeometry& geometry) {
  return geometry.group_inputs == 1 && geometry.group_outputs == 1 ? geometry.groups : 1;
}

}  // namespace gradops::cuda
