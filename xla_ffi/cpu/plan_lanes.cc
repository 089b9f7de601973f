// Plans the lane kernels: depthwise layers, and groups too narrow to fill a vector.
#include "cpu/conv_planning.h"

namespace gradops {
namespace {

struct Owner {
  Tiler tiler;
  std::vector<std::vector<LaneRun>> runs = {};
  std::vector<LanePhase> phases = {};
  LanePlan plan = {};
};

// Calls visit(tap, whether it starts a run) for the runs and single taps that make up a phase.
template <class Visit>
void split_into_runs(const Tiling& tiling, const Phase& phase, Index length, Visit visit) {
  for (Index tap = phase.taps.begin; tap < phase.taps.end;) {
    const Index last = tap + length - 1;
    // Slots ascend, so the ends tell whether all between are neighbours.
    const bool is_run =
        last < phase.taps.end && tiling.tap_slots[last] - tiling.tap_slots[tap] == length - 1;
    visit(tap, is_run);
    tap += is_run ? length : 1;
  }
}

// Of the lengths that the kernels are built for, the one that needs the fewest loads.
Index choose_run_length(const Tiling& tiling) {
  Index best = 0, fewest = 0;
  for (Index length : {kShortRun, 5, 7}) {
    Index passes = 0;
    for (const Phase& phase : tiling.phases) {
      split_into_runs(tiling, phase, length, [&](Index, bool) { ++passes; });
    }
    if (best == 0 || passes < fewest) best = length, fewest = passes;
  }
  return best;
}

void list_runs(Owner& owner) {
  LanePlan& plan = owner.plan;
  const Tiling& tiling = plan.tiling;
  plan.run_length = plan.access == LaneAccess::kPermuted ? kShortRun : choose_run_length(tiling);
  owner.runs.reserve(2 * tiling.phases.size);
  for (const Phase& phase : tiling.phases) {
    std::vector<LaneRun>&runs = owner.runs.emplace_back(), &singles = owner.runs.emplace_back();
    split_into_runs(tiling, phase, plan.run_length, [&](Index tap, bool is_run) {
      for (Index plane = 0; plane < plan.group_sources; ++plane) {
        (is_run ? runs : singles)
            .push_back({tiling.tap_slots[tap], plane, tap * plan.group_sources + plane});
      }
    });
    owner.phases.push_back({list_of(runs), list_of(singles)});
  }
  plan.phases = list_of(owner.phases);
}

LaneAccess choose_access(const LanePlan& plan, Index lanes) {
  if (plan.group_sources == 1 && plan.group_results == 1) return LaneAccess::kDirect;
  // The way that groups fall into vectors repeats after group_results vectors.
  const Index channels = plan.groups * plan.group_results;
  for (Index first = 0; first < min(channels, plan.group_results * lanes); first += lanes) {
    const Index groups =
        ceil_div(min(first + lanes, channels), plan.group_results) - first / plan.group_results;
    if (groups * plan.group_sources > lanes) return LaneAccess::kGathered;
  }
  return LaneAccess::kPermuted;
}

// All of the plan that the three passes share. The tile depends on the shape alone.
std::shared_ptr<Owner> plan_tiles(const ConvGeometry& geometry, ConvPass pass,
                                  const Machine& machine, ScratchLayout& layout) {
  const auto owner = std::make_shared<Owner>(Owner{Tiler(geometry.window, pass)});
  LanePlan& plan = owner->plan;
  plan.groups = geometry.groups;
  plan.group_sources = group_sources(geometry, pass);
  plan.group_results = group_results(geometry, pass);
  plan.access = choose_access(plan, machine.lanes());
  const bool gathers = plan.access == LaneAccess::kGathered;
  const Index slot_bytes = plan.group_sources * machine.isa.vector_bytes;
  const Window& window = geometry.window;
  const double position_bytes = element_bytes(machine.element) *
                                (1.0 * window.inputs() * geometry.in_channels() +
                                 1.0 * window.outputs() * geometry.out_channels()) /
                                owner->tiler.positions();
  const Index least = clamp(kLanePixelsPerTap * window.taps() / max(owner->tiler.phases(), 1),
                            kLeastLanePixels, kMostLanePixels);
  const Tiling& tiling = plan.tiling = owner->tiler.tile({
      .positions =
          clamp(static_cast<Index>(kLaneTileBytes / position_bytes), least, kMostLanePixels),
      .slots = gathers ? kGatheredLaneBytes / slot_bytes : INT64_MAX,
      .least_positions = least,
      .width_unit = machine.isa.strip_width,
      .adjacent_width = true,
  });
  plan.panels = make_panels(1, tiling.tap_slots.size * plan.group_sources,
                            plan.groups * plan.group_results, 1, machine);
  list_runs(*owner);
  // Without gathering, what is staged is a copy of the last pixels and a pixel of zeros.
  const Index edge_elements = 2 * (plan.groups * plan.group_sources + machine.lanes());
  plan.tile = add_tile_regions(
      layout, tiling, gathers ? tiling.slots * slot_bytes : machine.bytes_of_sums(edge_elements));
  plan.pointers = layout.add((tiling.slots + machine.isa.strip_width) * sizeof(void*));
  return owner;
}

// Vectors stay together, for long contiguous reads, as far as two tiles fit in L2 and the tasks are
// enough.
void choose_vector_block(LanePlan& plan, Index other_tasks, Index most, const Machine& machine) {
  const Tiling& tiling = plan.tiling;
  const Index vectors = plan.panels.count;
  const Index tile_vectors = tiling.slots * plan.group_sources / plan.group_results +
                             tiling.tile_positions * max(tiling.phases.size, 1);
  most = min(most, cache_blocks().lane_tile /
                       (tile_vectors * machine.lanes() * element_bytes(machine.element)));
  plan.vector_block =
      even_piece(vectors, min(most, vectors / ceil_div(machine.wanted_tasks(), other_tasks)));
  plan.vector_blocks = ceil_div(vectors, plan.vector_block);
}

}  // namespace

ConvTasks plan_lanes(const ConvGeometry& geometry, ConvPass pass, const Machine& machine) {
  ScratchLayout layout;
  const auto owner = plan_tiles(geometry, pass, machine, layout);
  LanePlan& plan = owner->plan;
  choose_vector_block(plan, geometry.problems * plan.tiling.tiles, plan.panels.count, machine);
  const Index slices = ceil_div(machine.wanted_tasks(), geometry.problems * plan.vector_blocks);
  plan.slices = {min(slices, plan.tiling.tiles), plan.tiling.tiles};
  return {{plan.slices.count * plan.vector_blocks, layout.bytes,
           bind_plan(machine.kernels().lanes, owner)},
          plan_pack(geometry, pass, plan.panels, plan.tiling.tap_weights)};
}

GradTasks plan_lanes_grad(const ConvGeometry& geometry, const Machine& machine) {
  ScratchLayout layout;
  const auto owner = plan_tiles(geometry, ConvPass::kWeightGrad, machine, layout);
  LanePlan& plan = owner->plan;
  plan.slices = choose_slices(geometry, plan.tiling.tiles, machine);
  const Index vector_sum_bytes = plan.panels.depth * machine.isa.vector_bytes;
  choose_vector_block(plan, geometry.problems * plan.slices.count,
                      cache_blocks().grad_block / vector_sum_bytes, machine);
  plan.staged_dy = layout.add(plan.tiling.tile_positions * machine.isa.vector_bytes);
  plan.sums = layout.add(plan.vector_block * vector_sum_bytes);
  return {{plan.slices.count * plan.vector_blocks, layout.bytes,
           bind_plan(machine.kernels().lanes_grad, owner)},
          plan.slices.count};
}

}  // namespace gradops
