// What the planner of layers with the width in the lanes hands to its kernels.
#pragma once

#include "ops/conv/cpu/task.h"

namespace gradops {

// The most filters that a microkernel takes at once, and the most vectors of results for each.
inline constexpr Index kWidthFilters = 4, kWidthVectors = 8;

// A vector of positions along the width: the first one's slot and, for a result in place, its pixel
// and how many pixels of the row may be stored from there on.
struct WidthVector {
  Index slot, pixel, count;
};

// A tile's positions in one phase, or in two that are joined, and the terms of each.
struct PhaseVectors {
  Rows rows;
  List<WidthVector> vectors;
  Range terms[2];
};

// A term is one tap of one of a group's source channels.
// Tasks: problem x slice of the tiles x block of groups.
struct WidthPlan {
  // Groups that are channels first lie apart in memory. Then the tiling is of one of `images`, and
  // one group is staged at a time. Otherwise it is of the whole batch, and all are staged together.
  Tiling tiling;
  Index images, staged_groups;
  Image source, result;
  Slices slices;
  Index groups, group_sources, group_results, group_block, group_blocks;
  // Where each term is, among a group's staged planes and among its first filter's weights.
  List<Index> term_slots, term_weights;
  Index filter_step, group_step;
  Index source_pitch, result_pitch;  // between the planes in scratch
  // Whether the staged groups' source is a single plane, with its pixels side by side.
  bool source_is_plane;
  // The same for their result, which is then stored, or read as dy, without going through scratch.
  bool result_in_place;
  // How many phases are made at once, to be interleaved along the width and stored in place: 1
  // or 2.
  Index joined_phases;
  TileRegions tile;
  Region phases, vectors, results, sums;
};

struct WidthKernels {
  void (*pack)(const WidthPlan&, const void* weights, void* packed);
  TaskKernel<WidthPlan, PassArrays> forward;
  TaskKernel<WidthPlan, WeightGradArrays> weight_grad;
};

}  // namespace gradops
