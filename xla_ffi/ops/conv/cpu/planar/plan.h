// What the planner of channels-first depthwise layers hands to its kernels.
#pragma once

#include "ops/conv/cpu/task.h"

namespace gradops {

// The vectors of results that are made at once, and the phases of dx that a row may alternate.
inline constexpr Index kPlanarVectors = 8, kMostPlanarStride = 2;

// Positions along the width: the first one's slot and result, and how many results they have.
struct PlanarVector {
  Index slot, pixel, count;
};

// Tasks: problem x slice of the tiles of all images x block of channels.
struct PlanarPlan {
  Tiling tiling;  // of one image
  Index channels, source_plane, result_plane;
  WeightSteps weight_steps;
  Slices slices;
  Index channel_block, channel_blocks;
  TileRegions tile;
  Region vectors, sums;
};

struct PlanarKernels {
  void (*pack)(const PlanarPlan&, const void* weights, void* packed);
  TaskKernel<PlanarPlan, PassArrays> forward;
  TaskKernel<PlanarPlan, WeightGradArrays> weight_grad;
};

}  // namespace gradops
