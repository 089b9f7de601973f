// Pools and channels-last patches on the CPU: cuts them into tiles and runs the kernels.
#include "cpu/pool_spans.h"
#include "cpu/run.h"
#include "cpu/tile_size.h"

namespace gradops {
namespace {

Extents sizes_of(const Window& window, Index Axis::* field) {
  Extents sizes;
  for (int i = 0; i < kAxes; ++i) sizes[i] = window.axes[i].*field;
  return sizes;
}

Extents strides_of(const Extents& sizes, Index channels) {
  Extents strides;
  for (int i = kWidth; i >= 0; channels *= sizes[i--]) strides[i] = channels;
  return strides;
}

Index offset_of(const Box& box, const Extents& strides) {
  Index offset = 0;
  for (int i = 0; i < kAxes; ++i) offset += box.axes[i].begin * strides[i];
  return offset;
}

// Tasks: problem x tile of results x block of channels.
class PoolTasks {
 public:
  PoolTasks(const PoolCall& call, const Machine& machine)
      : call_(call), machine_(machine), backward_(is_backward(call.pass)) {
    const Window& window = call.geometry.window;
    const bool adaptive = call.geometry.adaptive;
    Index code_unit = 1;
    for (int i = kWidth; i >= 0; --i) {
      const Axis& axis = window.axes[i];
      spans_[i] = adaptive ? adaptive_spans(axis, code_unit)
                           : sliding_spans(axis, code_unit, call.count_padding);
      code_unit *= adaptive ? axis.input : axis.window;
    }
    const Index channels = call.geometry.channels;
    const bool patches = call.pass == PoolPass::kIm2col || call.pass == PoolPass::kCol2im;
    const Index columns = patches ? window.taps() : 1;
    const Extents inputs = sizes_of(window, &Axis::input),
                  outputs = sizes_of(window, &Axis::output);
    results_ = backward_ ? inputs : outputs;
    source_strides_ = strides_of(inputs, channels);
    result_strides_ = strides_of(outputs, columns * channels);
    if (backward_) std::swap(source_strides_, result_strides_);
    const Index moved = max(volume(inputs), volume(outputs) * columns);
    choose_blocks(max(1, moved / volume(results_)));
    const Index cells = adaptive ? moved / volume(results_) : window.taps();
    kernel_ = choose_kernel(cells);

    Extents near;
    for (int i = 0; i < kAxes; ++i) {
      near[i] = call.pass == PoolPass::kAverageGrad ? spans_[i]->most_outputs_near(tile_[i]) : 0;
      span_regions_[i] = layout_.add(max(tile_[i], near[i]) * sizeof(Span));
    }
    shares_ = layout_.add(machine.bytes_of_sums(volume(near) * channel_block_));
  }

  Index count() const { return call_.problems * volume(tiles_) * channel_blocks_; }
  Index worker_bytes() const { return layout_.bytes; }

  void run(Index task, std::byte* scratch) const {
    const Range channels =
        piece(take_coordinate(task, channel_blocks_), channel_block_, call_.geometry.channels);
    Box box;
    for (int i = kWidth; i >= 0; --i) {
      box.axes[i] = piece(take_coordinate(task, tiles_[i]), tile_[i], results_[i]);
    }
    const Index problem = task, bytes = element_bytes(machine_.element);
    const Index first_result = offset_of(box, result_strides_) + channels.begin;
    const Index first_winner =
        problem * call_.winners.problem_step + (backward_ ? channels.begin : first_result);
    PoolTile tile{.source = advance(call_.source.data,
                                    (problem * call_.source.problem_step + channels.begin) * bytes),
                  .result = advance(call_.result.data,
                                    (problem * call_.result.problem_step + first_result) * bytes),
                  .winners = advance(call_.winners.data, first_winner * call_.winner_bytes),
                  .winner_bytes = call_.winner_bytes,
                  .channels = channels.size(),
                  .axes = {}};
    if (call_.pass == PoolPass::kAverageGrad) return spread_averages(box, tile, scratch);

    for (int i = 0; i < kAxes; ++i) {
      Span* const storage = span_regions_[i].in<Span>(scratch);
      tile.axes[i] = backward_ ? spans_[i]->covers(box.axes[i], storage) : windows(i, box, storage);
    }
    set_strides(tile, source_strides_, result_strides_);
    if (call_.pass == PoolPass::kCol2im) point_at_columns(tile, scratch);
    kernel_(tile);
  }

 private:
  void choose_blocks(Index pixels_per_result) {
    const Index channels = call_.geometry.channels;
    const Index result_bytes = machine_.bytes_of_sums(pixels_per_result);
    const Index tasks_wanted = ceil_div(machine_.wanted_tasks(), call_.problems);
    Extents halo;
    for (int i = 0; i < kAxes; ++i) {
      const Axis& axis = call_.geometry.window.axes[i];
      halo[i] = max(0, axis.extent() - axis.stride) / (backward_ ? 1 : axis.stride);
    }
    const Index most = min(ceil_div(volume(results_), tasks_wanted),
                           min(kStreamTileBytes / result_bytes / channels, kStreamTilePixels));
    tile_ =
        choose_tile(results_, halo, 1, [&](const Extents& tile) { return volume(tile) <= most; });
    for (int i = 0; i < kAxes; ++i) tiles_[i] = ceil_div(results_[i], tile_[i]);
    // Only a pool with few results, a global one say, is short of tasks after that.
    const Index unit = 4 * machine_.lanes(), units = ceil_div(channels, unit);
    channel_block_ =
        min(channels, unit * even_piece(units, units / ceil_div(tasks_wanted, volume(tiles_))));
    if (call_.pass == PoolPass::kIm2col) channel_block_ = channels;
    channel_blocks_ = ceil_div(channels, channel_block_);
  }

  PoolKernel choose_kernel(Index window_cells) const {
    const Kernels& kernels = machine_.kernels();
    switch (call_.pass) {
      case PoolPass::kMax:
        return kernels.max_pool;
      case PoolPass::kGatherWinners:
        return kernels.gather_winners;
      case PoolPass::kScatterWinners:
        return kernels.scatter_winners;
      case PoolPass::kIm2col:
        return kernels.im2col;
      case PoolPass::kCol2im:
        return kernels.sum_windows;
      default:
        return window_cells > kLargeWindow ? kernels.large_average : kernels.average.whole;
    }
  }

  PoolAxis windows(int axis, const Box& outputs, Span* storage) const {
    const PoolAxis windows = spans_[axis]->windows(outputs.axes[axis], storage);
    if (call_.divisor != 0) {
      for (Index i = 0; i < windows.spans.size; ++i) storage[i].cells = axis ? 1 : call_.divisor;
    }
    return windows;
  }

  static void set_strides(PoolTile& tile, const Extents& source, const Extents& result) {
    for (int i = 0; i < kAxes; ++i) {
      tile.axes[i].source_stride = source[i];
      tile.axes[i].result_stride = result[i];
    }
  }

  // Each window that holds an input has it in the columns of another tap.
  void point_at_columns(PoolTile& tile, std::byte* scratch) const {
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
  void spread_averages(const Box& inputs, const PoolTile& tile, std::byte* scratch) const {
    Box near;
    Extents sizes;
    PoolTile divide = tile, add = tile;
    add.source = divide.result = shares_.in<std::byte>(scratch);
    for (int i = 0; i < kAxes; ++i) {
      near.axes[i] = spans_[i]->outputs_near(inputs.axes[i]);
      sizes[i] = near.axes[i].size();
      Span* const storage = span_regions_[i].in<Span>(scratch);
      divide.axes[i] = windows(i, near, storage);
      for (Index o = 0; o < sizes[i]; ++o) {
        storage[o] = {near.axes[i].begin + o, 1, 0, storage[o].cells};
      }
    }
    const Extents share_strides = strides_of(sizes, tile.channels);
    set_strides(divide, source_strides_, share_strides);
    machine_.kernels().average.to_sums(divide);

    for (int i = 0; i < kAxes; ++i) {
      Span* const storage = span_regions_[i].in<Span>(scratch);
      add.axes[i] = spans_[i]->covers(inputs.axes[i], storage);
      for (Index j = 0; j < add.axes[i].spans.size; ++j) storage[j].first -= near.axes[i].begin;
    }
    set_strides(add, share_strides, result_strides_);
    machine_.kernels().average.from_sums(add);
  }

  const PoolCall& call_;
  const Machine& machine_;
  const bool backward_;
  std::unique_ptr<AxisSpans> spans_[kAxes];
  PoolKernel kernel_;
  Extents results_, source_strides_, result_strides_, tile_, tiles_;
  Index channel_block_, channel_blocks_;
  ScratchLayout layout_;
  Region span_regions_[kAxes], shares_;
};

void run_tiles(const PoolCall& call, const Machine& host, const ThreadPool& pool) {
  const Window& window = call.geometry.window;
  const Index results = is_backward(call.pass) ? window.inputs() : window.outputs();
  if (call.problems == 0 || results == 0 || call.geometry.channels == 0) return;
  const double pixel_work = 1.0 * window.outputs() * window.taps() * 4 +
                            1.0 * (window.inputs() + window.outputs()) * kMoveWork;
  const Machine machine =
      host.for_work(pixel_work * call.problems * host.vectors(call.geometry.channels));
  const PoolTasks tasks(call, machine);
  const Index workers = min(machine.threads, tasks.count());
  const Scratch scratch(0, tasks.worker_bytes(), workers);
  parallel_for(pool, workers, tasks.count(),
               [&](Index task, Index worker) { tasks.run(task, scratch.of_worker(worker)); });
}

}  // namespace

const char* run(const PoolCall& call, const Machine& machine, const ThreadPool& pool) {
  (call.channels_first ? run_planar_patches : run_tiles)(call, machine, pool);
  return call.pass == PoolPass::kIm2col || call.pass == PoolPass::kCol2im ? "patches" : "pool";
}

}  // namespace gradops
