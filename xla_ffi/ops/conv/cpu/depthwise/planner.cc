#include "ops/conv/cpu/depthwise/planner.h"

#include <algorithm>

#include "ops/conv/cpu/work.h"

namespace gradops {
namespace {

struct DepthwiseOwner {
  Tiler tiler;
  std::vector<std::vector<TapRun>> runs = {};
  std::vector<PhaseTaps> phases = {};
  DepthwisePlan plan = {};
};

// Whether a vector holds whole groups with as many results as sources.
bool holds_square_groups(const Layer& layer) {
  const Index inputs = layer.geometry.group_inputs;
  return inputs == layer.geometry.group_outputs && layer.machine.lanes() % inputs == 0;
}

// Whether memory, rather than arithmetic, sets a depthwise layer's speed.
bool is_memory_bound(const Layer& layer) {
  const Window& window = layer.geometry.window;
  const double taps_per_input =
      1.0 * window.output_pixels() * window.taps() / window.input_pixels() / window.axes[1].window;
  // The pixels of a wide window would evict one another from one or two sets of L1.
  const bool crowds =
      crowding(layer.geometry.in_channels() * element_bytes(layer.machine.element)) >= kL1Sets / 2;
  return taps_per_input <=
         max(kMostStreamedTaps, crowds ? 0 : kStreamedTapsPerLane * layer.machine.lanes());
}

SourceAccess choose_access(const Layer& layer) {
  const ConvGeometry& geometry = layer.geometry;
  if (!holds_square_groups(layer)) return SourceAccess::kPermuted;
  if (geometry.group_inputs == layer.machine.lanes()) return SourceAccess::kBroadcast;
  const bool streams =
      geometry.group_inputs == 1 && !geometry.flags.channels_first && is_memory_bound(layer);
  return streams ? SourceAccess::kStreamed : SourceAccess::kStaged;
}

// Splits each phase's taps into runs, pairs and single taps. Runs beyond a multiple of `run_unit`
// become single taps too.
void list_runs(DepthwiseOwner& owner, Index run_unit, Index lanes) {
  DepthwisePlan& plan = owner.plan;
  const Tiling& tiling = plan.tiling;
  const Index slot_step = plan.access == SourceAccess::kStreamed ? 1 : lanes;
  owner.runs.reserve(3 * tiling.phases.size);
  for (const Phase& phase : tiling.phases) {
    std::vector<TapRun>&runs = owner.runs.emplace_back(), &singles = owner.runs.emplace_back();
    std::vector<TapRun>& pairs = owner.runs.emplace_back();
    for (Index tap = phase.taps.begin; tap < phase.taps.end;) {
      // Slots ascend, so the ends tell whether all between are neighbours.
      const auto starts = [&](Index count) {
        const Index last = tap + count - 1;
        return last < phase.taps.end && tiling.tap_slots[last] - tiling.tap_slots[tap] == count - 1;
      };
      const bool is_run = starts(kRunTaps),
                 is_pair = plan.access == SourceAccess::kStreamed && starts(2);
      for (Index permutation = 0; permutation < plan.permutations; ++permutation) {
        (is_run    ? runs
         : is_pair ? pairs
                   : singles)
            .push_back({tiling.tap_slots[tap] * slot_step + permutation * plan.permutation_step,
                        (tap * plan.group_sources + permutation) * lanes});
      }
      tap += is_run ? kRunTaps : is_pair ? 2 : 1;
    }
    for (; runs.size() % run_unit != 0; runs.pop_back()) {
      for (Index t = 0; t < kRunTaps; ++t) {
        singles.push_back({runs.back().source + t * slot_step,
                           runs.back().weight + t * plan.group_sources * lanes});
      }
    }
    owner.phases.push_back({list_of(runs), list_of(pairs), list_of(singles)});
  }
  plan.phases = list_of(owner.phases);
}

// Stays a few strips ahead of the furthest tap.
void plan_lookahead(DepthwisePlan& plan, const Machine& machine) {
  const Tiling& tiling = plan.tiling;
  const Index vectors = plan.source.channels / machine.lanes();
  if (vectors == 0 || plan.vector_blocks > 1 || tiling.has_gaps) return;
  // Rows and planes that are read side by side are fetched whole, so the cache must hold them.
  const TiledAxis &depth = tiling.axes[1], &height = tiling.axes[2];
  const double rows =
      depth.source_step > 1 ? depth.source_step * height.source_size : height.source_step;
  const double row_bytes =
      1.0 * tiling.axes[kWidth].source_size * plan.source.channels * element_bytes(machine.element);
  if (depth.result_step > 1 || (rows > 2 && rows * row_bytes > kLeastL2Bytes)) return;
  const auto lookahead = [&](Index TiledAxis::* size, bool has_taps) -> Lookahead {
    double step = plan.source.channels, reach = 0;
    for (const TiledAxis& axis : tiling.axes) {
      step *= 1.0 * axis.*size / axis.positions;
      reach = reach * axis.*size +
              (has_taps ? clamp(max(axis.most_offset, axis.source_step - 1), 0, axis.*size) : 0);
    }
    const double bytes = step * element_bytes(machine.element);
    // Most of such an array is never read.
    if (step > 2.0 * tiling.tap_slots.size * plan.source.channels) return {};
    // The rate is rounded up.
    return {step, static_cast<Index>(reach * plan.source.channels + kLookaheadPixels * step),
            static_cast<Index>(bytes / vectors / tiling.phases.size + 0.99)};
  };
  plan.source_ahead = lookahead(&TiledAxis::source_size, true);
  plan.result_ahead = lookahead(&TiledAxis::result_size, false);
}

// These depend on the shape alone, as the tile fixes the order of the taps.
TileLimits tile_limits(const DepthwisePlan& plan, const ConvGeometry& geometry, Index positions,
                       const Machine& machine) {
  TileLimits limits{.positions = kDepthwisePixels,
                    .slots = kDepthwiseStageBytes / (plan.staged_permutations * kCacheLine),
                    .least_positions = kLeastDepthwisePixels,
                    .width_unit = kStripWidth,
                    .adjacent_width = true};
  if (plan.access == SourceAccess::kStreamed) {
    limits.positions = positions / kMostSlices;
    limits.slots = INT64_MAX;
    limits.in_order = true;
  } else if (geometry.flags.channels_first) {
    // Whole rows, and the planes of one image, follow each other in memory.
    limits.positions = positions / geometry.window.axes[0].input;
    limits.width_unit *= 8;
  } else if (plan.prefetches) {
    // A line of each pixel is fetched ahead, and must fit in the sets of L2 that those share.
    const Index pixel_bytes = plan.source.channels * element_bytes(machine.element);
    limits.positions =
        max(kLeastL2Bytes / kCacheLine / crowding(pixel_bytes), 4 * kLeastDepthwisePixels);
  }
  limits.positions = clamp(limits.positions, kLeastDepthwisePixels, kDepthwisePixels);
  return limits;
}

// All of the plan that the three passes share.
std::shared_ptr<DepthwiseOwner> plan_depthwise_tiles(const Layer& layer, ScratchLayout& layout) {
  const auto& [geometry, pass, machine] = layer;
  const auto owner = std::make_shared<DepthwiseOwner>(DepthwiseOwner{Tiler(geometry.window, pass)});
  DepthwisePlan& plan = owner->plan;
  const Index lanes = machine.lanes(), vector_bytes = machine.isa.vector_bytes;
  plan.source = source_image(geometry, pass);
  plan.result = result_image(geometry, pass);
  plan.weight_steps = geometry.weight_steps();
  plan.group_sources = group_sources(geometry, pass);
  plan.group_results = group_results(geometry, pass);
  plan.access = choose_access(layer);
  const bool broadcasts = plan.access == SourceAccess::kBroadcast;
  plan.staged_permutations = plan.access == SourceAccess::kPermuted ? plan.group_sources : 1;
  plan.permutations = broadcasts ? lanes : plan.staged_permutations;
  plan.rotations = plan.group_sources / plan.permutations;
  const bool streams = plan.access == SourceAccess::kStreamed;
  plan.line_vectors = kCacheLine / vector_bytes;
  plan.prefetches = !streams && !geometry.flags.channels_first &&
                    plan.group_sources == plan.group_results &&
                    plan.source.channels > 2 * plan.line_vectors * lanes;

  const Tiling& tiling = plan.tiling =
      owner->tiler.tile(tile_limits(plan, geometry, owner->tiler.positions(), machine));
  plan.panels = make_panels(1, tiling.tap_slots.size * plan.group_sources, plan.result.channels, 1,
                            widening_gemm(machine));
  plan.permutation_step = broadcasts ? 1 : tiling.slots * lanes;
  plan.vector_step = plan.staged_permutations * tiling.slots * lanes;
  list_runs(*owner, pass == ConvPass::kWeightGrad && !streams ? kGradRuns : 1, lanes);

  const Index phases = max(tiling.phases.size, 1);
  // A streamed kernel stages only a pixel of zeros and the end of the array: see StreamedSource.
  const Index staged =
      streams ? 2 * plan.source.channels + 3 * lanes : plan.line_vectors * plan.vector_step;
  plan.tile = add_tile_regions(layout, tiling, machine.bytes_of_sums(staged), phases);
  plan.phase_rows = layout.add(phases * sizeof(Rows));
  if (streams) {
    plan.pointers = layout.add(tiling.slots * sizeof(void*));
    return owner;
  }
  for (Region& addresses : plan.addresses) {
    addresses = layout.add((tiling.slots + phases * tiling.tile_positions) * sizeof(void*));
  }
  plan.results = layout.add(tiling.tile_positions * plan.line_vectors * vector_bytes);
  if (plan.source.plane > 1) {
    const Index pixel_bytes = max(plan.staged_permutations, plan.line_vectors) * vector_bytes;
    plan.transposed_pixels = max(tiling.axes[kWidth].slots, kTransposedLineBytes / pixel_bytes);
    plan.transposed = layout.add(plan.transposed_pixels * pixel_bytes);
  }
  return owner;
}

// Vectors stay together, for long contiguous reads, as far as the tasks are enough. Channels-first,
// it is one line's tiles that follow each other in memory.
void choose_vector_block(DepthwisePlan& plan, Index other_tasks, Index most,
                         const Machine& machine) {
  const Tiling& tiling = plan.tiling;
  const Index lines = ceil_div(plan.panels.count, plan.line_vectors);
  if (plan.source.plane > 1 && tiling.tiles > tiling.axes[0].tiles) most = 1;
  plan.vector_block =
      plan.line_vectors *
      even_piece(lines, min(most / plan.line_vectors,
                            lines / ceil_div(max(1, machine.wanted_tasks() / 2), other_tasks)));
  plan.vector_blocks = ceil_div(plan.panels.count, plan.vector_block);
  if (plan.access == SourceAccess::kStreamed) plan_lookahead(plan, machine);
}

// Where slices and lines are too few for many cores, long slices are cut further.
Slices choose_depthwise_slices(const DepthwisePlan& plan, const ConvGeometry& geometry,
                               const Machine& machine) {
  Slices slices = choose_slices(geometry, plan.tiling.tiles, machine, kDepthwisePartialSumBytes);
  const Index most = min(choose_slices(geometry, plan.tiling.tiles, machine).count,
                         geometry.window.output_pixels() / kLongDepthwiseSlicePixels);
  const Index lines = geometry.problems * ceil_div(plan.panels.count, plan.line_vectors);
  while (lines * slices.count < kMostSlices && 2 * slices.count <= most) slices.count *= 2;
  return slices;
}

}  // namespace

bool depthwise_wins(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  const SourceAccess access = choose_access(layer);
  // Only the dense kernel takes terms in pairs, which repays it once a group fills a vector.
  if (access == SourceAccess::kBroadcast) return dense_gemm(layer).terms_per_step == 1;
  if (access != SourceAccess::kPermuted) return true;
  const Index sources = group_sources(geometry, pass), results = group_results(geometry, pass);
  if (2 * results > machine.lanes()) return false;
  const Window& window = geometry.window;
  const double products = 1.0 * window.output_pixels() * window.taps();
  const Index source_pixels =
      pass == ConvPass::kInputGrad ? window.output_pixels() : window.input_pixels();
  const double staged = std::min<double>(source_pixels, products);
  // In multiply-adds, for the groups of one vector of results.
  const double permuted =
      sources * (products + staged * (kPermutationWork + kGatherWork * ceil_div(sources, results)));
  const double dense = (sources * products / dense_gemm(layer).terms_per_step +
                        1.0 * kGroupStoreWork * result_pixels(geometry, pass)) *
                       machine.lanes() / results;
  return permuted < dense;
}

ConvTasks plan_depthwise(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  ScratchLayout layout;
  const auto owner = plan_depthwise_tiles(layer, layout);
  DepthwisePlan& plan = owner->plan;
  choose_vector_block(plan, geometry.problems * plan.tiling.tiles, INT64_MAX, machine);
  const Index slices = ceil_div(machine.wanted_tasks(), geometry.problems * plan.vector_blocks);
  plan.slices = {min(slices, plan.tiling.tiles), plan.tiling.tiles};
  const DepthwiseKernels& kernels = machine.kernels<DepthwiseKernels>();
  const PackPlan pack = plan_pack(geometry, pass, plan.panels, plan.tiling.tap_weights);
  Packing packing = packing_of(pack, widening_gemm(machine));
  if (plan.rotations > 1) {
    packing.run = [pack, plain = packing.run, &kernels](const void* weights, void* packed,
                                                        Index task) {
      plain(weights, packed, task);
      kernels.order_by_rotation(pack, packed, task);
    };
  }
  return {
      {plan.slices.count * plan.vector_blocks, layout.bytes,
       bind_plan(plan.access == SourceAccess::kStreamed ? kernels.streamed : kernels.staged, owner),
       depthwise_work(layer, plan)},
      packing};
}

GradTasks plan_depthwise_grad(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  ScratchLayout layout;
  const auto owner = plan_depthwise_tiles(layer, layout);
  DepthwisePlan& plan = owner->plan;
  plan.slices = choose_depthwise_slices(plan, geometry, machine);
  const Index vector_sum_bytes = plan.panels.depth * machine.isa.vector_bytes;
  choose_vector_block(plan, geometry.problems * plan.slices.count,
                      cache_blocks().grad_block / vector_sum_bytes, machine);
  plan.sums = layout.add(plan.vector_block * vector_sum_bytes);
  const DepthwiseKernels& kernels = machine.kernels<DepthwiseKernels>();
  const bool streams = plan.access == SourceAccess::kStreamed;
  return {{plan.slices.count * plan.vector_blocks, layout.bytes,
           bind_plan(streams ? kernels.streamed_grad : kernels.staged_grad, owner),
           depthwise_work(layer, plan)},
          plan.slices.count};
}

}  // namespace gradops
