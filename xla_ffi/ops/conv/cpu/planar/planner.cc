#include "ops/conv/cpu/planar/planner.h"

#include "ops/conv/cpu/planar/plan.h"

namespace gradops {
namespace {

struct Owner {
  Tiler tiler;
  PlanarPlan plan = {};
};

// All of the plan but its slices and blocks. The tile depends on the shape of an image alone.
std::shared_ptr<Owner> plan_tiles(const Layer& layer, ScratchLayout& layout) {
  const auto& [geometry, pass, machine] = layer;
  Window image = geometry.window;
  image.axes[0] = {};
  const auto owner = std::make_shared<Owner>(Owner{Tiler(image, pass)});
  PlanarPlan& plan = owner->plan;
  plan.channels = geometry.groups;
  plan.source_plane = source_image(geometry, pass).plane;
  plan.result_plane = result_image(geometry, pass).plane;
  plan.weight_steps = geometry.weight_steps();
  const Index lanes = machine.lanes(), slots = kPlanarStageBytes / sum_bytes(machine.element);
  const Tiling& tiling = plan.tiling = owner->tiler.tile({.positions = slots,
                                                          .slots = slots,
                                                          .least_positions = lanes * kPlanarVectors,
                                                          .width_unit = 4 * lanes * kPlanarVectors,
                                                          .adjacent_width = true});
  const Index width = tiling.axes[kWidth].tile;
  const Index vectors = tiling.tile_positions / width * machine.vectors(width) + kPlanarVectors;
  plan.tile = add_tile_regions(layout, tiling, machine.bytes_of_sums(tiling.slots + lanes));
  plan.vectors = layout.add(tiling.phases.size * vectors * sizeof(PlanarVector));
  return owner;
}

Index count_tiles(const PlanarPlan& plan, const Layer& layer) {
  return layer.geometry.window.axes[0].input * plan.tiling.tiles;
}

void choose_channel_block(PlanarPlan& plan, Index most, const Layer& layer) {
  const Index others = layer.geometry.problems * plan.slices.count;
  const Index wanted = ceil_div(layer.machine.wanted_tasks(), others);
  plan.channel_block = even_piece(plan.channels, min(most, ceil_div(plan.channels, wanted)));
  plan.channel_blocks = ceil_div(plan.channels, plan.channel_block);
}

}  // namespace

bool can_use_planes(const Layer& layer) {
  const ConvGeometry& geometry = layer.geometry;
  if (!geometry.flags.channels_first || geometry.mirrored) return false;
  if (geometry.group_inputs != 1 || geometry.group_outputs != 1) return false;
  // Every phase of dx must have results and taps.
  for (const Axis& axis : geometry.window.axes) {
    const Index most = axis.dilation == 1 ? min(axis.window, axis.input) : 1;
    if (axis.stride > min(most, kMostPlanarStride)) return false;
  }
  return true;
}

bool planar_wins(const Layer& layer) {
  const Window& window = layer.geometry.window;
  const Index width = window.axes[kWidth].output, lanes = layer.machine.lanes();
  const double taps_per_input = 1.0 * window.taps() / window.product(&Axis::stride);
  // Each tap costs a load, so with many it pays to transpose, and slide the window over registers.
  const Index most = layer.pass == ConvPass::kWeightGrad ? kMostPlanarGradTaps : kMostPlanarTaps;
  return taps_per_input * round_up(width, lanes) <= most * width && 8 * width >= 7 * lanes;
}

ConvTasks plan_planar(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  ScratchLayout layout;
  const auto owner = plan_tiles(layer, layout);
  PlanarPlan& plan = owner->plan;
  const Index tiles = count_tiles(plan, layer);
  plan.slices = {min(tiles, ceil_div(machine.wanted_tasks(), geometry.problems)), tiles};
  choose_channel_block(plan, plan.channels, layer);
  const auto& kernels = machine.kernels<PlanarKernels>();
  const Packing packing{1, geometry.weights(), widening_gemm(machine).accumulator,
                        [owner, &kernels](const void* weights, void* packed, Index) {
                          kernels.pack(owner->plan, weights, packed);
                        }};
  return {
      {plan.slices.count * plan.channel_blocks, layout.bytes, bind_plan(kernels.forward, owner)},
      packing};
}

GradTasks plan_planar_grad(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  ScratchLayout layout;
  const auto owner = plan_tiles(layer, layout);
  PlanarPlan& plan = owner->plan;
  // Each slice ends by adding up lanes, so there are only as many as few channels or long sums
  // need.
  const Index tiles = count_tiles(plan, layer);
  const Index wanted = max(ceil_div(kMostSlices, plan.channels), tiles / kMostSlices);
  plan.slices = {choose_slices(geometry, min(tiles, wanted), machine).count, tiles};
  const Index channel_bytes = geometry.window.taps() * machine.isa.vector_bytes;
  choose_channel_block(plan, kPlanarStageBytes / channel_bytes, layer);
  plan.sums = layout.add(plan.channel_block * channel_bytes);
  return {{plan.slices.count * plan.channel_blocks, layout.bytes,
           bind_plan(machine.kernels<PlanarKernels>().weight_grad, owner)},
          plan.slices.count};
}

}  // namespace gradops
