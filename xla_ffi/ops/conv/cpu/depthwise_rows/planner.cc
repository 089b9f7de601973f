#include "ops/conv/cpu/depthwise_rows/planner.h"

#include "ops/conv/cpu/along_width/planner.h"
#include "ops/conv/cpu/depthwise_rows/plan.h"
#include "ops/conv/cpu/work.h"

namespace gradops {
namespace {

// A tile's last unit may reach a little beyond the limit on a row. This is never written, but if it
// were const it would take room in the library's file.
alignas(kCacheLine) std::byte zero_row[2 * kLongestRowBytes];

struct RowsOwner {
  std::vector<Index> tap_weights = {};
  RowsPlan plan = {};
};

RowsAxis rows_axis(const Layer& layer, int index) {
  const Axis& axis = layer.geometry.window.axes[index];
  const Index dilation = axis.window > 1 ? axis.dilation : 1;
  if (layer.pass != ConvPass::kInputGrad)
    return {axis.input, axis.output, axis.window, axis.stride, 1, dilation, axis.low, axis.mode};
  const Index low = axis.extent() - 1 - axis.low;
  return {axis.output, axis.input, axis.window, 1, axis.stride, dilation, low, axis.mode};
}

bool is_signal(const Window& window) {
  const auto is_absent = [](const Axis& axis) { return is_identity(axis) && axis.input == 1; };
  return is_absent(window.axes[1]) && is_absent(window.axes[2]);
}

// The pixels in a unit, such that a row takes the fewest vectors.
Index choose_unit(const Layer& layer) {
  const Machine& machine = layer.machine;
  const Index channels = layer.geometry.groups, width = rows_axis(layer, kWidth).results;
  if (layer.geometry.window.axes[kWidth].stride > 1) return 1;
  // A few empty lanes cost less than copying the source.
  if (channels >= machine.lanes() && 4 * channels >= 3 * round_up(channels, machine.lanes()))
    return 1;
  // Starting a unit costs about a third of a vector.
  const auto cost = [&](Index pixels) {
    return ceil_div(width, pixels) * (3 * machine.vectors(pixels * channels) + 1);
  };
  Index best = 1;
  for (Index pixels = 2; pixels <= width && machine.vectors(pixels * channels) <= kMostUnitVectors;
       ++pixels) {
    if (cost(pixels) < cost(best)) best = pixels;
  }
  return best;
}

// Whether the rows of the source all fall into the same sets of L1.
bool rows_crowd(const Layer& layer) {
  const Index row = rows_axis(layer, kWidth).sources * layer.geometry.groups;
  return crowding(layer.machine.bytes_of_sums(row)) >= kL1Sets;
}

RowStaging choose_staging(const Layer& layer, Index unit_pixels) {
  const auto& [geometry, pass, machine] = layer;
  const Axis& height = geometry.window.axes[2];
  const bool padding = unit_pixels > 1 || geometry.window.pads_with_copies();
  const bool result = !machine.sums_in_place() || unit_pixels * geometry.groups < machine.lanes();
  const bool evicts = height.window > 4 * height.stride && rows_crowd(layer);
  return {.source = padding || result || evicts, .padding = padding, .result = result};
}

// Pieces of whole units, and of at most `most` elements but for the rest.
Cuts cut(Index total, Index unit, Index most) {
  const Index units = max(1, total / unit), size = even_piece(units, most / unit);
  return {ceil_div(units, size), min(size * unit, total), total};
}

Index longest(const Cuts& cuts) { return max(cuts.size, cuts[cuts.count - 1].size()); }

void list_taps(RowsOwner& owner, const Layer& layer) {
  RowsPlan& plan = owner.plan;
  const RowsAxis& height = plan.height;
  const WeightSteps steps = layer.geometry.weight_steps();
  const Index taps = layer.geometry.window.taps();
  const bool backwards = layer.pass == ConvPass::kInputGrad;
  owner.tap_weights.reserve(taps);
  for (Index d = 0; d < plan.depth.taps; ++d) {
    for (Index w = 0; w < plan.width.taps; ++w) {
      for (Index remainder = 0; remainder < height.up; ++remainder) {
        for (Index h = remainder; h < height.taps; h += height.up) {
          const Index tap = (d * height.taps + h) * plan.width.taps + w;
          owner.tap_weights.push_back((backwards ? taps - 1 - tap : tap) * steps.tap);
        }
      }
    }
  }
  plan.tap_weights = list_of(owner.tap_weights);
  plan.channel_step = steps.output;
}

Index choose_block_rows(const RowsPlan& plan, const Layer& layer, Index rows) {
  // Each row is a stream of memory, and too many of those hold one another up.
  const bool has_many_streams = plan.height.down > 1 && plan.prefetches;
  const bool crowds = plan.height.taps <= 3 && !plan.stages.source && rows_crowd(layer);
  if (rows > kMostResultRows && (has_many_streams || crowds)) return kMostResultRows / 2;
  return rows % 7 == 0 && rows % kMostResultRows != 0 ? 7 : kMostResultRows;
}

// All that fixes the order of sums, and so depends on the shape alone.
std::shared_ptr<RowsOwner> plan_row_tiles(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  const Window& window = geometry.window;
  const auto owner = std::make_shared<RowsOwner>();
  RowsPlan& plan = owner->plan;
  plan.depth = rows_axis(layer, 1);
  const RowsAxis& height = plan.height = rows_axis(layer, 2);
  const RowsAxis& width = plan.width = rows_axis(layer, kWidth);
  list_taps(*owner, layer);
  plan.zeros = zero_row;
  plan.unit_pixels = choose_unit(layer);
  plan.stages = choose_staging(layer, plan.unit_pixels);
  const Index pixel_bytes = machine.bytes_of_sums(geometry.groups);
  const Index pixels = max(window.input_pixels(), window.output_pixels());
  plan.prefetches = !plan.stages.source && pixels > kMostCachedRowsBytes / pixel_bytes;

  plan.phases = min(height.up * height.dilation, height.results);
  const Index rows = ceil_div(height.results, plan.phases);
  plan.block_rows = choose_block_rows(plan, layer, rows);
  plan.blocks = ceil_div(rows, plan.block_rows);
  plan.table_rows =
      (min(plan.block_rows, rows) - 1) * height.down + ceil_div(height.taps, height.up);

  const Index row_bytes = plan.stages.source ? kStagedRowBytes : kLongestRowBytes;
  const Index beyond_window = max(row_bytes / pixel_bytes - width.span(1), width.span(1));
  plan.columns = cut(width.results, plan.unit_pixels, beyond_window * width.up / width.down);
  plan.slices.tiles =
      window.axes[0].input * plan.depth.results * plan.columns.count * plan.blocks * plan.phases;
  return owner;
}

// Given the slices, cuts the channels if the tasks are too few, and lays out the scratch. Returns a
// problem's tasks.
Index finish_plan(RowsPlan& plan, const Layer& layer, ScratchLayout& layout) {
  const auto& [geometry, pass, machine] = layer;
  const Index lanes = machine.lanes(), line = kCacheLine / sum_bytes(machine.element);
  const Index others = geometry.problems * plan.slices.count;
  const Index cuts = plan.unit_pixels > 1 ? 1 : ceil_div(machine.wanted_tasks(), 4 * others);
  plan.channels = cut(geometry.groups, line, max(geometry.groups / cuts, 2 * line));

  const Index channels = longest(plan.channels), columns = longest(plan.columns);
  const Index rows = plan.depth.taps * plan.table_rows;
  // With a vector of slack. An odd number of lines spreads the rows over the cache's sets.
  const auto pitch = [&](Index pixels) {
    return round_up(pixels * channels + lanes, 2 * line) + line;
  };
  plan.units = layout.add(ceil_div(columns, plan.unit_pixels) * sizeof(RowUnit));
  plan.runs = layout.add(plan.depth.taps * plan.height.taps * sizeof(RowRun));
  plan.table = layout.add(rows * sizeof(void*));
  plan.line = layout.add(machine.bytes_of_sums((plan.unit_pixels + 1) * channels + lanes));
  if (plan.stages.source) {
    plan.source_pitch = pitch(plan.width.span(columns));
    plan.staged_rows = layout.add(rows * sizeof(Index));
    plan.sources = layout.add(machine.bytes_of_sums(rows * plan.source_pitch));
  }
  if (plan.stages.result) {
    plan.result_pitch = pitch(columns);
    plan.results = layout.add(machine.bytes_of_sums(plan.block_rows * plan.result_pitch));
  }
  return plan.slices.count * plan.channels.count;
}

}  // namespace

bool can_go_by_rows(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  if (geometry.groups == 1 || geometry.group_inputs != 1 || geometry.group_outputs != 1)
    return false;
  if (geometry.flags.channels_first || machine.element == Element::kFloat64) return false;
  for (const Axis& axis : geometry.window.axes) {
    if (axis.stride > (axis.dilation == 1 ? kMostRowStride : 1)) return false;
  }
  const Index longest_row = kLongestRowBytes / machine.bytes_of_sums(geometry.groups);
  return geometry.window.taps() <= kMostRowTaps &&
         2 * rows_axis(layer, kWidth).span(1) <= longest_row;
}

// Neither the batch nor the height counts, so that a band of a layer gets the bits of the whole.
bool rows_win(const Layer& layer) {
  const Window& window = layer.geometry.window;
  if (is_signal(window)) return false;
  const Index channels = layer.geometry.groups, unit_pixels = choose_unit(layer);
  const RowsAxis height = rows_axis(layer, 2), width = rows_axis(layer, kWidth);
  // The other kernels slide along the width, and these along the height. Whichever has the longer
  // runs loads less, though whole vectors make up for much.
  const Index run = run_taps(ceil_div(height.taps, height.up), height.down);
  const Index stride = width.down * width.up;
  if (unit_pixels > 1) return width.taps <= kMostFlatColumns * run;
  if (width.taps > 2 * run * stride) return false;
  // A larger window repays the planes that would fill the lanes.
  if (window.taps() > 3 * 3 && along_width_wins(layer)) return false;
  // Staging is repaid by short pixels, or by leaving out the padding of a small image.
  return !choose_staging(layer, unit_pixels).source || channels <= kMostStagedRowChannels ||
         (stride == 1 && width.results <= 2 * width.taps);
}

ConvTasks plan_rows(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  const auto owner = plan_row_tiles(layer);
  RowsPlan& plan = owner->plan;
  plan.slices.count = min(ceil_div(machine.wanted_tasks(), geometry.problems), plan.slices.tiles);
  ScratchLayout layout;
  const Index tasks = finish_plan(plan, layer, layout);
  const auto& kernels = machine.kernels<RowsKernels>();
  const Index unit = round_up(plan.unit_pixels * geometry.groups, machine.lanes());
  const Packing packing{1, unit * plan.tap_weights.size, Element::kFloat32,
                        [owner, &kernels](const void* weights, void* packed, Index) {
                          kernels.pack(owner->plan, weights, packed);
                        }};
  return {{tasks, layout.bytes, bind_plan(kernels.forward, owner), rows_work(layer, plan)},
          packing};
}

GradTasks plan_rows_grad(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  const auto owner = plan_row_tiles(layer);
  RowsPlan& plan = owner->plan;
  const Index worthwhile = geometry.window.output_pixels() / plan.unit_pixels / kLeastSliceUnits;
  plan.slices.count = choose_slices(geometry, min(plan.slices.tiles, worthwhile), machine).count;
  ScratchLayout layout;
  const Index tasks = finish_plan(plan, layer, layout);
  const Index unit = round_up(plan.unit_pixels * longest(plan.channels), machine.lanes());
  plan.sums = layout.add(machine.bytes_of_sums(plan.sets_of_sums() * unit * plan.tap_weights.size));
  return {{tasks, layout.bytes, bind_plan(machine.kernels<RowsKernels>().weight_grad, owner),
           rows_work(layer, plan)},
          plan.slices.count};
}

}  // namespace gradops
