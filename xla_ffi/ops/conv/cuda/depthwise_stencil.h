// A depthwise layer's forward pass or input gradient, as an operation of cuda/stencil_kernel.h. A
// thread keeps its channels' weights in registers.
#pragma once

#include "cuda/stencil_kernel.h"
#include "ops/conv/call.h"

namespace gradops::cuda {

template <class E, class S>
struct DepthwiseStencil {
  static constexpr int V = S::kPack, kTaps = S::kDepth * S::kSize * S::kSize;

  Input<E, int> source, weights, bias;
  E* result;
  int result_step;
  // Where the first tap's weights are, and the next one's from there.
  int first_tap;
  Index tap_step;

  // If `mirrored`, the taps are taken last first.
  DepthwiseStencil(const ConvArrays& arrays, Index channels, bool mirrored)
      : source(arrays.source),
        weights(arrays.weights),
        bias(arrays.bias),
        result(static_cast<E*>(arrays.result.data)),
        result_step(int(arrays.result.problem_step)),
        first_tap(mirrored ? int((kTaps - 1) * channels) : 0),
        tap_step(mirrored ? -channels : channels) {}

  struct Worker {
    using Pixel = Raw<E, V>;
    using Value = Pack<float, V>;
    using Open = Value;

    const E* source;
    E* result;
    Value bias{}, weights[kTaps];

    GRADOPS_DEVICE Worker(const DepthwiseStencil& layer, const StencilShape<S>&, const Walk& walk)
        : source(layer.source.of(walk.problem)),
          result(layer.result + walk.problem * layer.result_step) {
      if (layer.bias.data) bias = load<V>(layer.bias.of(walk.problem) + walk.channel);
      const E* next = layer.weights.of(walk.problem) + (layer.first_tap + walk.channel);
      GRADOPS_UNROLL
      for (int tap = 0; tap < kTaps; ++tap)
        weights[tap] = opaque(load<V>(next)), next = displaced(next, layer.tap_step);
    }

    GRADOPS_DEVICE Pixel read(Place place) const { return place.read<V>(source); }
    GRADOPS_DEVICE Value prepare(const Pixel& pixel, int, int) const {
      return widened<E, V>(pixel);
    }
    GRADOPS_DEVICE Open open(int, int) const { return bias; }
    GRADOPS_DEVICE void add(Open& sums, const Value* row, int column, int depth_tap,
                            int row_tap) const {
      for_each_tap<S>(row, column, [&](const Value& value, int tap) {
        add_product(sums, value, weights[(depth_tap * S::kSize + row_tap) * S::kSize + tap]);
      });
    }
    GRADOPS_DEVICE void finish(const Open& sums, Place place, int, int) const {
      place.write<V>(result, narrowed<E, V>(sums));
    }
  };
};

}  // namespace gradops::cuda
