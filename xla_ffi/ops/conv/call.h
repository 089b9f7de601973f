// A checked call of one of convolution's three passes, or of its gradients together.
#pragma once

#include "common/window.h"

namespace gradops {

enum class ConvPass { kForward, kInputGrad, kWeightGrad };

// How a convolution's arrays are laid out, and how it may be computed.
struct ConvFlags {
  bool channels_first = false;  // (problems, batch, channels, *spatial)
  bool filters_first = false;   // (problems, outputs, a group's inputs, *window)
  bool winograd = false;  // is allowed; if not, an example also gets the same bits in any batch
};

// Where the first weight is, and the distances between neighbours.
struct WeightSteps {
  Index first, tap, input, output;
};

struct ConvGeometry {
  Window window;
  Index problems;         // of the result
  Index weight_problems;  // `problems`, or 1 when they share their weights
  Index groups, group_inputs, group_outputs;
  ConvFlags flags = {};
  // The weights are those of the ungrouped convolution whose input gradient this one computes.
  bool mirrored = false;

  GRADOPS_INLINE Index in_channels() const { return groups * group_inputs; }
  GRADOPS_INLINE Index out_channels() const { return groups * group_outputs; }
  GRADOPS_INLINE Index weights() const { return window.taps() * group_inputs * out_channels(); }
  GRADOPS_INLINE WeightSteps weight_steps() const {
    const Index taps = window.taps(), inputs = mirrored ? group_outputs : group_inputs;
    const Index outputs = mirrored ? group_inputs : out_channels();
    const WeightSteps steps = flags.filters_first ? WeightSteps{0, 1, taps, inputs * taps}
                                                  : WeightSteps{0, inputs * outputs, outputs, 1};
    if (!mirrored) return steps;
    return {(taps - 1) * steps.tap, -steps.tap, steps.output, steps.input};
  }
  // Then every result is zero or its bias.
  GRADOPS_INLINE bool has_no_products() const {
    return problems == 0 || weights() == 0 || window.input_pixels() == 0 ||
           window.output_pixels() == 0;
  }
};

// Channels in each group of what a pass reads and writes; the weight gradient counts as forward.
GRADOPS_INLINE Index group_sources(const ConvGeometry& geometry, ConvPass pass) {
  return pass == ConvPass::kInputGrad ? geometry.group_outputs : geometry.group_inputs;
}
GRADOPS_INLINE Index group_results(const ConvGeometry& geometry, ConvPass pass) {
  return pass == ConvPass::kInputGrad ? geometry.group_inputs : geometry.group_outputs;
}

GRADOPS_INLINE Index result_pixels(const ConvGeometry& geometry, ConvPass pass) {
  return pass == ConvPass::kInputGrad ? geometry.window.input_pixels()
                                      : geometry.window.output_pixels();
}

// The arrays of a forward pass or an input gradient: x and y, or dy and dx. `bias` may be null.
struct ConvArrays {
  Operand source, weights, bias;
  Result result;
};

struct ConvCall {
  ConvPass pass;
  ConvGeometry geometry;
  ConvArrays arrays;
};

struct WeightGradArrays {
  Operand x, dy;
  Result dw;
  // From Winograd's method, for each task: see winograd/guard.cc.
  std::int32_t* largest_terms = nullptr;
  std::byte* shared = nullptr;  // see Tasks::Sharing in cpu/planning.h
};

struct WeightGradCall {
  static constexpr ConvPass pass = ConvPass::kWeightGrad;
  ConvGeometry geometry;
  WeightGradArrays arrays;
};

// The weight gradient together with dx, and with the bias gradient unless that is null.
struct BackwardCall {
  ConvGeometry geometry;
  WeightGradArrays arrays;
  Operand weights = {};
  Result dx = {};
  void* dbias = nullptr;
};

}  // namespace gradops
