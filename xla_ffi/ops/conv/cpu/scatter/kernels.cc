// The input gradient for layers with too few input channels to fill a vector. Each dy pixel is
// multiplied out to its whole window, taps and channels together in the lanes, and the windows are
// added into a tile of dx.
#include "cpu/simd/define_kernels.h"
#include "ops/conv/cpu/scatter/plan.h"
#include "ops/conv/cpu/stage.h"

namespace gradops::GRADOPS_ISA {

// to[i * to_step + j] += from[i * from_step + j], for i < count and j < length.
template <class T>
void add_strips(T* to, Index to_step, const T* from, Index from_step, Index count, Index length) {
  constexpr Index kLongestScalarStrip = 4;
  if (length <= kLongestScalarStrip) {
    for (Index j = 0; j < length; ++j) {
      for (Index i = 0; i < count; ++i) to[i * to_step + j] += from[i * from_step + j];
    }
    return;
  }
  // A load that overlaps a recent store in part stalls, so overlapping strips take turns.
  const Index gap = min(count, ceil_div(kLanes<T>, to_step));
  for (Index j = 0; j < length; j += kLanes<T>) {
    for (Index turn = 0; turn < gap; ++turn) {
      for (Index i = turn; i < count; i += gap) {
        T* const sum = to + i * to_step + j;
        store(sum, load(sum) + load(from + i * from_step + j, length - j));
      }
    }
  }
}

// Adds the given columns of a row of windows to the tile `inputs`, whose sums have a vector of
// slack behind them.
template <class T>
void add_windows(const ConvGeometry& geometry, const Box& inputs, const WindowRow& row,
                 Range columns, const T* product, Index product_step, T* sums) {
  const auto& axes = geometry.window.axes;
  const Axis& width = axes[kWidth];
  const Index channels = geometry.group_inputs;
  // The taps of a strip land next to each other.
  const Index strip_taps = width.dilation == 1 ? width.window : 1, strip = strip_taps * channels;
  const Index row_length = inputs.axes[kWidth].size() * channels, step = width.stride * channels;

  Index first_tap = floor_div(columns.begin, strip) * strip_taps;
  Index column = first_tap * channels, tap[kAxes];
  for (int i = kWidth; i >= 0; --i) tap[i] = take_coordinate(first_tap, axes[i].window);
  for (; column < columns.end; column += strip) {
    Index at[kAxes], target = 0;
    bool inside = true;
    for (int i = 0; i < kAxes; ++i) {
      at[i] = row.at[i] * axes[i].stride + tap[i] * axes[i].dilation - axes[i].low -
              inputs.axes[i].begin;
      if (i == kWidth) break;
      inside = inside && 0 <= at[i] && at[i] < inputs.axes[i].size();
      if (inside) target = target * inputs.axes[i].size() + at[i];
    }
    tap[kWidth] += strip_taps;
    for (int i = kWidth; i > 0 && tap[i] == axes[i].window; --i) tap[i] = 0, ++tap[i - 1];
    if (!inside) continue;

    const Index begin = max(column, columns.begin);
    const Index length = min(column + strip, columns.end) - begin;
    const Index first = at[kWidth] * channels + begin - column;
    const T* const from = product + row.product_row * product_step + begin - columns.begin;
    T* const to = sums + target * row_length;
    const auto add_clipped = [&](Index i) {
      const Index start = first + i * step;
      const Index low = max(0, -start), high = min(length, row_length - start);
      if (low < high)
        add_strips(to + start + low, step, from + i * product_step + low, 0, 1, high - low);
    };
    Range whole{0, row.count};
    while (whole.size() > 0 && first + whole.begin * step < 0) add_clipped(whole.begin++);
    while (whole.size() > 0 && first + (whole.end - 1) * step + length > row_length) {
      add_clipped(--whole.end);
    }
    if (whole.size() == 0) continue;
    add_strips(to + first + whole.begin * step, step, from + whole.begin * product_step,
               product_step, whole.size(), length);
  }
}

// Multiplies `count` staged dy pixels out to their windows and adds those to the tile.
template <class T>
void scatter_rows(const ScatterPlan& plan, const T* weights, const Box& inputs,
                  List<WindowRow> rows, Index count, PrefetchStream& ahead, std::byte* scratch) {
  const Panels& panels = plan.panels;
  const Index product_step = plan.panel_block * panels.width;
  Index* const source_offsets = plan.source_offsets.in<Index>(scratch);
  Index* const product_rows = plan.product_rows.in<Index>(scratch);
  for (Index r = 0; r < count; ++r) {
    source_offsets[r] = r * plan.pitch;
    product_rows[r] = r * product_step;
  }
  pad_rows(source_offsets, count);
  pad_rows(product_rows, count);

  const TermRun run{0, panels.depth};
  T* const product = plan.product.in<T>(scratch);
  for (Index block = 0; block * plan.panel_block < panels.count; ++block) {
    const Range own_panels = piece(block, plan.panel_block, panels.count);
    for (Index panel = own_panels.begin; panel < own_panels.end; ++panel) {
      const Index width = round_up(panels.columns_of(panel).size(), kLanes<T>);
      const Product windows{.a = plan.staged.in<T>(scratch),
                            .rows = source_offsets,
                            .a_step = 1,
                            .runs = {&run, 1},
                            .b = weights + panels.offset(0, panel),
                            .b_step = width,
                            .earlier = nullptr,
                            .epilogue = {},
                            .c = product + (panel - own_panels.begin) * panels.width,
                            .c_rows = product_rows,
                            .columns = width,
                            .ahead = &ahead};
      plan.gemm->multiply(windows, count, width / kLanes<T>);
    }
    for (const WindowRow& row : rows) {
      add_windows(plan.geometry, inputs, row, piece(block, product_step, panels.columns), product,
                  product_step, plan.sums.in<T>(scratch));
    }
  }
}

template <class E>
void scatter(const ScatterPlan& plan, const PassArrays& arrays, Index task, std::byte* scratch) {
  using T = Sum<E>;
  const ConvGeometry& geometry = plan.geometry;
  const auto& axes = geometry.window.axes;
  const Index group = take_coordinate(task, geometry.groups), channels = geometry.group_inputs;
  Box inputs, outputs;
  for (int i = kWidth; i >= 0; --i) {
    const auto& positions = plan.positions[i];
    const Range tile =
        piece(take_coordinate(task, positions.tiles), positions.tile, positions.count);
    const Index begin = positions.first + tile.begin, end = positions.first + tile.end;
    inputs.axes[i] = {max(0, begin * axes[i].stride - axes[i].low),
                      min(axes[i].input, end * axes[i].stride - axes[i].low)};
    outputs.axes[i] = {clamp(begin - positions.halo, 0, axes[i].output),
                       clamp(end, 0, axes[i].output)};
  }
  const Index problem = task;

  T* sums = plan.sums.in<T>(scratch);
  zero(sums, inputs.size() * channels + kLanes<T>);

  const T* const weights = arrays.weights.of<T>(problem) + plan.panels.offset(group, 0);
  const auto dy =
      Pixels{arrays.source.of<E>(problem), plan.dy}.from(group * geometry.group_outputs);
  WindowRow* const rows = plan.rows.in<WindowRow>(scratch);
  Index row_count = 0, staged_count = 0;
  PrefetchStream ahead;
  const auto flush = [&](Index next_pixel) {
    if (plan.dy.plane == 1 && geometry.groups == 1) {
      ahead.start(dy.addresses({next_pixel, next_pixel + staged_count}, {0, plan.dy.channels}), {},
                  plan.terms, plan.panels.depth);
    }
    scatter_rows(plan, weights, inputs, {rows, row_count}, staged_count, ahead, scratch);
    row_count = staged_count = 0;
  };
  const Index image_pixels = outputs.size() / max(outputs.axes[0].size(), 1);
  Index done = 0;
  for_each_row(outputs, axes[1].output, axes[2].output, axes[3].output, [&](Range pixels) {
    // Where blocks end fixes the order of the sums, so that is the same in every image.
    const bool starts_image = pixels.size() > 0 && modulo(done, image_pixels) == 0;
    if (starts_image && staged_count > 0 && staged_count + image_pixels > plan.row_block) {
      flush(pixels.begin);
    }
    done += pixels.size();
    while (pixels.size() > 0) {
      WindowRow& row = rows[row_count++];
      Index pixel = pixels.begin;
      for (int i = kWidth; i >= 0; --i) row.at[i] = take_coordinate(pixel, axes[i].output);
      row.count = min(pixels.size(), plan.row_block - staged_count);
      row.product_row = staged_count;
      dy.read({pixels.begin, row.count}, geometry.group_outputs,
              plan.staged.in<T>(scratch) + staged_count * plan.pitch, plan.pitch);
      staged_count += row.count;
      pixels.begin += row.count;
      if (staged_count == plan.row_block) flush(pixels.begin);
    }
  });
  if (staged_count > 0)
    scatter_rows(plan, weights, inputs, {rows, row_count}, staged_count, ahead, scratch);

  const TileEpilogue<T> epilogue = arrays.epilogue<T>(problem);
  epilogue.from(group * channels).apply(sums, channels, inputs.size(), channels);
  const auto dx = Pixels{arrays.result.of<E>(problem), plan.dx}.from(group * channels);
  for_each_row(inputs, axes[1].input, axes[2].input, axes[3].input, [&](Range pixels) {
    dx.write({pixels.begin, pixels.size()}, channels, sums, channels);
    sums += pixels.size() * channels;
  });
}

template <class E>
constexpr ScatterKernels kScatterKernels = {scatter<E>};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(ScatterKernels, kScatterKernels)
