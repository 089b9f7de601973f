// What the planner of depthwise layers by rows hands to its kernels.
//
// Channels last, a row of an image is one run of memory. The kernels go along a few rows at once, a
// vector at a time, and slide the window down those rows in registers. A tap to the side is a load
// at another offset. Where channels would leave lanes empty, a few neighbouring pixels count as one
// "unit", over which the weights repeat.
#pragma once

#include "ops/conv/cpu/task.h"

namespace gradops {

// The most rows of results that are made at once.
inline constexpr Index kMostResultRows = 8;

// The taps of one result along an axis. They read sources `dilation` apart, and are `up` apart.
struct Reach {
  Index source, tap, count;
};

// Tap j of result i reads source (i * down + j * dilation - low) / up, if that is whole. In the
// input gradient the taps count backwards. Of down, up and dilation, at most one is more than 1.
struct RowsAxis {
  Index sources, results, taps, down, up, dilation, low;
  PaddingMode mode;

  GRADOPS_INLINE Reach reach(Index result) const {
    if (up == 1) return {result * down - low, 0, taps};
    const Index source = ceil_div(result - low, up), tap = source * up - (result - low);
    return {source, tap, ceil_div(taps - tap, up)};
  }
  GRADOPS_INLINE Index last_source(Index result) const {
    const Reach own = reach(result);
    return own.source + (own.count - 1) * dilation;
  }
  // The most sources from the first to the last that `count` neighbouring results read.
  GRADOPS_INLINE Index span(Index count) const {
    return ((count - 1) * down + (taps - 1) * dilation) / up + 1;
  }
};

// Cuts `total` into pieces of `size`, of which the last takes a rest of less than a whole unit too.
struct Cuts {
  Index count, size, total;
  GRADOPS_INLINE Range operator[](Index i) const {
    return {i * size, i + 1 == count ? total : (i + 1) * size};
  }
};

// A unit of a row: where its first tap reads, where its results or dy lie, where the weights of
// that tap are, and how many taps it has along the width.
struct RowUnit {
  Index source, result, weights, taps;
};

// Taps below one another that a microkernel takes at once: their first row, and their weights.
struct RowRun {
  const void* const* rows;
  Index weights;
};

// How many of `taps` taps below one another go in a run.
GRADOPS_INLINE Index run_taps(Index taps, Index stride) {
  if (stride > 2) return 1;
  if (taps % 7 == 0) return 7;
  if (taps % 5 == 0) return 5;
  if (taps % 3 == 0) return 3;
  return taps % (2 * stride) == 0 ? 2 * stride : 1;
}

// Which rows are copied to scratch, and whether the source's then include their padding.
struct RowStaging {
  bool source, padding, result;
};

// A tile is a block of rows in one phase, cut along the width. A phase's rows are `phases` apart:
// then they have the same taps in a strided input gradient, and share sources under dilation.
// Tiles: image x plane x columns x block x phase. Tasks: problem x slice of the tiles x channels.
struct RowsPlan {
  RowsAxis depth, height, width;
  Index phases, block_rows, blocks;
  Index unit_pixels;
  Cuts columns, channels;
  Slices slices;
  // Weights, and the sums of their gradients, go by vector of a unit, depth, width, the height's
  // remainder modulo `up`, and height. This is where each of those taps is in w.
  List<Index> tap_weights;
  Index channel_step;  // in w
  RowStaging stages;
  Index source_pitch, result_pitch;  // between rows in scratch
  Index table_rows;                  // the most that a block reads of one plane
  const void* zeros;                 // a row of padding
  bool prefetches;                   // only what is not staged
  Region units, runs, table, staged_rows, sources, results, line, sums;

  // A row's last unit may overlap the one before. Its gradients are then summed apart.
  GRADOPS_INLINE Index sets_of_sums() const { return width.results % unit_pixels == 0 ? 1 : 2; }
};

// They sum in float32. Doubles are too rare to repay the time to compile them, and get nulls.
struct RowsKernels {
  void (*pack)(const RowsPlan&, const void* weights, void* packed);
  TaskKernel<RowsPlan, PassArrays> forward;
  TaskKernel<RowsPlan, WeightGradArrays> weight_grad;
};

}  // namespace gradops
