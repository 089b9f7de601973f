// What the pool planner hands to the kernels: a box of results, each of which reduces a box of
// source pixels. The backward passes have the same form, so no two results write to one place.
#pragma once

#include "common/window.h"

namespace gradops {

// Along one axis, the source pixels of one result.
struct Span {
  Index first, count;
  Index code;    // what the first pixel adds to a winner's code: see spans.h
  double cells;  // this axis's factor of an average's divisor
};

struct PoolAxis {
  List<Span> spans;
  Index step, code_step;               // within a span
  Index source_stride, result_stride;  // in elements
  GRADOPS_INLINE Index source_step() const { return step * source_stride; }
};

// An average over more cells than this is summed in blocks: see cpu/simd/long_sum.h.
inline constexpr Index kLargeWindow = 256;

struct PoolTile {
  const void* source;
  void* result;
  void* winners;       // laid out like the pool's output, whether that is the source or the result
  Index winner_bytes;  // 1 or 4; 0 without winners
  Index channels;
  PoolAxis axes[kAxes];
};

// Results along the width, whose windows differ only in their place. That moves on
// by `stride` for each result or, in a gradient, by one for every `stride` results.
struct UniformWindows {
  Range places{0, 0};
  Index stride = 1;
};

inline constexpr Index kMostListedCells = 256;

// The uniform windows round the middle of a row, if they have stride 1, or 2 with one channel, fill
// a vector, and are small enough to list their cells. Otherwise none.
UniformWindows find_uniform_windows(const PoolTile& tile, bool backward, Index lanes);

inline constexpr Index kMostImageAverageChannels = 7;

struct ImageAverage {
  const void* source;
  void* result;
  Index images, cells, channels;
  double divisor;
};

using PoolKernel = void (*)(const PoolTile&);
using PatchKernel = void (*)(const Window&, const void* source, void* result, Range elements);
// to[j * to_step + i] = from[i * from_step + j]
using TransposeKernel = void (*)(void* to, Index to_step, const void* from, Index from_step,
                                 Index rows, Index columns);

struct PoolKernels {
  PoolKernel max_pool, gather_winners, scatter_winners;
  PoolKernel average, large_average, sum_windows, im2col;
  // An average's gradient, in two steps through the accumulator's type.
  PoolKernel divide, add_shares;
  PoolKernel average_runs;
  void (*spread_runs)(const PoolTile&, Index width, void* scratch);
  void (*average_images)(const ImageAverage&), (*spread_over_images)(const ImageAverage&);
  // For one image: each channel's sum, and the result from those of the image's parts.
  void (*sum_image)(const ImageAverage&, double* sums);
  void (*divide_sums)(const ImageAverage&, const double* sums, Index parts);
  TransposeKernel transpose, transpose_bytes, transpose_ints;
  PatchKernel im2col_channels_first, col2im_channels_first;
};

}  // namespace gradops
