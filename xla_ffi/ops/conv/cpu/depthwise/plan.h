// What the depthwise kernels' planner hands to them. They serve narrow groups too.
#pragma once

#include "ops/conv/cpu/task.h"

namespace gradops {

// The most results that a staged kernel makes at once.
inline constexpr int kStripWidth = 14;
// The taps of a run, and the runs or single taps whose gradients are summed at once.
inline constexpr int kRunTaps = 3, kGradRuns = 3, kGradSingles = 10;

// Taps that read neighbouring slots: where the first one's source and weight lie.
struct TapRun {
  Index source, weight;
};

// How the kernels get, in each lane, the source channels of that lane's group.
enum class SourceAccess {
  kStreamed,   // depthwise: read where they lie
  kStaged,     // copied as they are; narrow groups then rotate their sums (rotations.h)
  kBroadcast,  // a group fills the vector, so each of its channels is broadcast
  kPermuted,   // staged once for each channel of a group, in a permutation that lines that up
};

// A streamed kernel prefetches element `lead + position * step` of an array at a tile's first
// position, and moves on by `rate` bytes for each whole vector that it makes.
struct Lookahead {
  double step;
  Index lead, rate;
};

struct PhaseTaps {
  List<TapRun> runs, pairs, singles;  // only streamed kernels have pairs, as strides make them
};

// Result channels lie in the lanes, across groups. A group with n source channels is then n
// depthwise sums: over n permutations of the source, or with n rotations of the sums.
// Tasks: problem x slice x block of vectors.
struct DepthwisePlan {
  Tiling tiling;
  Image source, result;
  WeightSteps weight_steps;
  Slices slices;
  Panels panels;  // one vector wide
  List<PhaseTaps> phases;
  SourceAccess access;
  Index group_sources, group_results;
  Index line_vectors;             // in a cache line, which is staged at a time
  Index permutations, rotations;  // one of them is group_sources, and the other 1
  Index staged_permutations;      // those that are broadcast share one
  Index permutation_step, vector_step;
  Index transposed_pixels;  // the most that are transposed at once, channels first
  bool prefetches;
  Index vector_block, vector_blocks;
  TileRegions tile;
  Lookahead source_ahead, result_ahead;
  Region pointers, addresses[2], phase_rows, transposed, results, sums;
};

struct DepthwiseKernels {
  TaskKernel<DepthwisePlan, PassArrays> staged, streamed;
  TaskKernel<DepthwisePlan, WeightGradArrays> staged_grad, streamed_grad;
  // Finishes the weights that this task of a PackPlan packed.
  void (*order_by_rotation)(const PackPlan&, void* packed, Index task);
};

}  // namespace gradops
