// Depthwise layers by rows: lists what each block of rows reads, and copies what cannot be read
// where it lies.
#include "cpu/simd/define_kernels.h"
#include "ops/conv/cpu/depthwise_rows/microkernels.h"
#include "ops/conv/cpu/stage.h"

namespace gradops::GRADOPS_ISA {

// Copies `channels` of each of `count` pixels. One copy serves all callers.
template <class To, class From>
[[gnu::noinline]] void copy_pixels(To* to, Index to_step, const From* from, Index from_step,
                                   Index count, Index channels) {
  convert_pixels(to, to_step, from, from_step, count, channels);
}

// Repeats the first `channels` values of a line for each pixel of a unit.
template <class T>
GRADOPS_INLINE void repeat_over_unit(const RowsPlan& plan, T* line, Index channels) {
  for (Index i = channels; i < plan.unit_pixels * channels; ++i) line[i] = line[i - channels];
}

template <class E>
void pack_rows(const RowsPlan& plan, const void* weights, void* packed) {
  using T = Sum<E>;
  const Index channels = plan.channels.total, size = plan.unit_pixels * channels;
  T* to = static_cast<T*>(packed);
  for (Index next = 0; next < size; next += kLanes<T>) {
    const Index first = min(next, max(0, size - kLanes<T>));
    const bool is_whole = plan.channel_step == 1 && first + kLanes<T> <= channels;
    Index places[kLanes<T>];
    for (Index lane = 0; lane < kLanes<T> && !is_whole; ++lane)
      places[lane] = modulo(first + lane, channels) * plan.channel_step;
    for (const Index tap : plan.tap_weights) {
      const E* const from = static_cast<const E*>(weights) + tap;
      E gathered[kLanes<T>];
      for (Index lane = 0; lane < kLanes<T> && !is_whole; ++lane)
        gathered[lane] = from[places[lane]];
      store(to, load(is_whole ? from + first : gathered));
      to += kLanes<T>;
    }
  }
}

// The cell that is read for one of the padded axis, or -1 for zeros.
GRADOPS_INLINE Index cell_at(const RowsAxis& axis, Index at) {
  if (0 <= at && at < axis.sources) return at;
  return axis.mode == PaddingMode::kConstant ? -1 : copied_cell(axis.mode, at, axis.sources);
}

struct RowsTask {
  Range channels;
  Index slice, problem;

  RowsTask(const RowsPlan& plan, Index index) {
    channels = plan.channels[take_coordinate(index, plan.channels.count)];
    slice = take_coordinate(index, plan.slices.count);
    problem = index;
  }
};

// Moves an array's pixels to or from scratch. It hides their type, so that the half types need no
// code of their own but this.
template <class T>
struct RowArray {
  void* data;
  Index element_bytes;
  void (*read)(T* to, Index, const void* from, Index, Index count, Index channels);
  void (*write)(void* to, Index, const T* from, Index, Index count, Index channels);

  template <class E>
  explicit RowArray(const E* array)
      : data(const_cast<E*>(array)),
        element_bytes(sizeof(E)),
        read([](T* to, Index step, const void* from, auto... rest) {
          copy_pixels(to, step, static_cast<const E*>(from), rest...);
        }),
        write([](void* to, auto... rest) { copy_pixels(static_cast<E*>(to), rest...); }) {}

  void* at(Index offset) const { return static_cast<std::byte*>(data) + offset * element_bytes; }
};

// Takes one task through its tiles.
template <class T>
class RowWalk {
 public:
  // The arrays, and the block's weights and epilogue, start at the task's first channel.
  RowWalk(const RowsPlan& plan, const RowsTask& task, RowArray<T> source, RowArray<T> result,
          T* weights, TileEpilogue<T> epilogue, std::byte* scratch)
      : plan_(plan),
        source_(source),
        result_(result),
        scratch_(scratch),
        tiles_(plan.slices.tiles_of(task.slice)),
        channels_(task.channels.size()),
        source_step_(plan.stages.source ? channels_ : plan.channels.total),
        result_step_(plan.stages.result ? channels_ : plan.channels.total) {
    block_.last_vector = max(0, plan.unit_pixels * channels_ - kLanes<T>);
    block_.tap_sources = plan.width.dilation * source_step_;
    block_.tap_weights = plan.width.up * plan.height.taps * kLanes<T>;
    block_.vector_weights = plan.tap_weights.size * kLanes<T>;
    block_.stride = plan.height.down;
    block_.weights = weights;
    block_.epilogue = epilogue;
    block_.prefetches = plan.prefetches;
  }

  [[gnu::noinline]] void run(bool is_grad) {
    Index listed = -1;
    for (Index tile = tiles_.begin; tile < tiles_.end; ++tile) {
      Index image = tile;
      const Index phase = take_coordinate(image, plan_.phases);
      const Index block = take_coordinate(image, plan_.blocks);
      const Index cut = take_coordinate(image, plan_.columns.count);
      const Index plane = take_coordinate(image, plan_.depth.results);
      if (cut != listed) list_units(plan_.columns[listed = cut], is_grad);
      const Range rows =
          piece(block, plan_.block_rows, ceil_div(plan_.height.results - phase, plan_.phases));
      for (Index row = rows.begin; row < rows.end;)
        row += make_block(image, plane, phase + row * plan_.phases, rows.end - row, is_grad);
    }
  }

 private:
  void list_units(Range columns, bool is_grad) {
    const RowsAxis& width = plan_.width;
    columns_ = columns;
    const Index first = width.reach(columns.begin).source;
    read_ = {first, max(first, width.last_source(columns.end - 1) + 1)};
    real_ = {clamp(read_.begin, 0, width.sources), clamp(read_.end, 0, width.sources)};
    if (!plan_.stages.padding) read_ = real_;
    RowUnit* const units = plan_.units.in<RowUnit>(scratch_);
    RowUnit* unit = units;
    for (Index next = columns.begin; next < columns.end; next += plan_.unit_pixels) {
      // The last unit overlaps the one before, so it has sums of gradients of its own.
      const Index column = min(next, columns.end - plan_.unit_pixels);
      const Index apart =
          is_grad && column < next ? ceil_div(plan_.unit_pixels * channels_, kLanes<T>) : 0;
      auto [source, tap, count] = width.reach(column);
      for (; count > 0 && source < read_.begin; --count) source += width.dilation, tap += width.up;
      while (count > 0 && source + (count - 1) * width.dilation >= read_.end) --count;
      if (count == 0) source = read_.begin, tap = 0;
      *unit++ = {(source - read_.begin) * source_step_, (column - columns.begin) * result_step_,
                 apart * block_.vector_weights + tap * plan_.height.taps * kLanes<T>, count};
    }
    block_.units = {units, unit - units};
    for (Index i = 0; i < plan_.depth.taps * plan_.table_rows && plan_.stages.source; ++i)
      plan_.staged_rows.in<Index>(scratch_)[i] = -1;
  }

  // The tile's part of a row of the source. A staged row stays in its slot for the next block.
  const void* source_row(Index row, Index slot) const {
    const RowsAxis& width = plan_.width;
    const Index step = plan_.channels.total, first = row * width.sources * step;
    if (!plan_.stages.source) return source_.at(first + read_.begin * step);
    T* const staged = plan_.sources.in<T>(scratch_) + slot * plan_.source_pitch;
    Index& held = plan_.staged_rows.in<Index>(scratch_)[slot];
    if (held == row) return staged;
    // Zeros stay where they are. Lanes beyond the end take no part, but could be slow if subnormal.
    if (held < 0) zero(staged + read_.size() * channels_, kLanes<T>);
    const auto copy = [&](Index column, Index cell, Index count) {
      source_.read(staged + (column - read_.begin) * channels_, channels_,
                   source_.at(first + cell * step), step, count, channels_);
    };
    const auto pad = [&](Index begin, Index end) {
      if (width.mode != PaddingMode::kConstant) {
        for (Index column = begin; column < end; ++column) copy(column, cell_at(width, column), 1);
      } else if (held < 0 && begin < end) {
        zero(staged + (begin - read_.begin) * channels_, (end - begin) * channels_);
      }
    };
    pad(read_.begin, min(read_.end, 0));
    if (real_.size() > 0) copy(real_.begin, real_.begin, real_.size());
    pad(max(read_.begin, width.sources), read_.end);
    held = row;
    return staged;
  }

  // Lists the rows that `rows` rows of results read, and their runs. Returns the taps in a run.
  Index list_runs(Index image, Index plane, Index row, Index rows) {
    const RowsAxis &depth = plan_.depth, &height = plan_.height;
    const Reach planes = depth.reach(plane), down = height.reach(row);
    const Index taps = run_taps(down.count, height.down);
    const Index first_tap =
        down.tap * (height.taps / height.up) + min(down.tap, height.taps % height.up);
    const Index count = (rows - 1) * height.down + down.count;
    const Index first_slot = modulo(floor_div(down.source, height.dilation), plan_.table_rows);
    RowRun* const runs = plan_.runs.in<RowRun>(scratch_);
    RowRun* run = runs;
    for (Index d = 0; d < planes.count && down.count > 0; ++d) {
      const Index own_plane = cell_at(depth, planes.source + d * depth.dilation);
      if (own_plane < 0) continue;
      const Index before = (image * depth.sources + own_plane) * height.sources;
      const void** const table = plan_.table.in<const void*>(scratch_) + d * plan_.table_rows;
      for (Index i = 0, slot = first_slot; i < count; ++i) {
        const Index cell = cell_at(height, down.source + i * height.dilation);
        table[i] = cell < 0 ? plan_.zeros : source_row(before + cell, d * plan_.table_rows + slot);
        if (++slot == plan_.table_rows) slot = 0;
      }
      const Index tap = (planes.tap + d * depth.up) * plan_.width.taps * height.taps + first_tap;
      for (Index t = 0; t < down.count; t += taps) *run++ = {table + t, (tap + t) * kLanes<T>};
    }
    block_.runs = {runs, run - runs};
    return taps;
  }

  // Prefetches the block's rows a little further on: of the source, those that are new to it.
  void aim(Index image, Index plane, Index row) {
    const RowsAxis &depth = plan_.depth, &height = plan_.height, &width = plan_.width;
    constexpr Index kDistance = 2 * kCacheLine;
    // Unsigned, as an address in vast padding may wrap round.
    const std::uintptr_t pixel = plan_.channels.total * sizeof(T), pitch = width.sources * pixel;
    const Index planes =
        image * depth.sources + clamp(depth.last_source(plane), 0, depth.sources - 1);
    const Index rows = planes * height.sources + height.last_source(row) - (height.down - 1);
    const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(source_.data) + rows * pitch +
                                 width.last_source(columns_.begin) * pixel;
    block_.source_ahead = {first + kDistance, static_cast<Index>(height.dilation * pitch),
                           static_cast<Index>(pixel) * width.down / width.up};
    block_.result_ahead = {address_of(block_.results, 0) + kDistance,
                           block_.result_pitch * Index{sizeof(T)}, static_cast<Index>(pixel)};
  }

  // Makes the first of `most` rows of a phase, and returns how many.
  Index make_block(Index image, Index plane, Index row, Index most, bool is_grad) {
    const Index rows = rows_at_once(most), taps = list_runs(image, plane, row, rows);
    const Index step = plan_.channels.total, row_step = plan_.width.results * step;
    const Index pitch = plan_.height.results > plan_.phases ? plan_.phases * row_step : 0;
    const Index first =
        ((image * plan_.depth.results + plane) * plan_.height.results + row) * row_step +
        columns_.begin * step;
    const bool stages = plan_.stages.result;
    block_.results = stages ? plan_.results.in<T>(scratch_) : static_cast<T*>(result_.at(first));
    block_.result_pitch = stages ? plan_.result_pitch : pitch;
    for (Index r = 0; r < rows && stages && is_grad; ++r) {
      T* const staged = block_.results + r * plan_.result_pitch;
      zero(staged + columns_.size() * channels_, kLanes<T>);
      result_.read(staged, channels_, result_.at(first + r * pitch), step, columns_.size(),
                   channels_);
    }
    if (plan_.prefetches) aim(image, plane, row);
    is_grad ? make_rows<true>(block_, rows, taps) : make_rows<false>(block_, rows, taps);
    for (Index r = 0; r < rows && stages && !is_grad; ++r) {
      result_.write(result_.at(first + r * pitch), step, block_.results + r * plan_.result_pitch,
                    channels_, columns_.size(), channels_);
    }
    return rows;
  }

  const RowsPlan& plan_;
  const RowArray<T> source_, result_;
  std::byte* const scratch_;
  const Range tiles_;
  const Index channels_, source_step_, result_step_;  // between pixels, as the block sees them
  // The tile's columns of results, those of the source that its units read, and the real ones.
  Range columns_{}, read_{}, real_{};
  RowBlock<T> block_{};
};

template <class E>
void by_rows(const RowsPlan& plan, const PassArrays& arrays, Index index, std::byte* scratch) {
  using T = Sum<E>;
  const RowsTask task(plan, index);
  const Index first = task.channels.begin;
  Epilogue epilogue = arrays.epilogue<T>(task.problem);
  if (epilogue.bias && plan.unit_pixels > 1) {
    T* const line = plan.line.in<T>(scratch);
    zero(line, kLanes<T>);
    convert(line, static_cast<const T*>(epilogue.bias), task.channels.size());
    repeat_over_unit(plan, line, task.channels.size());
    epilogue.bias = line;
  }
  const T* const weights = arrays.weights.of<T>(task.problem) + first * plan.tap_weights.size;
  RowWalk<T>(plan, task, RowArray<T>(arrays.source.of<E>(task.problem) + first),
             RowArray<T>(arrays.result.of<E>(task.problem) + first), const_cast<T*>(weights),
             TileEpilogue<T>(epilogue).from(first), scratch)
      .run(false);
}

// Leaves in `line` the gradients of one tap, given its first vector of sums.
template <class T>
[[gnu::noinline]] void fold_unit(const RowsPlan& plan, const T* sums, Index channels, T* line) {
  const Index pixels = plan.unit_pixels, size = pixels * channels;
  const auto unpack = [&](T* to) {
    for (Index next = 0; next < size; next += kLanes<T>, sums += plan.tap_weights.size * kLanes<T>)
      store(to + min(next, max(0, size - kLanes<T>)), load(sums));
  };
  const auto add = [&](const T* from, Range own) {
    for (Index pixel = own.begin; pixel < own.end; ++pixel) {
      for (Index c = 0; c < channels; ++c) line[c] += from[pixel * channels + c];
    }
  };
  unpack(line);
  add(line, {1, pixels});
  const Index rest = plan.width.results % pixels;
  if (rest == 0) return;
  unpack(line + channels);
  add(line + channels, {pixels - rest, pixels});
}

template <class E>
void by_rows_grad(const RowsPlan& plan, const WeightGradArrays& arrays, Index index,
                  std::byte* scratch) {
  using T = Sum<E>;
  const RowsTask task(plan, index);
  const Index first = task.channels.begin, channels = task.channels.size();
  const Index taps = plan.tap_weights.size;
  T *const sums = plan.sums.in<T>(scratch), *const line = plan.line.in<T>(scratch);
  zero(sums, plan.sets_of_sums() * taps * round_up(plan.unit_pixels * channels, kLanes<T>));
  RowWalk<T>(plan, task, RowArray<T>(arrays.x.of<E>(task.problem) + first),
             RowArray<T>(arrays.dy.of<E>(task.problem) + first), sums, {}, scratch)
      .run(true);
  const GradientSlice<E> dw{arrays.dw, plan.slices.count, task.problem, task.slice};
  for (Index tap = 0; tap < taps; ++tap) {
    fold_unit(plan, sums + tap * kLanes<T>, channels, line);
    const Index offset = plan.tap_weights[tap] + first * plan.channel_step;
    if (plan.channel_step > 1) {
      for (Index c = 0; c < channels; ++c) dw.write_one(offset + c * plan.channel_step, line[c]);
    } else if (dw.slices == 1) {
      copy_pixels(dw.dw.template of<E>(dw.problem) + offset, 0, line, 0, 1, channels);
    } else {
      copy_pixels(dw.dw.template of<T>(dw.problem * dw.slices + dw.slice) + offset, 0, line, 0, 1,
                  channels);
    }
  }
}

template <class E>
constexpr RowsKernels kRowsKernels = {pack_rows<E>, by_rows<E>, by_rows_grad<E>};
template <>
constexpr RowsKernels kRowsKernels<double> = {};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(RowsKernels, kRowsKernels)
