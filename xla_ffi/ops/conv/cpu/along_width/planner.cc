#include "ops/conv/cpu/along_width/planner.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "ops/conv/cpu/along_width/plan.h"
#include "ops/conv/cpu/work.h"

namespace gradops {
namespace {

struct WidthOwner {
  Tiler tiler;
  std::vector<Index> term_slots = {}, term_weights = {};
  WidthPlan plan = {};
};

// In the window's order, so that the order of the sums does not depend on the tile.
void list_terms(WidthOwner& owner, const ConvGeometry& geometry, ConvPass pass) {
  WidthPlan& plan = owner.plan;
  const WeightSteps steps = geometry.weight_steps();
  const bool transposed = pass == ConvPass::kInputGrad;
  const Tiling& tiling = plan.tiling;
  std::vector<Index> taps(tiling.tap_slots.size);
  std::iota(taps.begin(), taps.end(), 0);
  for (const Phase& phase : tiling.phases) {
    const std::span own(taps.data() + phase.taps.begin, phase.taps.size());
    const auto place = [&](Index tap) { return tiling.tap_weights[tap]; };
    if (!std::ranges::is_sorted(own, {}, place)) std::ranges::sort(own, {}, place);
  }
  owner.term_slots.reserve(taps.size() * plan.group_sources);
  owner.term_weights.reserve(taps.size() * plan.group_sources);
  for (Index tap : taps) {
    for (Index c = 0; c < plan.group_sources; ++c) {
      owner.term_slots.push_back(tiling.tap_slots[tap] + c * plan.source_pitch);
      owner.term_weights.push_back(tiling.tap_weights[tap] * steps.tap +
                                   c * (transposed ? steps.output : steps.input));
    }
  }
  plan.term_slots = list_of(owner.term_slots);
  plan.term_weights = list_of(owner.term_weights);
  plan.filter_step = transposed ? steps.input : steps.output;
  plan.group_step = geometry.group_outputs * steps.output;
}

// All of the plan but its slices and blocks, with small enough tiles for `tasks` of each problem.
std::shared_ptr<WidthOwner> plan_width_tiles(const Layer& layer, Index tasks,
                                             ScratchLayout& layout) {
  const auto& [geometry, pass, machine] = layer;
  const bool groups_lie_apart = geometry.flags.channels_first && geometry.groups > 1;
  Window window = geometry.window;
  if (groups_lie_apart) window.axes[0] = {};
  const auto owner = std::make_shared<WidthOwner>(WidthOwner{Tiler(window, pass)});
  WidthPlan& plan = owner->plan;
  plan.images = groups_lie_apart ? geometry.window.axes[0].input : 1;
  plan.staged_groups = groups_lie_apart ? 1 : geometry.groups;
  plan.source = source_image(geometry, pass);
  plan.result = result_image(geometry, pass);
  plan.groups = geometry.groups;
  plan.group_sources = group_sources(geometry, pass);
  plan.group_results = group_results(geometry, pass);
  const Index sources = plan.staged_groups * plan.group_sources;
  const Index results = plan.staged_groups * plan.group_results;

  const Index lanes = machine.lanes(), unit = lanes * kWidthVectors;
  const Index tiles = ceil_div(tasks, plan.images * (plan.groups / plan.staged_groups));
  const Index cached = kWidthTileBytes / machine.bytes_of_sums(sources + results);
  // Staging the halo of a large window takes longer tiles to repay, and tiles of a better shape.
  const Tiling& tiling = plan.tiling = owner->tiler.tile({
      .positions = max(unit * (window.taps() > 8 * 8 ? 4 : 2),
                       min(cached, owner->tiler.positions() / tiles)),
      .slots = kLeastL2Bytes / machine.bytes_of_sums(sources),
      .least_positions = unit,
      .width_unit = unit,
      .adjacent_width = true,
      .in_order = window.taps() <= 5 * 5,
  });

  const TiledAxis& width = tiling.axes[kWidth];
  const bool joins = width.result_step == 2 && width.result_size > 1;
  plan.source_is_plane = sources == 1;
  plan.result_in_place = results == 1 && !tiling.has_gaps && (width.result_step == 1 || joins);
  plan.joined_phases = plan.result_in_place ? width.result_step : 1;

  const Index vectors =
      tiling.tile_positions / width.tile * machine.vectors(width.tile) + kWidthVectors;
  const Index phases = tiling.phases.size / plan.joined_phases;
  plan.source_pitch = spread_pitch(round_up(tiling.slots, lanes) + lanes, machine);
  plan.result_pitch = spread_pitch(vectors * lanes, machine);
  plan.tile =
      add_tile_regions(layout, tiling, machine.bytes_of_sums(sources * plan.source_pitch), phases);
  plan.phases = layout.add(phases * sizeof(PhaseVectors));
  plan.vectors = layout.add(phases * vectors * sizeof(WidthVector));
  if (!plan.result_in_place)
    plan.results = layout.add(machine.bytes_of_sums(results * plan.result_pitch + lanes));
  list_terms(*owner, geometry, pass);
  return owner;
}

// Blocks of at most `most` groups, and enough of them for the threads. Returns a problem's tasks.
Index choose_group_block(WidthPlan& plan, Index most, const Layer& layer) {
  const Index others = layer.geometry.problems * plan.slices.count;
  const Index wanted = ceil_div(layer.machine.wanted_tasks(), others);
  plan.group_block =
      max(plan.staged_groups, even_piece(plan.groups, min(most, ceil_div(plan.groups, wanted))));
  plan.group_blocks = ceil_div(plan.groups, plan.group_block);
  return plan.slices.count * plan.group_blocks;
}

// The results of one image that lie side by side, and are alike. A window of one cell joins rows.
Index row_length(const Window& window, ConvPass pass) {
  const auto size = [&](const Axis& axis) {
    return pass == ConvPass::kInputGrad ? ceil_div(axis.input, axis.stride) : axis.output;
  };
  Index length = size(window.axes[kWidth]);
  for (int i = kWidth; i > 1 && is_identity(window.axes[i]) && is_identity(window.axes[i - 1]); --i)
    length *= size(window.axes[i - 1]);
  return length;
}

// Stencils, and filters of signals and images, would leave the other kernels' lanes empty.
bool has_too_few_channels(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  const Window& window = geometry.window;
  const Index sources = group_sources(geometry, pass), results = group_results(geometry, pass);
  const bool interleaved = !geometry.flags.channels_first;
  if ((interleaved ? geometry.groups : 1) * sources > kMostWidthSources) return false;
  // Wider steps through the source are staged one element at a time.
  const Index step = window.axes[kWidth].stride * (interleaved ? geometry.in_channels() : 1);
  if (pass != ConvPass::kInputGrad && step > 2 * kMostWidthStride) return false;
  for (const Axis& axis : window.axes) {
    if (axis.stride > kMostWidthStride) return false;
  }
  // The gradient of a large window's few results is mostly padding, which scattering avoids.
  const double per_output = 1.0 * window.input_pixels() / window.output_pixels();
  if (pass == ConvPass::kInputGrad && per_output > 4 * window.product(&Axis::stride)) return false;
  // Channels first, the other kernels would spend longer on spreading a channel over its filters.
  const Index groups = !interleaved && results > sources ? 1 : geometry.groups;
  // Vector multiply-adds for each term of a row, of which the other kernels need `length`. A lone
  // filter waits for its loads, and so counts as more.
  const Index length = row_length(window, pass);
  const double work = machine.vectors(length) * (groups * std::max<double>(results, 1.5));
  return groups * results < machine.lanes() && work <= 0.8 * length;
}

// The depthwise kernel would have to transpose a channels-first layer.
bool saves_a_transpose(const Layer& layer) {
  const ConvGeometry& geometry = layer.geometry;
  const Window& window = geometry.window;
  if (!geometry.flags.channels_first || geometry.groups == 1) return false;
  if (geometry.group_inputs != 1 || geometry.group_outputs != 1) return false;
  // Only so is dx stored in place: at most two phases along an axis, each with results and taps.
  for (const Axis& axis : window.axes) {
    if (axis.stride > (axis.dilation == 1 ? min(2, min(axis.window, axis.input)) : 1)) return false;
  }
  const Index width = window.axes[kWidth].output, lanes = layer.machine.lanes();
  const double taps_per_input = 1.0 * window.taps() / window.product(&Axis::stride);
  // Each tap costs a load, so with many it pays to transpose, and slide the window over registers.
  const Index most = layer.pass == ConvPass::kWeightGrad ? kMostWidthGradTaps : kMostWidthTaps;
  const bool fills_a_vector = 8 * width >= 7 * lanes;
  return fills_a_vector && taps_per_input * round_up(width, lanes) <= most * width;
}

}  // namespace

bool along_width_wins(const Layer& layer) {
  return saves_a_transpose(layer) || has_too_few_channels(layer);
}

ConvTasks plan_along_width(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  ScratchLayout layout;
  const Index wanted = ceil_div(machine.wanted_tasks(), geometry.problems);
  const auto owner = plan_width_tiles(layer, wanted, layout);
  WidthPlan& plan = owner->plan;
  const Index tiles = plan.images * plan.tiling.tiles;
  plan.slices = {min(wanted, tiles), tiles};
  const Index tasks = choose_group_block(plan, plan.groups, layer);
  const auto& kernels = machine.kernels<WidthKernels>();
  const Packing packing{1, geometry.weights(), widening_gemm(machine).accumulator,
                        [owner, &kernels](const void* weights, void* packed, Index) {
                          kernels.pack(owner->plan, weights, packed);
                        }};
  return {{tasks, layout.bytes, bind_plan(kernels.forward, owner),
           along_width_work(layer, plan.tiling)},
          packing};
}

GradTasks plan_along_width_grad(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  ScratchLayout layout;
  const auto owner = plan_width_tiles(layer, 1, layout);
  WidthPlan& plan = owner->plan;
  // Each slice ends by adding up lanes, so there are only as many as few groups or long sums need.
  const Index tiles = plan.images * plan.tiling.tiles;
  const Index wanted =
      max(ceil_div(kMostSlices, plan.groups / plan.staged_groups), tiles / kMostSlices);
  plan.slices = {choose_slices(geometry, min(tiles, wanted), machine).count, tiles};
  // Each weight is summed in a vector of its own.
  const Index group_bytes = geometry.weights() / plan.groups * machine.isa.vector_bytes;
  const Index tasks = choose_group_block(plan, kWidthSumBytes / group_bytes, layer);
  plan.sums = layout.add(plan.group_block * group_bytes);
  return {{tasks, layout.bytes, bind_plan(machine.kernels<WidthKernels>().weight_grad, owner),
           along_width_work(layer, plan.tiling)},
          plan.slices.count};
}

}  // namespace gradops
