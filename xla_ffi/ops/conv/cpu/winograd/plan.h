// What the Winograd planner hands to its kernels.
//
// The width, and one axis before it, are cut into tiles of 1, 2 or 4 results. A tile of m results
// along an axis with r taps is transformed into m + r - 1 "points", and each point of all tiles is
// one matrix product. The taps along the other axes ("plain" taps) lengthen the depth of those
// products.
//
// Stride 2 splits into two phases of half the taps. The phases of x lengthen the depth too. Those
// of dx have a plan each.
#pragma once

#include "ops/conv/cpu/task.h"
#include "ops/conv/cpu/tuning.h"

namespace gradops {

// Position q is result first_result + q * result_step, and its tap t reads the source at
// q * source_step + offset + t * dilation. The positions of a tile are `dilation` apart. So that
// many tiles interleave, one for each residue modulo the dilation, and together they cover one
// "period" of the axis. Where a step is 2, the dilation is 1.
struct WinogradAxis {
  Index source_size, result_size, positions;
  Index window, offset, dilation, source_step, first_result, result_step;
  // Of the cells that some position reads. Padding counts only if it copies cells.
  Index source_end;
  PaddingMode mode;
  Index tile, taps;  // of the transform
  Index tiles, plain_taps;

  GRADOPS_INLINE Index points() const { return tile + taps - 1; }
  GRADOPS_INLINE Index interleaving() const { return tile == 1 ? 1 : dilation; }
  GRADOPS_INLINE Index first_position(Index index) const {
    return index + floor_div(index, interleaving()) * interleaving() * (tile - 1);
  }
  // A transform's last tap may lie beyond the window, and is then zero.
  GRADOPS_INLINE bool has_tap(Index plain, Index transformed) const {
    return plain + transformed * source_step < window;
  }
  // Of the first phase. If the window is odd, the second has one fewer.
  GRADOPS_INLINE Index real_taps() const { return tile == 1 ? 1 : ceil_div(window, source_step); }
  GRADOPS_INLINE bool has_short_phase() const { return tile > 1 && window % source_step != 0; }
};

// The transform F(results, taps), along one axis or two.
struct WinogradTile {
  int results, taps, axes;
};
inline constexpr WinogradTile kWinogradTiles[] = {{2, 3, 2}, {4, 3, 1}, {4, 3, 2}, {2, 5, 1},
                                                  {2, 5, 2}, {4, 2, 1}, {4, 2, 2}};
inline constexpr int kWinogradKinds = sizeof kWinogradTiles / sizeof kWinogradTiles[0];

// Of any of those tiles.
inline constexpr int kMostAxisPoints = 6, kMostPoints = 6 * 6, kMostTaps = 5 * 5;

// A filter is all weights of one result channel of a pass: `lines` runs of adjacent ones.
struct FilterLayout {
  Index lines, line_step, run, filter_step;
};

struct FilterSummary {
  float magnitude = 0;  // summed
  Index zeros = 0;
  bool designed = false;
};

enum class TileMethod : std::uint8_t { kWinograd, kBias, kDirect };  // kBias: the inputs are zeros

struct TileVerdict {
  TileMethod method;
  std::uint16_t blank_cells = 0;  // a bit for each result whose window holds only zeros
  std::int32_t row = 0;           // among the points, which leave out the other methods' tiles
  float least_peak = 0;           // at most the largest magnitude in any other result's window
};

// At stride 2, the second phase of an odd window is a tap short. These bits say along which axes.
enum ShortAxes { kShortWidth = 1, kShortOuter = 2, kShortBoth = 3 };

// StripPeaks has a tile's rows for each value of ShortAxes, and two more.
inline constexpr Index kPeakRows = (kShortBoth + 1) * kMostAxisPoints + 2;

// The products are (tiles x depth) (depth x columns), in blocks of each.
// Tasks of the forward pass and input gradient: problem x group x block of tiles x block of
// columns. Of the weight gradient: problem x slice x group x block of depth x block of columns.
struct WinogradPlan {
  const Gemm* gemm;
  int kind;  // in kWinogradTiles
  WinogradAxis axes[kAxes];
  int outer;  // the axis before the width that has tiles, if any has
  Image source, result;
  Index groups, group_sources, columns, depth, tiles, points, result_pixels;
  // From one group's first weight, the distances along each axis's taps, and between groups.
  Index first_weight, tap_steps[kAxes], row_step, column_step, group_step;

  Index tile_block, tile_blocks, depth_block, depth_blocks, column_block, column_blocks;
  Slices slices;  // of blocks of tiles
  bool packs_weights;
  // Whether x, and for dw also dy, are transformed ahead, once for all tasks.
  bool shares_points;
  Index shared_tiles;  // that one task transforms ahead, in a forward pass or an input gradient
  bool source_in_place, result_in_place;
  Index strip_tiles, strip_pitch;  // the pitch is between the pixels of a strip's copy

  Index peak_pitch;
  float error_scale;  // see to_results

  MatrixBatch source_points, weight_points, result_points;
  Region sources, weights, results, strip, zeros, magnitudes, peaks, verdicts;

  // Shared points have these floats for each group and block of tiles: the blocks of the depth,
  // and then those of dy's columns, or the tiles' verdicts.
  Index shared_block;
  GRADOPS_INLINE Index shared_sources() const {
    return depth_blocks * source_points.elements(points);
  }

  // The ShortAxes of the phase that a plain tap stands for.
  GRADOPS_INLINE int short_axes(Index plain_tap) const {
    int bits = 0;
    for (int i = kWidth; i >= outer; --i) {
      const bool is_second = take_coordinate(plain_tap, axes[i].plain_taps) == 1;
      if (is_second && axes[i].has_short_phase()) bits |= i == kWidth ? kShortWidth : kShortOuter;
    }
    return bits;
  }
};

struct WinogradKernels {
  void (*summarize_filters)(const FilterLayout&, const void* first, Index count, FilterSummary*);
  void (*pack)(const WinogradPlan&, const void* weights, void* packed, Index task);
  TaskKernel<WinogradPlan, PassArrays> forward, share;
  TaskKernel<WinogradPlan, WeightGradArrays> weight_grad, share_for_grad;
};

}  // namespace gradops
