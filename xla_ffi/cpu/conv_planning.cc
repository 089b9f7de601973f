#include "cpu/conv_planning.h"

#include <bit>

namespace gradops {

Panels make_panels(Index sets, Index depth, Index columns, Index most_vectors,
                   const Machine& machine) {
  const Index vectors = machine.vectors(columns);
  const Index width = even_piece(vectors, most_vectors) * machine.lanes();
  return {sets, depth, columns, width, ceil_div(columns, width), vectors * machine.lanes()};
}

PackPlan plan_pack(const ConvGeometry& geometry, ConvPass pass, const Panels& panels,
                   List<Index> taps) {
  constexpr Index kRowsPerTask = 256;
  const Index out_channels = geometry.out_channels(), rows = group_sources(geometry, pass);
  const bool transposed = pass == ConvPass::kInputGrad;
  const Index tap_block = ceil_div(kRowsPerTask, rows);
  return {.panels = panels,
          .taps = taps,
          .tap_step = geometry.group_inputs * out_channels,
          .rows = rows,
          .row_step = transposed ? 1 : out_channels,
          .period = group_results(geometry, pass),
          .column_step = transposed ? out_channels : 1,
          .period_step = geometry.group_outputs,
          .tap_block = tap_block,
          .tap_blocks = ceil_div(taps.size, tap_block)};
}

Slices choose_slices(const ConvGeometry& geometry, Index tiles, const Machine& machine) {
  const Index affordable = kPartialSumBytes / machine.bytes_of_sums(geometry.weights());
  const Index count = max(1, min(min(affordable, kMostSlices) / geometry.problems, tiles));
  // A power of two shares out evenly among the usual numbers of cores.
  return {static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(count))), tiles};
}

TileRegions add_tile_regions(ScratchLayout& layout, const Tiling& tiling, Index staged_bytes) {
  return {layout.add(staged_bytes), layout.add(tiling.most_copies * sizeof(Copy)),
          layout.add(tiling.tile_positions / tiling.axes[kWidth].tile * sizeof(Row))};
}

Index spread_pitch(Index channels, const Machine& machine) {
  const bool crowds = machine.bytes_of_sums(channels) % (4 * kCacheLine) == 0;
  return channels + (crowds ? kCacheLine / sum_bytes(machine.element) : 0);
}

}  // namespace gradops
