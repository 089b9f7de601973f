#include "ops/conv/cpu/winograd/planner.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "ops/conv/cpu/winograd/blocks.h"
#include "ops/conv/cpu/work.h"

namespace gradops {
namespace {

struct WinogradOwner {
  WinogradPlan plan;
};

// One axis of one phase, with all its taps plain. Sets the place of the first in the window.
WinogradAxis plain_axis(const Axis& axis, ConvPass pass, Index phase, Index& first_tap) {
  WinogradAxis plain{};
  plain.dilation = axis.dilation,
  plain.source_step = plain.result_step = plain.tile = plain.taps = 1;
  if (pass == ConvPass::kInputGrad) {
    const Index lowest = modulo(phase + axis.low, axis.stride);
    plain.source_size = axis.output, plain.result_size = axis.input;
    plain.first_result = phase, plain.result_step = axis.stride;
    plain.window = ceil_div(axis.window - lowest, axis.stride);
    plain.offset = floor_div(phase + axis.low, axis.stride) - (plain.window - 1) * axis.dilation;
    first_tap = lowest + (plain.window - 1) * axis.stride;
  } else {
    plain.source_size = axis.input, plain.result_size = axis.output;
    plain.window = axis.window, plain.offset = -axis.low, plain.source_step = axis.stride;
    first_tap = 0;
  }
  plain.tiles = plain.positions =
      ceil_div(plain.result_size - plain.first_result, plain.result_step);
  plain.plain_taps = plain.window;
  plain.mode = axis.mode;
  plain.source_end = (plain.positions - 1) * plain.source_step + plain.offset +
                     (plain.window - 1) * plain.dilation + 1;
  if (plain.mode == PaddingMode::kConstant)
    plain.source_end = min(plain.source_end, plain.source_size);
  return plain;
}

void cut_into_tiles(WinogradAxis& axis, WinogradTile tile) {
  axis.tile = tile.results, axis.taps = tile.taps, axis.plain_taps = axis.source_step;
  const Index period = axis.tile * axis.dilation;
  axis.tiles =
      axis.positions / period * axis.dilation + min(axis.dilation, axis.positions % period);
}

// Whether results along this axis may share a tile. In a causal layer they may not, since no bit of
// one may depend on later inputs. A 1-D layer is often padded by its caller, so there any window
// that is not centred counts as causal.
bool can_transform(const Window& window, int index, ConvPass pass) {
  const Axis& axis = window.axes[index];
  if (axis.window < 3) return false;
  if (pass == ConvPass::kWeightGrad) return true;
  const Index most = max(axis.low, axis.high), reach = axis.extent() - 1;
  if (window.taps() == axis.window) {
    return axis.low == axis.high && 2 * most <= reach && 2 * most > reach - axis.stride;
  }
  // A strided causal layer may pad less, as its result belongs to the last step of its stride.
  return most < (axis.low == axis.high ? reach : axis.extent() - axis.stride);
}

// All of a phase's plan but its blocks, with this kind of tile if the layer has the axes for it.
std::optional<WinogradPlan> plan_with_tile(const ConvGeometry& geometry, ConvPass pass,
                                           const Extents& phase, int kind) {
  const Window window = without_idle_strides(geometry.window);
  const bool transposed = pass == ConvPass::kInputGrad;
  const WeightSteps steps = geometry.weight_steps();
  WinogradPlan plan{};
  plan.kind = kind;
  Index tap_step = steps.tap;
  for (int i = kWidth; i >= 0; tap_step *= window.axes[i--].window) {
    Index first_tap;
    plan.axes[i] = plain_axis(window.axes[i], pass, phase[i], first_tap);
    plan.first_weight += first_tap * tap_step;
    plan.tap_steps[i] = transposed ? -tap_step * window.axes[i].stride : tap_step;
  }
  const WinogradTile tile = kWinogradTiles[kind];
  const auto usable = [&](int index) {
    const Index taps = ceil_div(plan.axes[index].window, plan.axes[index].source_step);
    return can_transform(window, index, pass) && taps >= max(2, tile.taps - 1) && taps <= tile.taps;
  };
  plan.outer = usable(2) ? 2 : 1;
  const bool has_width = usable(kWidth), has_outer = usable(plan.outer);
  if (has_width + has_outer < tile.axes) return {};
  if (has_width) cut_into_tiles(plan.axes[kWidth], tile);
  if (!has_width || tile.axes == 2) cut_into_tiles(plan.axes[plan.outer], tile);

  plan.source = source_image(geometry, pass);
  plan.result = result_image(geometry, pass);
  plan.result_pixels = result_pixels(geometry, pass);
  plan.groups = geometry.groups;
  plan.depth = plan.group_sources = group_sources(geometry, pass);
  plan.columns = group_results(geometry, pass);
  plan.row_step = transposed ? steps.output : steps.input;
  plan.column_step = transposed ? steps.input : steps.output;
  plan.group_step = geometry.group_outputs * steps.output;
  plan.tiles = plan.points = 1;
  for (const WinogradAxis& axis : plan.axes) {
    plan.tiles *= axis.tiles;
    plan.points *= axis.points();
    plan.depth *= axis.plain_taps;
  }
  return plan;
}

// This and the next are in vector multiply-adds, for one group of one problem.
double work(const WinogradPlan& plan, const Machine& machine) {
  const double tiles = plan.tiles, depth = plan.depth, columns = machine.vectors(plan.columns);
  const double sources = depth / plan.group_sources * machine.vectors(plan.group_sources);
  const double moves =
      tiles * (sources * ceil_div(plan.columns, kWinogradColumns) + columns + kWinogradTileMoves) +
      depth * columns;
  double multiplied = 1;
  for (const WinogradAxis& axis : plan.axes) {
    const bool skips = axis.has_short_phase() && 2 * plan.group_sources >= kWinogradDepth;
    // Half of the phases then leave out a point: see multiply_points.
    multiplied *= axis.points() - (skips ? 0.5 : 0);
  }
  return multiplied * max(4, plan.tiles) * depth * columns +
         plan.points * moves * kWinogradPointWork;
}

double direct_work(const Layer& layer, const Extents& phase) {
  const auto& [geometry, pass, machine] = layer;
  const Window window = without_idle_strides(geometry.window);
  double count =
      1.0 * group_sources(geometry, pass) * machine.vectors(group_results(geometry, pass));
  for (int i = 0; i < kAxes; ++i) {
    Index first_tap;
    const WinogradAxis axis = plain_axis(window.axes[i], pass, phase[i], first_tap);
    count *= 1.0 * axis.positions * axis.window;
  }
  return count / dense_gemm(layer).terms_per_step;
}

// With the tile that takes the least work.
std::optional<WinogradPlan> choose_plan(const Layer& layer, const Extents& phase) {
  std::optional<WinogradPlan> best;
  for (int kind = 0; kind < kWinogradKinds; ++kind) {
    const std::optional<WinogradPlan> plan =
        plan_with_tile(layer.geometry, layer.pass, phase, kind);
    if (plan && (!best || work(*plan, layer.machine) < work(*best, layer.machine))) best = plan;
  }
  if (best) best->gemm = &widening_gemm(layer.machine);
  return best;
}

// Of all phases. Those with too few taps go to the direct method.
double work(const Layer& layer) {
  double sum = 0;
  for (const Extents& phase : winograd_phases(layer)) {
    const std::optional<WinogradPlan> plan = choose_plan(layer, phase);
    sum += plan ? work(*plan, layer.machine) : direct_work(layer, phase);
  }
  return sum;
}

// An odd number of cache lines between points spreads them over the cache's sets.
MatrixBatch point_matrices(Index rows, Index columns, const Machine& machine) {
  constexpr Index kLine = kCacheLine / sizeof(float);
  const Index pitch = spread_pitch(round_up(columns, machine.lanes()), machine);
  return {pitch, (ceil_div(max(4, round_up(rows, 2)) * pitch, kLine) | 1) * kLine};
}

// Returns the bytes that a worker needs.
Index lay_out(WinogradPlan& plan, const Machine& machine) {
  const Index lanes = machine.lanes();
  const auto in_place = [&](const Image& image) {
    return machine.element == Element::kFloat32 && image.plane == 1;
  };
  const bool whole_sources = plan.group_sources % lanes == 0 && plan.depth_block % lanes == 0;
  plan.source_in_place = in_place(plan.source) && whole_sources;
  plan.result_in_place = in_place(plan.result) && plan.columns % lanes == 0;
  // Whole vectors of a plain tap's channels may reach past the depth.
  const Index slack = whole_sources ? 0 : lanes;
  plan.source_points = point_matrices(plan.tile_block, plan.depth_block + slack, machine);
  plan.weight_points = point_matrices(plan.depth_block, plan.column_block, machine);
  plan.result_points = point_matrices(plan.tile_block, plan.column_block, machine);
  plan.strip_pitch = spread_pitch(max(plan.depth_block, plan.column_block), machine);
  plan.strip_tiles = min(plan.tile_block, kWinogradStripTiles);

  ScratchLayout layout;
  const auto add = [&](Index floats) { return layout.add(machine.bytes_of_sums(floats)); };
  plan.sources = add(plan.shares_points ? 0 : plan.source_points.elements(plan.points));
  plan.weights = add(plan.packs_weights ? 0 : plan.weight_points.elements(plan.points));
  plan.results = add(plan.result_points.elements(plan.points));
  plan.strip = add(plan.strip_tiles * plan.points * plan.strip_pitch);
  plan.zeros = add(plan.strip_pitch);
  plan.magnitudes = add(plan.strip_pitch);
  plan.peak_pitch = round_up(plan.strip_tiles * plan.axes[kWidth].points(), lanes) + lanes;
  plan.peaks = add(kPeakRows * plan.peak_pitch);
  plan.verdicts = layout.add(plan.tile_block * sizeof(TileVerdict));
  return layout.bytes;
}

}  // namespace

Window without_idle_strides(Window window) {
  for (Axis& axis : window.axes) {
    if (axis.output == 1) axis.stride = 1;
  }
  return window;
}

std::vector<Extents> winograd_phases(const Layer& layer) {
  std::vector<Extents> phases{Extents{}};
  if (layer.pass != ConvPass::kInputGrad) return phases;
  const Window window = without_idle_strides(layer.geometry.window);
  for (int i = 0; i < kAxes; ++i) {
    if (window.axes[i].stride == 1 || window.axes[i].input == 1) continue;
    for (Index p = 0, count = std::ssize(phases); p < count; ++p) {
      phases.emplace_back(Extents(phases[p]))[i] = 1;
    }
  }
  return phases;
}

bool can_use_winograd(const Layer& layer) {
  const ConvGeometry& geometry = layer.geometry;
  if (!geometry.flags.winograd || layer.machine.element == Element::kFloat64) return false;
  if (geometry.mirrored || geometry.window.taps() < 3) return false;
  if (min(geometry.group_inputs, geometry.group_outputs) < kLeastWinogradChannels) return false;
  for (const Axis& axis : without_idle_strides(geometry.window).axes) {
    if (axis.stride > (axis.dilation == 1 && axis.window > 1 ? 2 : 1)) return false;
  }
  return std::ranges::any_of(winograd_phases(layer),
                             [&](const Extents& phase) { return !!choose_plan(layer, phase); });
}

bool winograd_wins(const Layer& layer) {
  double direct = 0;
  for (const Extents& phase : winograd_phases(layer)) direct += direct_work(layer, phase);
  // Where dy is far smaller than dx, most taps see padding, which the direct kernels skip.
  const Window& window = layer.geometry.window;
  if (layer.pass == ConvPass::kInputGrad) {
    double positions = window.output_pixels();
    for (const Axis& axis : without_idle_strides(window).axes) positions *= axis.stride;
    direct *= std::min(1.0, 2 * positions / window.input_pixels());
  }
  // Close calls go to the direct kernels, which are more accurate.
  return work(layer) < 0.9 * direct;
}

ConvTasks plan_winograd(const Layer& layer) {
  ConvTasks largest{};
  for (const Extents& phase : winograd_phases(layer)) {
    const std::optional<ConvTasks> tasks = plan_winograd_phase(layer, phase);
    if (tasks && tasks->worker_bytes > largest.worker_bytes) largest = *tasks;
  }
  largest.work = winograd_work(layer, work(layer));
  return largest;
}

std::optional<ConvTasks> plan_winograd_phase(const Layer& layer, const Extents& phase) {
  const ConvGeometry& geometry = layer.geometry;
  const Machine& machine = layer.machine;
  const std::optional<WinogradPlan> chosen = choose_plan(layer, phase);
  if (!chosen) return {};
  const auto owner = std::make_shared<WinogradOwner>(WinogradOwner{*chosen});
  WinogradPlan& plan = owner->plan;
  const Index lanes = machine.lanes();
  // The depth's blocks fix the order of the sums; the others may follow the machine.
  plan.depth_block = even_block(plan.depth, kWinogradDepth, lanes);
  const float terms = plan.depth_block + ceil_div(plan.depth, plan.depth_block) + plan.points;
  plan.error_scale = kWinogradRounding * std::sqrt(terms) / kWinogradError;
  // A phase of dx has only its share of a filter's magnitude.
  for (const WinogradAxis& axis : plan.axes) plan.error_scale *= axis.result_step;
  const Index weight_bytes = machine.bytes_of_sums(plan.points * plan.depth * plan.columns);
  plan.packs_weights =
      plan.tiles * (geometry.problems / geometry.weight_problems) > kUnpackedWinogradTiles &&
      plan.groups * weight_bytes <= kPackedWeightBytes;
  plan.column_block = even_block(plan.columns, kWinogradColumns, lanes);
  const Index tile_bytes =
      machine.bytes_of_sums(plan.points * (plan.depth_block + plan.column_block));
  const Index cached_tiles = cache_blocks().winograd_tiles / tile_bytes;
  constexpr Index kMostCachedTiles = 96;
  const Index most_tiles = !plan.packs_weights ? kUnpackedWinogradTiles
                           : cached_tiles >= kLeastWinogradTiles
                               ? min(cached_tiles, kMostCachedTiles)
                               : kStreamedWinogradTiles;
  // A product takes its rows 6 at a time, or at a small cost any even number from 4 on.
  plan.tile_block = even_block(plan.tiles, most_tiles, plan.tiles > 4 * most_tiles ? 6 : 2);
  spread_over_threads(plan, geometry.problems, machine);
  const Index worker_bytes = lay_out(plan, machine);

  Packing packing;
  if (plan.packs_weights) {
    packing.tasks = plan.groups * plan.column_blocks * plan.depth_blocks;
    packing.elements = packing.tasks * plan.weight_points.elements(plan.points);
    packing.run = [owner, kernel = machine.kernels<WinogradKernels>().pack](auto... arguments) {
      kernel(owner->plan, arguments...);
    };
  }
  const WinogradKernels& kernels = machine.kernels<WinogradKernels>();
  const Index tile_blocks = plan.groups * plan.tile_blocks;
  ConvTasks tasks{
      {tile_blocks * plan.column_blocks, worker_bytes, bind_plan(kernels.forward, owner), {}},
      packing};
  if (plan.shares_points) {
    plan.shared_tiles = ceil_div(plan.tile_block, ceil_div(machine.threads, tile_blocks));
    const Index verdicts = round_up(plan.tile_block * sizeof(TileVerdict), kCacheLine);
    plan.shared_block = plan.shared_sources() + verdicts / sizeof(float);
    tasks.sharing = {tile_blocks * ceil_div(plan.tile_block, plan.shared_tiles),
                     machine.bytes_of_sums(tile_blocks * plan.shared_block),
                     bind_plan(kernels.share, owner)};
  }
  return tasks;
}

GradTasks plan_winograd_grad(const Layer& layer) {
  const ConvGeometry& geometry = layer.geometry;
  const Machine& machine = layer.machine;
  const auto owner = std::make_shared<WinogradOwner>(WinogradOwner{*choose_plan(layer, {})});
  WinogradPlan& plan = owner->plan;
  const Index lanes = machine.lanes();
  // The blocks of tiles and their slices fix the order of the sums.
  const Index blocks = ceil_div(plan.tiles, kWinogradGradTiles);
  const Index slices = choose_slices(geometry, ceil_div(blocks, 2), machine).count;
  plan.tile_block = ceil_div(plan.tiles, round_up(blocks, slices));
  plan.depth_block = even_block(plan.depth, kWinogradDepth, lanes);
  plan.column_block = even_block(plan.columns, kWinogradColumns, lanes);
  count_blocks(plan);
  plan.slices = {slices, plan.tile_blocks};
  spread_grad_over_threads(plan, geometry.problems, machine);
  const Index worker_bytes = lay_out(plan, machine);
  const WinogradKernels& kernels = machine.kernels<WinogradKernels>();
  GradTasks tasks{
      {plan.slices.count * plan.groups * plan.depth_blocks * plan.column_blocks, worker_bytes,
       bind_plan(kernels.weight_grad, owner), winograd_work(layer, work(plan, machine))},
      plan.slices.count};
  if (plan.shares_points) {
    const Index tile_blocks = plan.groups * plan.tile_blocks;
    plan.shared_block =
        plan.shared_sources() + plan.column_blocks * plan.result_points.elements(plan.points);
    tasks.sharing = {tile_blocks * (plan.depth_blocks + plan.column_blocks),
                     machine.bytes_of_sums(tile_blocks * plan.shared_block),
                     bind_plan(kernels.share_for_grad, owner)};
  }
  return tasks;
}

}  // namespace gradops
