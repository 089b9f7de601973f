#include "ops/conv/cpu/winograd/planner.h"

#include <cmath>
#include <optional>

#include "ops/conv/cpu/winograd/plan.h"

namespace gradops {
namespace {

struct Owner {
  WinogradPlan plan;
};

WinogradAxis tiled_axis(const Axis& axis, ConvPass pass, Index tile) {
  const bool transposed = pass == ConvPass::kInputGrad;
  WinogradAxis tiled{.source_size = transposed ? axis.output : axis.input,
                     .result_size = transposed ? axis.input : axis.output,
                     .offset = transposed ? axis.low - (axis.extent() - 1) : -axis.low,
                     .dilation = axis.dilation,
                     .tile = tile,
                     .tiles = 0,
                     .plain_taps = tile == 1 ? axis.window : 1,
                     .source_end = 0};
  const Index span = tile * tiled.interleaving();
  tiled.tiles = tiled.result_size / span * tiled.interleaving() +
                min(tiled.interleaving(), tiled.result_size % span);
  tiled.source_end = min(tiled.source_size, tiled.result_size + tiled.offset + axis.extent() - 1);
  return tiled;
}

// Whether results along this axis may share a tile. In a causal layer they may not, since no bit of
// one may depend on later inputs. A 1-D layer is often padded by its caller, so there any window
// that is not centred counts as causal.
bool can_transform(const Window& window, int index, ConvPass pass) {
  const Axis& axis = window.axes[index];
  if (axis.window != 3) return false;
  if (pass == ConvPass::kWeightGrad) return true;
  const bool lone = window.taps() == axis.window;
  if (lone) return axis.low == axis.dilation && axis.high == axis.dilation;
  return max(axis.low, axis.high) < axis.extent() - 1;
}

// All of the plan but its blocks, if the layer has the axes for this tile.
std::optional<WinogradPlan> describe(const ConvGeometry& geometry, ConvPass pass,
                                     WinogradTile kind) {
  const auto& axes = geometry.window.axes;
  WinogradPlan plan{};
  plan.kind = kind;
  const auto usable = [&](int index) { return can_transform(geometry.window, index, pass); };
  plan.outer = usable(2) ? 2 : 1;
  const bool has_width = usable(kWidth), has_outer = usable(plan.outer);
  if (kind == WinogradTile::k4 ? !has_width && !has_outer : !has_width || !has_outer) return {};
  Extents tile{1, 1, 1, 1};
  if (kind == WinogradTile::k4) {
    tile[has_width ? kWidth : plan.outer] = 4;
  } else {
    tile[kWidth] = tile[plan.outer] = kind == WinogradTile::k4x4 ? 4 : 2;
  }

  const bool transposed = pass == ConvPass::kInputGrad;
  const WeightSteps steps = geometry.weight_steps();
  plan.source = source_image(geometry, pass);
  plan.result = result_image(geometry, pass);
  plan.result_pixels = result_pixels(geometry, pass);
  plan.groups = geometry.groups;
  plan.depth = plan.group_sources = group_sources(geometry, pass);
  plan.columns = group_results(geometry, pass);
  plan.row_step = transposed ? steps.output : steps.input;
  plan.column_step = transposed ? steps.input : steps.output;
  plan.group_step = geometry.group_outputs * steps.output;
  plan.first_weight = transposed ? (geometry.window.taps() - 1) * steps.tap : 0;
  plan.tiles = plan.points = 1;
  Index tap_step = transposed ? -steps.tap : steps.tap;
  for (int i = kWidth; i >= 0; tap_step *= axes[i--].window) {
    const WinogradAxis& axis = plan.axes[i] = tiled_axis(axes[i], pass, tile[i]);
    plan.tap_steps[i] = tap_step;
    plan.tiles *= axis.tiles;
    plan.points *= axis.points();
    plan.depth *= axis.plain_taps;
  }
  return plan;
}

// In vector multiply-adds, for one group of one problem.
double work(const WinogradPlan& plan, const Machine& machine) {
  const double tiles = plan.tiles, depth = plan.depth, columns = machine.vectors(plan.columns);
  const double sources = depth / plan.group_sources * machine.vectors(plan.group_sources);
  const double moves =
      tiles * (sources * ceil_div(plan.columns, kWinogradColumns) + columns + kWinogradTileMoves) +
      depth * columns;
  return plan.points * (max(4, plan.tiles) * depth * columns + moves * kWinogradPointWork);
}

// With the tile that takes the least work.
std::optional<WinogradPlan> choose_plan(const Layer& layer) {
  std::optional<WinogradPlan> best;
  for (WinogradTile kind : {WinogradTile::k2x2, WinogradTile::k4, WinogradTile::k4x4}) {
    const std::optional<WinogradPlan> plan = describe(layer.geometry, layer.pass, kind);
    if (plan && (!best || work(*plan, layer.machine) < work(*best, layer.machine))) best = plan;
  }
  if (best) best->gemm = &widening_gemm(layer.machine);
  return best;
}

// The smallest multiple of `unit` that cuts `total` into as few pieces as `most` would.
Index even_block(Index total, Index most, Index unit) {
  return even_piece(ceil_div(total, unit), most / unit) * unit;
}

void count_blocks(WinogradPlan& plan) {
  plan.tile_blocks = ceil_div(plan.tiles, plan.tile_block);
  plan.depth_blocks = ceil_div(plan.depth, plan.depth_block);
  plan.column_blocks = ceil_div(plan.columns, plan.column_block);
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
  plan.sources = add(plan.source_points.elements(plan.points));
  plan.weights = add(plan.packs_weights ? 0 : plan.weight_points.elements(plan.points));
  plan.results = add(plan.result_points.elements(plan.points));
  plan.staged = add(plan.strip_tiles * plan.points * plan.strip_pitch);
  plan.zeros = add(plan.strip_pitch);
  plan.magnitudes = add(plan.strip_pitch);
  plan.peak_pitch = round_up(plan.strip_tiles * plan.axes[kWidth].points(), lanes) + lanes;
  plan.peaks = add(kPeakRows * plan.peak_pitch);
  plan.verdicts = layout.add(plan.tile_block * sizeof(TileVerdict));
  return layout.bytes;
}

}  // namespace

bool can_use_winograd(const Layer& layer) {
  const ConvGeometry& geometry = layer.geometry;
  if (!geometry.flags.winograd || layer.machine.element == Element::kFloat64) return false;
  if (geometry.mirrored) return false;
  if (min(geometry.group_inputs, geometry.group_outputs) < kLeastWinogradChannels) return false;
  for (const Axis& axis : geometry.window.axes) {
    if (axis.stride > 1 && axis.output > 1) return false;
  }
  return choose_plan(layer).has_value();
}

bool winograd_wins(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  // Close calls go to the direct kernels, which are more accurate.
  const double direct = 0.9 * Tiler(geometry.window, pass).products() *
                        group_sources(geometry, pass) *
                        machine.vectors(group_results(geometry, pass));
  return work(*choose_plan(layer), machine) < direct;
}

ConvTasks plan_winograd(const Layer& layer) {
  const ConvGeometry& geometry = layer.geometry;
  const Machine& machine = layer.machine;
  const auto owner = std::make_shared<Owner>(Owner{*choose_plan(layer)});
  WinogradPlan& plan = owner->plan;
  const Index lanes = machine.lanes(), panel = lanes * plan.gemm->panel_vectors;
  // The depth's blocks fix the order of the sums; the others may follow the machine.
  plan.depth_block = even_block(plan.depth, kWinogradDepth, lanes);
  const float terms = plan.depth_block + ceil_div(plan.depth, plan.depth_block) + plan.points;
  plan.error_scale = kWinogradRounding * std::sqrt(terms) / kWinogradError;
  const Index weight_bytes = machine.bytes_of_sums(plan.points * plan.depth * plan.columns);
  plan.packs_weights =
      plan.tiles * (geometry.problems / geometry.weight_problems) > kUnpackedWinogradTiles &&
      plan.groups * weight_bytes <= kPackedWeightBytes;
  plan.column_block = even_block(plan.columns, kWinogradColumns, lanes);
  const Index tile_bytes =
      machine.bytes_of_sums(plan.points * (plan.depth_block + plan.column_block));
  const Index cached_tiles = cache_blocks().winograd_tiles / tile_bytes;
  const Index most_tiles = !plan.packs_weights                   ? kUnpackedWinogradTiles
                           : cached_tiles >= kLeastWinogradTiles ? min(cached_tiles, 96)
                                                                 : kStreamedWinogradTiles;
  plan.tile_block = even_block(plan.tiles, most_tiles, plan.tiles > 4 * most_tiles ? 6 : 2);
  const auto tasks = [&] { return plan.groups * plan.tile_blocks * plan.column_blocks; };
  // Smaller blocks repeat transforms, so settle for fewer tasks than elsewhere.
  for (count_blocks(plan); geometry.problems * tasks() < machine.wanted_tasks() / 4;
       count_blocks(plan)) {
    const bool cuts_tiles =
        plan.tile_block > 4 && (plan.column_block <= panel ||
                                plan.tile_block * (plan.packs_weights ? 8 : 2) > plan.column_block);
    if (cuts_tiles) {
      plan.tile_block = even_block(plan.tiles, max(4, round_up(plan.tile_block / 2, 2)), 2);
    } else if (plan.column_block >
               (geometry.problems * tasks() < machine.threads ? lanes : panel)) {
      plan.column_block = halved(plan.column_block, plan.columns, lanes);
    } else {
      break;
    }
  }
  const Index worker_bytes = lay_out(plan, machine);

  Packing packing;
  if (plan.packs_weights) {
    packing.tasks = plan.groups * plan.column_blocks * plan.depth_blocks;
    packing.elements = packing.tasks * plan.weight_points.elements(plan.points);
    packing.run = [owner, kernel = machine.kernels<WinogradKernels>().pack](auto... arguments) {
      kernel(owner->plan, arguments...);
    };
  }
  return {{tasks(), worker_bytes, bind_plan(machine.kernels<WinogradKernels>().forward, owner)},
          packing};
}

GradTasks plan_winograd_grad(const Layer& layer) {
  const ConvGeometry& geometry = layer.geometry;
  const Machine& machine = layer.machine;
  const auto owner = std::make_shared<Owner>(Owner{*choose_plan(layer)});
  WinogradPlan& plan = owner->plan;
  const Index lanes = machine.lanes();
  // The blocks of tiles and their slices fix the order of the sums.
  plan.tile_block = even_piece(plan.tiles, kWinogradGradTiles);
  plan.depth_block = even_block(plan.depth, kWinogradDepth, lanes);
  plan.column_block = even_block(plan.columns, kWinogradColumns, lanes);
  count_blocks(plan);
  plan.slices = {choose_slices(geometry, ceil_div(plan.tile_blocks, 2), machine).count,
                 plan.tile_blocks};
  const auto tasks = [&] {
    return plan.slices.count * plan.groups * plan.depth_blocks * plan.column_blocks;
  };
  for (; geometry.problems * tasks() < machine.wanted_tasks() / 4; count_blocks(plan)) {
    const bool threads_idle = geometry.problems * tasks() < machine.threads;
    if (plan.column_block > max(plan.depth_block, (threads_idle ? 1 : 2) * lanes)) {
      plan.column_block = halved(plan.column_block, plan.columns, lanes);
    } else if (plan.depth_block > (threads_idle ? kLeastWinogradGradRows : 2 * lanes)) {
      plan.depth_block = halved(plan.depth_block, plan.depth, lanes);
    } else {
      break;
    }
  }
  const Index worker_bytes = lay_out(plan, machine);
  return {{tasks(), worker_bytes, bind_plan(machine.kernels<WinogradKernels>().weight_grad, owner)},
          plan.slices.count};
}

}  // namespace gradops
