// What the planner of separable pools hands to its kernels.
//
// A task stages a tile's sources in a box of cells, with the padding filled in. It then reduces the
// windows along one axis after another, at every cell, so that each step is a flat loop whatever
// the channels. Nothing is subtracted, and every window is reduced by the same tree: sums do not
// drift, a NaN stays in its windows, and no bit depends on the tile.
#pragma once

#include "cpu/runtime/scratch.h"
#include "ops/pool/call.h"

namespace gradops {

// A step joins this many of the last step's windows, and fewer single cells, into a longer one.
inline constexpr Index kSeparableRadix = 4, kMostSeparableTerms = 2 * kSeparableRadix - 1;

// to[i] = the maximum or sum of the terms' [i + offset]. Offsets count elements from the cells.
struct SeparableStep {
  struct Term {
    Index offset;
    Index code;  // what its place in the window adds to a winner's
  };
  Term terms[kMostSeparableTerms];
  Index count, to;
  Index reach;  // how many elements shorter its result is than its source
};

struct SeparableAxis {
  Index sources, results;          // in the arrays
  Index source_end, result_end;    // inputs beyond these are cropped away
  Index source_step, result_step;  // in cells
  Index origin;                    // a tile's first cell is at its first result's, plus this
  Index first_result;              // the cell of a tile's first result
  Index tile, tiles, cells, pitch;
};

// Tasks: problem x tile x block of channels.
struct SeparablePlan {
  const PoolCall* call;
  SeparableAxis axes[kAxes];
  Index channel_block, channel_blocks;
  List<SeparableStep> steps;
  List<Index> tap_offsets;  // by a winner's code
  // The first two hold the cells, and after them the windows that an axis has so far.
  Region values, codes, divisors[kAxes];
};

struct SeparableKernels {
  void (*run)(const SeparablePlan&, Index task, std::byte* scratch);
};

// This axis's factor of an average's divisor.
double counted_cells(const Axis& axis, Index output, bool count_padding);

}  // namespace gradops
