// Convolution's launchers, and the sizes that planning shares with them.
#pragma once

#include "cuda/split.h"
#include "ops/conv/call.h"

namespace gradops::cuda {

// The implicit GEMM's tile: rows, columns, and terms staged at a time.
inline constexpr int kTileRows = 128, kTileColumns = 64, kTileDepth = 16;
// The longest run of taps whose gradients one thread of a depthwise kernel holds, and the short
// one.
inline constexpr int kLongRun = 7, kShortRun = 3;

void launch_dense(const ConvCall& call, const Device& device);
void launch_depthwise(const ConvCall& call, const Device& device);
// With several slices, these write (problems, slices, weights) partial sums to the workspace.
void launch_dense_grad(const WeightGradCall& call, Index slices, const Device& device);
void launch_depthwise_grad(const WeightGradCall& call, Index slices, const Device& device);

// Depthwise layers with the common windows, which are compiled in: see cuda/stencil.h.
inline bool is_plain_depthwise(const ConvGeometry& geometry) {
  return geometry.groups > 1 && geometry.group_inputs == 1 && geometry.group_outputs == 1;
}
bool has_stencil(const ConvCall& call, Element element);
bool has_stencil(const WeightGradCall& call, Element element);
bool has_stencil(const BackwardCall& call, Element element);
Index stencil_slices(const WeightGradCall& call, Element element);
Index stencil_slices(const BackwardCall& call, Element element);
void launch_stencil(const ConvCall& call, const Device& device);
void launch_stencil(const WeightGradCall& call, Index slices, const Device& device);
void launch_stencil(const BackwardCall& call, Index slices, const Device& device);

// 1-D depthwise layers, in either layout: see depthwise_line.h. Here a BackwardCall may lack dx.
bool has_line(const ConvGeometry& geometry, Element element);
Index line_slices(const BackwardCall& call, Element element);
void launch_line(const ConvCall& call, const Device& device);
void launch_line(const BackwardCall& call, Index slices, const Device& device);

// The partial sums of the bias gradient follow those of the weights in the workspace.
inline Device for_bias(const BackwardCall& call, Index slices, Device device) {
  if (slices == 1) return device;
  const Index sums = call.geometry.problems * slices * call.geometry.weights();
  device.workspace = advance(device.workspace, sums * sum_bytes(device.element));
  return device;
}

void launch_fill(Index problems, Index pixels, Index channels, const Operand& bias, void* result,
                 const Device& device);

}  // namespace gradops::cuda
