#include "ops/conv/cpu/scatter/planner.h"

#include <algorithm>

#include "ops/conv/cpu/scatter/plan.h"
#include "ops/conv/cpu/work.h"

namespace gradops {
namespace {

struct ScatterTiles {
  ScatterPlan plan;
  Index count, sums;  // of tiles, and in each
  double rows;        // dy pixels multiplied out, counting again those that several tiles need
};

// In vector multiply-adds, for one dy pixel of one group.
double pixel_work(const ConvGeometry& geometry, const Machine& machine) {
  constexpr double kAddWork = 16;  // storing a vector of the product and adding it to the tile
  return machine.vectors(geometry.window.taps() * geometry.group_inputs) *
         (geometry.group_outputs + kAddWork);
}

// Without Winograd's method an example gets the same bits in any batch. So whatever fixes the order
// of the sums is then decided for one image.
ConvGeometry to_decide_on(ConvGeometry geometry) {
  if (!geometry.flags.winograd) geometry.window.axes[0] = {};
  return geometry;
}

// Where windows overlap, the tile fixes the order in which they are added, so it depends on the
// shape alone.
ScatterTiles choose_scatter_tiles(const ConvGeometry& geometry, const Machine& machine) {
  ScatterTiles tiles{.plan = {}, .count = 1, .sums = 0, .rows = 1};
  const auto& axes = geometry.window.axes;
  Extents positions, halo;
  for (int i = 0; i < kAxes; ++i) {
    auto& along = tiles.plan.positions[i];
    along.first = floor_div(axes[i].low, axes[i].stride);
    along.count = positions[i] =
        floor_div(axes[i].input - 1 + axes[i].low, axes[i].stride) + 1 - along.first;
    along.halo = halo[i] = (axes[i].extent() - 1) / axes[i].stride;
  }
  const auto sums_of = [&](const Extents& tile) {
    Index sums = geometry.group_inputs;
    for (int i = 0; i < kAxes; ++i) sums *= min(tile[i] * axes[i].stride, axes[i].input);
    return sums;
  };
  // A tile is worth a thread from this many positions on. Beyond that, tiles are made many.
  const Index worthwhile = clamp(static_cast<Index>(kWorkPerThread / pixel_work(geometry, machine)),
                                 6, kScatterTilePixels);
  // A tile is at least this many halos long, or the halo would dominate. Where windows overlap
  // along only one axis, so would the padding of the last register tile.
  const Index halos = std::ranges::count(halo, 0) == kAxes - 1 ? 32 : 4;
  Index least = 1;
  for (int i = 0; i < kAxes; ++i) least *= clamp(halos * halo[i], 1, positions[i]);
  const Index wanted = halo == Extents{} ? machine.wanted_tasks() : kMostSlices;
  Extents decided = positions;
  decided[0] = to_decide_on(geometry).window.axes[0].input;
  const Index most_positions =
      max(max(worthwhile, least), volume(decided) / ceil_div(wanted, geometry.groups));
  Extents tile = choose_tile(decided, halo, 1, [&](const Extents& tile) {
    return volume(tile) <= most_positions &&
           machine.bytes_of_sums(sums_of(tile)) <= kScatterTileBytes;
  });
  if (tile == decided && decided != positions) {
    const Index fitting = kScatterTileBytes / machine.bytes_of_sums(sums_of(tile));
    tile[0] = even_piece(positions[0], min(most_positions / volume(tile), fitting));
  }
  tiles.sums = sums_of(tile);
  for (int i = 0; i < kAxes; ++i) {
    auto& along = tiles.plan.positions[i];
    along.tile = tile[i];
    along.tiles = ceil_div(along.count, along.tile);
    tiles.count *= along.tiles;
    tiles.rows *= axes[i].output + (along.tiles - 1.0) * min(along.halo, axes[i].output);
  }
  return tiles;
}

}  // namespace

bool can_scatter(const Layer& layer) {
  if (layer.pass != ConvPass::kInputGrad || layer.geometry.window.taps() == 1) return false;
  const ScatterTiles tiles =
      choose_scatter_tiles(to_decide_on(layer.geometry), layer.machine.for_work(0));
  return layer.machine.bytes_of_sums(tiles.sums) <= 4 * kScatterTileBytes;
}

bool scatter_wins(const Layer& layer) {
  const ConvGeometry geometry = to_decide_on(layer.geometry);
  const Machine& machine = layer.machine;
  const ScatterTiles tiles = choose_scatter_tiles(geometry, machine.for_work(0));
  // On average, the last register tile of each tile of dx is half padding.
  const double rows = tiles.rows + tiles.count * kRowUnit / 4.0;
  const double scatter = rows * pixel_work(geometry, machine);
  const double dense = Tiler(geometry.window, ConvPass::kInputGrad).products() *
                       machine.vectors(geometry.group_inputs) * geometry.group_outputs;
  // Close calls go to the dense kernel.
  return scatter < 0.8 * dense;
}

ConvTasks plan_scatter(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  const Gemm& gemm = widening_gemm(machine);
  const ScatterTiles tiles = choose_scatter_tiles(geometry, machine);
  struct Owner {
    ScatterPlan plan;
  };
  const auto owner = std::make_shared<Owner>(Owner{tiles.plan});
  ScatterPlan& plan = owner->plan;
  plan.gemm = &gemm;
  plan.geometry = geometry;
  plan.dy = source_image(geometry, ConvPass::kInputGrad);
  plan.dx = result_image(geometry, ConvPass::kInputGrad);
  const Panels& panels = plan.panels =
      make_panels(geometry.groups, geometry.group_outputs,
                  geometry.window.taps() * geometry.group_inputs, gemm.panel_vectors, gemm);
  plan.row_block = kScatterRows;
  plan.panel_block = even_piece(panels.count, kScatterColumns / panels.width);
  plan.terms = count_terms(plan.row_block, panels.depth, panels.count, panels, gemm);
  plan.pitch = spread_pitch(panels.depth, machine);

  ScratchLayout layout;
  plan.sums = layout.add(machine.bytes_of_sums(tiles.sums + machine.lanes()));
  plan.rows = layout.add(plan.row_block * sizeof(WindowRow));
  plan.staged = layout.add(machine.bytes_of_sums(plan.row_block * plan.pitch));
  plan.source_offsets = layout.add(plan.row_block * sizeof(Index));
  plan.product_rows = layout.add(plan.row_block * sizeof(Index));
  plan.product =
      layout.add(machine.bytes_of_sums(plan.row_block * plan.panel_block * panels.width));

  // To the packer this is one tap, with the input channels of all taps as its columns.
  static constexpr Index kOnlyTap = 0;
  PackPlan pack = plan_pack(geometry, ConvPass::kInputGrad, panels, {&kOnlyTap, 1});
  pack.period_step = pack.band_step;
  return {{tiles.count * geometry.groups, layout.bytes,
           bind_plan(machine.kernels<ScatterKernels>().input_grad, owner),
           scatter_work(layer, tiles.rows)},
          packing_of(pack, gemm)};
}

}  // namespace gradops
