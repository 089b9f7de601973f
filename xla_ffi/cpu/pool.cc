// Pools of either layout, and channels-last patches: cuts them into tiles and runs the kernels.
#include "cpu/planar_box.h"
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

Extents sizes_of(const Box& box) {
  return {box.axes[0].size(), box.axes[1].size(), box.axes[2].size(), box.axes[3].size()};
}

struct Strides {
  Extents source, result;
};

// Tasks: problem x tile of results x block of channels.
//
// With `planar`, each channel is a plane of its own, and a task transposes its tile into scratch.
class PoolTasks {
 public:
  PoolTasks(const PoolCall& call, const Machine& machine, bool planar)
      : call_(call), machine_(machine), backward_(is_backward(call.pass)), planar_(planar) {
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
    const bool patches = is_patches(call.pass);
    const Index columns = patches ? window.taps() : 1;
    const Extents inputs = sizes_of(window, &Axis::input),
                  outputs = sizes_of(window, &Axis::output);
    results_ = backward_ ? inputs : outputs;
    sources_ = backward_ ? outputs : inputs;
    strides_ = {strides_of(inputs, channels), strides_of(outputs, columns * channels)};
    if (backward_) std::swap(strides_.source, strides_.result);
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
    if (!planar) return;
    Extents sources;
    for (int i = 0; i < kAxes; ++i) {
      sources[i] = backward_ ? spans_[i]->most_outputs_near(tile_[i])
                             : spans_[i]->most_inputs_near(tile_[i]);
    }
    const Index bytes = element_bytes(machine.element) * channel_block_;
    staged_source_ = layout_.add(volume(sources) * bytes);
    staged_result_ = layout_.add(volume(tile_) * bytes);
    staged_winners_ =
        layout_.add(volume(backward_ ? sources : tile_) * channel_block_ * call.winner_bytes);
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
    if (planar_) return run_planar(problem, box, channels, scratch);
    const Index first_result = offset_of(box, strides_.result) + channels.begin;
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
    reduce(box, tile, strides_, scratch);
  }

 private:
  void reduce(const Box& box, PoolTile tile, const Strides& strides, std::byte* scratch) const {
    if (call_.pass == PoolPass::kAverageGrad) return spread_averages(box, tile, strides, scratch);
    for (int i = 0; i < kAxes; ++i) {
      Span* const storage = span_regions_[i].in<Span>(scratch);
      tile.axes[i] = backward_ ? spans_[i]->covers(box.axes[i], storage) : windows(i, box, storage);
    }
    set_strides(tile, strides.source, strides.result);
    if (call_.pass == PoolPass::kCol2im) point_at_columns(tile, scratch);
    kernel_(tile);
  }

  void run_planar(Index problem, const Box& box, Range channels, std::byte* scratch) const {
    Box near;
    for (int i = 0; i < kAxes; ++i) {
      near.axes[i] =
          backward_ ? spans_[i]->outputs_near(box.axes[i]) : spans_[i]->inputs_near(box.axes[i]);
    }
    const Index bytes = element_bytes(machine_.element), winner_bytes = call_.winner_bytes;
    const TransposeKernel transpose = machine_.kernels().transpose;
    const PlanarBox source{transpose, bytes, sources_, near, channels};
    const PlanarBox result{transpose, bytes, results_, box, channels};
    PlanarBox winners = backward_ ? source : result;
    winners.transpose =
        winner_bytes == 1 ? machine_.isa.transpose_bytes : machine_.isa.transpose_ints;
    winners.bytes = winner_bytes;
    void* const winner_planes =
        advance(call_.winners.data, problem * call_.winners.problem_step * winner_bytes);
    std::byte *const staged_source = staged_source_.in<std::byte>(scratch),
                     *const staged_result = staged_result_.in<std::byte>(scratch),
                     *const staged_winners = staged_winners_.in<std::byte>(scratch);

    source.read(advance(call_.source.data, problem * call_.source.problem_step * bytes),
                staged_source);
    if (winner_bytes > 0 && call_.pass != PoolPass::kMax)
      winners.read(winner_planes, staged_winners);
    const Strides strides{strides_of(sizes_of(near), channels.size()),
                          strides_of(sizes_of(box), channels.size())};
    // Spans count from the start of the whole source.
    const Index origin = -offset_of(near, strides.source);
    reduce(box,
           {.source = staged_source + origin * bytes,
            .result = staged_result,
            .winners = staged_winners + (backward_ ? origin * winner_bytes : 0),
            .winner_bytes = winner_bytes,
            .channels = channels.size(),
            .axes = {}},
           strides, scratch);
    result.write(advance(call_.result.data, problem * call_.result.problem_step * bytes),
                 staged_result);
    if (winner_bytes > 0 && call_.pass == PoolPass::kMax)
      winners.write(winner_planes, staged_winners);
  }

  void choose_blocks(Index pixels_per_result) {
    const Index channels = call_.geometry.channels, unit = 4 * machine_.lanes();
    const Index units = ceil_div(channels, unit);
    const Index result_bytes = machine_.bytes_of_sums(pixels_per_result);
    const Index tasks_wanted = ceil_div(machine_.wanted_tasks(), call_.problems);
    Extents halo;
    for (int i = 0; i < kAxes; ++i) {
      const Axis& axis = call_.geometry.window.axes[i];
      halo[i] = max(0, axis.extent() - axis.stride) / (backward_ ? 1 : axis.stride);
    }
    Index most = min(ceil_div(volume(results_), tasks_wanted),
                     min(kStreamTileBytes / result_bytes / channels,
                         kStreamTilePixels * (channels == 1 && !is_patches(call_.pass) ? 4 : 1)));
    if (channels == 1 || planar_) halo[kWidth] += kStreamTilePixels;  // keeps rows whole
    if (planar_) {
      most = min(ceil_div(volume(results_), ceil_div(tasks_wanted, units)),
                 kStreamTileBytes / result_bytes / unit);
    }
    tile_ =
        choose_tile(results_, halo, 1, [&](const Extents& tile) { return volume(tile) <= most; });
    for (int i = 0; i < kAxes; ++i) tiles_[i] = ceil_div(results_[i], tile_[i]);
    // Only a pool with few results, a global one say, is short of tasks after that.
    channel_block_ =
        min(channels, unit * even_piece(units, units / ceil_div(tasks_wanted, volume(tiles_))));
    if (planar_) channel_block_ = min(channel_block_, unit * max(1, most / volume(tile_)));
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
  void spread_averages(const Box& inputs, const PoolTile& tile, const Strides& strides,
                       std::byte* scratch) const {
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
    set_strides(divide, strides.source, share_strides);
    machine_.kernels().average.to_sums(divide);

    for (int i = 0; i < kAxes; ++i) {
      Span* const storage = span_regions_[i].in<Span>(scratch);
      add.axes[i] = spans_[i]->covers(inputs.axes[i], storage);
      for (Index j = 0; j < add.axes[i].spans.size; ++j) storage[j].first -= near.axes[i].begin;
    }
    set_strides(add, share_strides, strides.result);
    machine_.kernels().average.from_sums(add);
  }

  const PoolCall& call_;
  const Machine& machine_;
  const bool backward_, planar_;
  std::unique_ptr<AxisSpans> spans_[kAxes];
  PoolKernel kernel_;
  Extents sources_, results_, tile_, tiles_;
  Strides strides_;
  Index channel_block_, channel_blocks_;
  ScratchLayout layout_;
  Region span_regions_[kAxes], shares_, staged_source_, staged_result_, staged_winners_;
};

// Returns false, having done nothing, if planar tiles would take too much scratch.
bool run_tiles(const PoolCall& call, bool planar, const Machine& host, const ThreadPool& pool) {
  const Window& window = call.geometry.window;
  const double pixel_work = 1.0 * window.outputs() * window.taps() * 4 +
                            1.0 * (window.inputs() + window.outputs()) * kMoveWork;
  const Machine machine =
      host.for_work(pixel_work * call.problems *
                    (call.geometry.channels == 1 ? 0.25 : host.vectors(call.geometry.channels)));
  const PoolTasks tasks(call, machine, planar);
  if (planar && tasks.worker_bytes() > kMostPlanarBytes) return false;
  const Index workers = min(machine.threads, tasks.count());
  const Scratch scratch(0, tasks.worker_bytes(), workers);
  parallel_for(pool, workers, tasks.count(),
               [&](Index task, Index worker) { tasks.run(task, scratch.of_worker(worker)); });
  return true;
}

// Whether a pool of one channel does well with neighbours along the width in its lanes.
bool fills_lanes_along_width(const PoolCall& call, const Machine& machine) {
  const Window& window = call.geometry.window;
  const Axis& axis = window.axes[kWidth];
  // Spans are worked out for each place along the width, and its edges go one result at a time.
  return !call.geometry.adaptive && axis.stride <= 2 && axis.dilation == 1 && axis.low <= 0 &&
         axis.high <= 0 && axis.window <= axis.stride && axis.output >= machine.lanes() &&
         window.axes[kWidth - 1].output >= machine.lanes();
}

void run_windows(const PoolCall& call, const Machine& machine, const ThreadPool& pool) {
  const Window& window = call.geometry.window;
  const Index results = is_backward(call.pass) ? window.inputs() : window.outputs();
  if (call.problems == 0 || results == 0 || call.geometry.channels == 0) return;
  if (averages_whole_planes(call, machine)) return run_plane_average(call, machine, pool);
  // A channels-first pool arrives as images of one channel. Narrow ones go into the lanes.
  if (call.geometry.channels == 1 && window.axes[0].input > 1 && !is_patches(call.pass) &&
      !fills_lanes_along_width(call, machine)) {
    PoolCall planes = call;
    planes.geometry.channels = window.axes[0].input;
    planes.geometry.window.axes[0] = {};
    if (run_tiles(planes, true, machine, pool)) return;
  }
  run_tiles(call, false, machine, pool);
}

}  // namespace

const char* run(const PoolCall& call, const Machine& machine, const ThreadPool& pool) {
  (call.channels_first ? run_planar_patches : run_windows)(call, machine, pool);
  return is_patches(call.pass) ? "patches" : "pool";
}

}  // namespace gradops
