// What a call asks for, once it has been checked. Every backend runs these.
#pragma once

#include <variant>

#include "common/geometry.h"

namespace gradops {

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
};

struct WeightGradCall {
  ConvGeometry geometry;
  WeightGradArrays arrays;
};

// (problems, pixels, channels, plane) -> (problems, channels).
struct BiasGradCall {
  Index problems, pixels, channels;
  Operand dy;
  void* result;
  Index plane = 1;  // more only channels-first, where `pixels` counts the images
};

// Patches are a pool's windows, kept whole instead of reduced.
enum class PoolPass {
  kMax,
  kGatherWinners,
  kScatterWinners,
  kAverage,
  kAverageGrad,
  kIm2col,
  kCol2im
};

// Whether the result is shaped like the pool's input.
GRADOPS_INLINE constexpr bool is_backward(PoolPass pass) {
  return pass == PoolPass::kScatterWinners || pass == PoolPass::kAverageGrad ||
         pass == PoolPass::kCol2im;
}

GRADOPS_INLINE constexpr bool is_patches(PoolPass pass) {
  return pass == PoolPass::kIm2col || pass == PoolPass::kCol2im;
}

struct PoolCall {
  PoolPass pass;
  PoolGeometry geometry;
  Index problems;
  Operand source;
  Result result;
  Result winners = {};  // written by kMax alone
  Index winner_bytes = 0;
  bool count_padding = false;
  double divisor = 0;           // zero: the number of cells
  bool channels_first = false;  // patches alone
};

// Each pooled element has an index into the spread pixels of its image.
struct UnpoolCall {
  bool backward;  // reads the spread array instead of making it
  Index problems, batch, pooled_pixels, spread_pixels, channels;
  Operand source, indices;
  Result result;
};

struct PadCall {
  PadGeometry geometry;
  Index problems;
  Operand x, value;
  Result y;
};

// For each problem, the sum of dy over the elements that padding added.
struct BorderSumCall {
  PadGeometry geometry;
  Index problems;
  Operand dy;
  void* result;
};

using Operation = std::variant<ConvCall, WeightGradCall, BiasGradCall, PoolCall, UnpoolCall,
                               PadCall, BorderSumCall>;

}  // namespace gradops
