#include "ops/pool/cpu/tile_reducer.h"

namespace gradops {
namespace {

void set_strides(PoolTile& tile, const Extents& source, const Extents& result) {
  for (int i = 0; i < kAxes; ++i) {
    tile.axes[i].source_stride = source[i];
    tile.axes[i].result_stride = result[i];
  }
}

}  // namespace

bool has_long_runs(const PoolCall& call, const Machine& machine) {
  if (call.pass != PoolPass::kAverage && call.pass != PoolPass::kAverageGrad) return false;
  const Axis& width = call.geometry.window.axes[kWidth];
  const Index channels = call.geometry.channels, lanes = machine.lanes();
  const Index window = call.geometry.adaptive ? width.input / max(width.output, 1) : width.window;
  // Enough images of one channel fill the lanes by themselves.
  if (channels == 1 && call.geometry.window.axes[0].input >= lanes) return false;
  return channels < lanes && width.dilation == 1 && window >= max(4, ceil_div(lanes, channels));
}

TileReducer::TileReducer(const PoolTiling& tiling, ScratchLayout& layout)
    : tiling_(tiling),
      call_(tiling.call),
      kernels_(tiling.machine.kernels<PoolKernels>()),
      has_runs_(!tiling.transposes && has_long_runs(call_, tiling.machine)),
      kernel_(choose_kernel()) {
  Extents near;
  for (int i = 0; i < kAxes; ++i) {
    near[i] = call_.pass == PoolPass::kAverageGrad
                  ? tiling.spans[i]->most_outputs_near(tiling.tile[i])
                  : 0;
    span_regions_[i] = layout.add(max(tiling.tile[i], near[i]) * sizeof(Span));
  }
  shares_ = layout.add(tiling.machine.bytes_of_sums(volume(near) * tiling.channel_block));
  const Index row = tiling.tile[kWidth] * tiling.channel_block + tiling.machine.lanes();
  row_ = layout.add(has_runs_ ? tiling.machine.bytes_of_sums(row) : 0);
}

void TileReducer::run(const PoolTask& task, std::byte* scratch) const {
  const auto& [problem, box, channels] = task;
  const Index bytes = element_bytes(tiling_.machine.element);
  const Index first_result = offset_of(box, tiling_.strides.result) + channels.begin;
  // An empty array may have no address to count from.
  const Index first_source = volume(tiling_.sources) > 0 ? channels.begin : 0;
  const Index first_winner =
      problem * call_.winners.problem_step + (tiling_.backward ? first_source : first_result);
  const PoolTile tile{
      .source =
          advance(call_.source.data, (problem * call_.source.problem_step + first_source) * bytes),
      .result =
          advance(call_.result.data, (problem * call_.result.problem_step + first_result) * bytes),
      .winners = advance(call_.winners.data, first_winner * call_.winner_bytes),
      .winner_bytes = call_.winner_bytes,
      .channels = channels.size(),
      .axes = {}};
  reduce(box, tile, tiling_.strides, scratch);
}

void TileReducer::reduce(const Box& box, PoolTile tile, const Strides& strides,
                         std::byte* scratch) const {
  if (call_.pass == PoolPass::kAverageGrad) return spread_averages(box, tile, strides, scratch);
  for (int i = 0; i < kAxes; ++i) {
    Span* const storage = span_regions_[i].in<Span>(scratch);
    tile.axes[i] = tiling_.backward ? tiling_.spans[i]->covers(box.axes[i], storage)
                                    : windows(i, box, storage);
  }
  set_strides(tile, strides.source, strides.result);
  if (call_.pass == PoolPass::kCol2im) point_at_columns(tile, scratch);
  kernel_(tile);
}

PoolKernel TileReducer::choose_kernel() const {
  if (call_.pass == PoolPass::kMax) return kernels_.max_pool;
  if (call_.pass == PoolPass::kGatherWinners) return kernels_.gather_winners;
  if (call_.pass == PoolPass::kScatterWinners) return kernels_.scatter_winners;
  if (call_.pass == PoolPass::kIm2col) return kernels_.im2col;
  if (call_.pass == PoolPass::kCol2im) return kernels_.sum_windows;
  if (has_runs_) return kernels_.average_runs;
  return tiling_.window_cells > kLargeWindow ? kernels_.large_average : kernels_.average;
}

PoolAxis TileReducer::windows(int axis, const Box& outputs, Span* storage) const {
  const PoolAxis windows = tiling_.spans[axis]->windows(outputs.axes[axis], storage);
  if (call_.divisor != 0) {
    for (Index i = 0; i < windows.spans.size; ++i) storage[i].cells = axis ? 1 : call_.divisor;
  }
  return windows;
}

// Each window that holds an input has it in the columns of another tap.
void TileReducer::point_at_columns(PoolTile& tile, std::byte* scratch) const {
  const Index channels = call_.geometry.channels;
  for (int i = 0; i < kAxes; ++i) {
    PoolAxis& axis = tile.axes[i];
    Span* const storage = span_regions_[i].in<Span>(scratch);
    for (Index j = 0; j < axis.spans.size; ++j) {
      storage[j].first = storage[j].first * axis.source_stride + storage[j].code * channels;
    }
    axis.step = axis.source_step() + axis.code_step * channels;
    axis.source_stride = 1;
  }
}

// Divides each dy near the tile once, into scratch, and then adds up those shares.
void TileReducer::spread_averages(const Box& inputs, const PoolTile& tile, const Strides& strides,
                                  std::byte* scratch) const {
  Box near;
  Extents sizes;
  PoolTile divide = tile, add = tile;
  add.source = divide.result = shares_.in<std::byte>(scratch);
  for (int i = 0; i < kAxes; ++i) {
    near.axes[i] = tiling_.spans[i]->outputs_near(inputs.axes[i]);
    sizes[i] = near.axes[i].size();
    Span* const storage = span_regions_[i].in<Span>(scratch);
    divide.axes[i] = windows(i, near, storage);
    for (Index o = 0; o < sizes[i]; ++o) {
      storage[o] = {near.axes[i].begin + o, 1, 0, storage[o].cells};
    }
  }
  const Extents share_strides = strides_of(sizes, tile.channels);
  set_strides(divide, strides.source, share_strides);
  kernels_.divide(divide);

  for (int i = 0; i < (has_runs_ ? kWidth : kAxes); ++i) {
    Span* const storage = span_regions_[i].in<Span>(scratch);
    add.axes[i] = tiling_.spans[i]->covers(inputs.axes[i], storage);
    for (Index j = 0; j < add.axes[i].spans.size; ++j) storage[j].first -= near.axes[i].begin;
  }
  if (has_runs_) add.axes[kWidth] = windows_within(near, inputs.axes[kWidth], scratch);
  set_strides(add, share_strides, strides.result);
  if (!has_runs_) return kernels_.add_shares(add);
  kernels_.spread_runs(add, inputs.axes[kWidth].size(), row_.in<std::byte>(scratch));
}

// Along the width, the part of each window that lies in `inputs`, counted from their first.
PoolAxis TileReducer::windows_within(const Box& outputs, Range inputs, std::byte* scratch) const {
  Span* const storage = span_regions_[kWidth].in<Span>(scratch);
  const PoolAxis axis = windows(kWidth, outputs, storage);
  for (Span* span = storage; span != storage + axis.spans.size; ++span) {
    const Index begin = clamp(span->first, inputs.begin, inputs.end);
    span->count = clamp(span->first + span->count, begin, inputs.end) - begin;
    span->first = begin - inputs.begin;
  }
  return axis;
}

}  // namespace gradops
