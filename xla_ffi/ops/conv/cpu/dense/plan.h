// What the dense kernels' planner hands to them.
#pragma once

#include "ops/conv/cpu/task.h"

namespace gradops {

// Tasks: problem x slice x block of groups x block of panels.
struct DensePlan {
  const Gemm* gemm;
  Tiling tiling;
  Image source, result;
  Slices slices;
  Panels panels;  // a set for each group
  List<TermRun> runs;
  List<Range> phase_runs;
  Index group_sources, result_pixels;
  Index pitch;  // between slots
  Index terms;  // that the microkernel adds for one tile, over which the next is prefetched
  Index group_block, group_blocks, panel_block, panel_blocks;
  bool fetches_weights;  // in place of the next tile, which is less to fetch
  TileRegions tile;
  Region source_offsets, result_offsets, partial;
};

// Tasks: problem x slice x block of groups x block of input channels x block of panels.
// If the gemm takes its terms in pairs, the tiles cover half of the batch. Each element is paired
// with its partner in the other half, which lies this much further on.
struct DenseGradPlan {
  const Gemm *gemm, *widening;
  Index x_partner, dy_partner;
  bool swaps;        // the call's x is the plan's dy, and its dy the plan's x
  bool dy_in_place;  // its panels need no packing, if they are whole vectors of neighbouring pixels
  Tiling tiling;
  Image x, dy;
  WeightSteps weight_steps;
  Slices slices;
  Panels panels;  // of one tile of dy
  Index group_inputs;
  Index pitch;  // between slots
  Index group_block, group_blocks, channel_block, channel_blocks, panel_block, panel_blocks;
  Index terms;       // as in DensePlan
  Index panel_sums;  // the size of one panel of the block of dw
  TileRegions tile;
  Region weight_rows, runs, packed, partners, sums;
};

struct DenseKernels {
  TaskKernel<DensePlan, PassArrays> forward;
  TaskKernel<DenseGradPlan, WeightGradArrays> weight_grad;
  // Gives these pixels the value of an empty sum.
  void (*fill)(void* result, Epilogue epilogue, Range pixels, Image image);
  // Adds a small image of sums to these pixels of another, in the same layout.
  void (*add_pixels)(void* to, Image image, bool channels_first, List<Index> pixels,
                     const void* from);
  // Rounds a small image of sums, plus the bias if there is one, into these pixels of a result.
  void (*store_pixels)(void* to, Image image, bool channels_first, List<Index> pixels,
                       const void* from, const void* bias);
};

}  // namespace gradops
