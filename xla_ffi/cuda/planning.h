// The choices that both sizing a workspace and launching depend on, and the launchers.
#pragma once

#include "cuda/device.h"

namespace gradops::cuda {

// The implicit GEMM's tile: rows, columns, and terms staged at a time.
inline constexpr int kTileRows = 128, kTileColumns = 64, kTileDepth = 16;
// The longest run of taps whose gradients one thread of a lane kernel holds, and the short one.
inline constexpr int kLongRun = 7, kShortRun = 3;
inline constexpr int kWarp = 32;

// Partial results of `bytes` each. A single one needs no workspace, as it is the result.
struct Split {
  Index count, bytes;
  Index workspace_bytes() const { return count > 1 ? count * bytes : 0; }
  Index count_within(Index available) const {
    return count > 1 ? clamp(available / bytes, 1, count) : 1;
  }
};

// They depend on the shape alone, so results do not depend on the GPU's size.
Split choose_split(const WeightGradCall& call, Element element);
Split choose_split(const BiasGradCall& call, Element element);
Split choose_split(const BorderSumCall& call, Element element);
Split choose_split(const UnpoolCall& call, Element element);

void launch_dense(const ConvCall& call, const Device& device);
void launch_lanes(const ConvCall& call, const Device& device);
// With several slices, these write (problems, slices, weights) partial sums to the workspace.
void launch_dense_grad(const WeightGradCall& call, Index slices, const Device& device);
void launch_lanes_grad(const WeightGradCall& call, Index slices, const Device& device);

void launch_fill(Index problems, Index pixels, Index channels, const Operand& bias, void* result,
                 const Device& device);
// (problems, slices, size) partial sums in the workspace -> (problems, size) elements.
void launch_add_slices(Index problems, Index slices, Index size, void* result,
                       const Device& device);
void launch_bias_grad(const BiasGradCall& call, Index slices, const Device& device);
void launch_pool(const PoolCall& call, const Device& device);
void launch_im2col(const PoolCall& call, const Device& device);
void launch_unpool(const UnpoolCall& call, Index segments, const Device& device);
void launch_pad(const PadCall& call, const Device& device);
void launch_border_sum(const BorderSumCall& call, Index slices, const Device& device);

}  // namespace gradops::cuda
