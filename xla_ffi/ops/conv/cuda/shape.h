// The sizes of a convolution, as its kernels use them.
#pragma once

#include "cuda/indexing.h"
#include "cuda/launch.h"
#include "cuda/stencil.h"
#include "ops/conv/cuda/plan.h"

namespace gradops::cuda {

template <class I>
struct ConvShape : WindowAxes<I> {
  Divider<I> groups, group_inputs, group_outputs;
  I in_channels, out_channels;

  ConvShape(const ConvGeometry& geometry)
      : WindowAxes<I>(geometry.window),
        groups(geometry.groups),
        group_inputs(geometry.group_inputs),
        group_outputs(geometry.group_outputs),
        in_channels(static_cast<I>(geometry.in_channels())),
        out_channels(static_cast<I>(geometry.out_channels())) {}

  GRADOPS_DEVICE I weight(I tap, I group_input, I out_channel) const {
    return (tap * group_inputs.divisor + group_input) * out_channels + out_channel;
  }
};

template <class S>
StencilShape<S> shape_of(const ConvGeometry& geometry) {
  return {geometry.window, geometry.groups, geometry.problems};
}

// `items` is the largest number that a kernel takes apart into coordinates.
inline double largest_index(const ConvGeometry& geometry, Index slices, double items) {
  const Window& window = geometry.window;
  const double problems = geometry.problems;
  return std::max({problems * window.input_pixels() * geometry.in_channels(),
                   problems * window.output_pixels() * geometry.out_channels(),
                   problems * slices * geometry.weights(), window_reach(window), items});
}

}  // namespace gradops::cuda
