// What every convolution kernel's task is given, beside its plan. Offsets and steps count elements.
//
// Kernels are written for a pass's "source" and "result": x and y in the forward pass, dy and dx in
// the input gradient.
#pragma once

#include "cpu/gemm/gemm.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/slices.h"
#include "ops/conv/call.h"
#include "ops/conv/cpu/tiling.h"

namespace gradops {

// An array is (batch, channels, plane). Channels-last arrays count as having planes of one pixel.
struct Image {
  Index channels, plane;
};

// The arrays of a forward pass or an input gradient.
struct PassArrays {
  Operand source, weights;  // the weights are packed, if the plan has a Packing
  Operand bias;             // as Epilogue wants it
  Result result;
  // Winograd's method leaves some results to the dense kernel, which runs after it.
  Operand filter_magnitudes = {};  // floats: see winograd/guard.cc
  // A byte for each group and result pixel, set where it is left. If null, `dense` makes them all.
  Result deferred = {};
  std::byte* shared = nullptr;  // see Tasks::Sharing

  template <class T>
  GRADOPS_INLINE Epilogue epilogue(Index problem) const {
    return {bias.of<T>(problem)};
  }
};

// A weight gradient's kernel gets WeightGradArrays. If it has several slices, `dw` is their partial
// sums, of the accumulator's type, with a problem step for each slice of each problem.
template <class Plan, class Arrays>
using TaskKernel = void (*)(const Plan&, const Arrays&, Index task, std::byte* scratch);

// Scratch for staging a tile and listing its rows.
struct TileRegions {
  Region staged, copies, rows;
};

}  // namespace gradops
