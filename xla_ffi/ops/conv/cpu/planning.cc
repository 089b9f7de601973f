#include "ops/conv/cpu/planning.h"

#include <bit>

namespace gradops {

const Gemm& dense_gemm(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  const Gemm& fastest = fastest_gemm(machine);
  const bool pairs_images = pass == ConvPass::kWeightGrad;
  const Index paired = pairs_images ? geometry.window.axes[0].input : group_sources(geometry, pass);
  // An odd channel out is paired with one of zeros.
  const bool pads = !pairs_images && geometry.groups == 1 && paired > 1;
  return pads || paired % fastest.terms_per_step == 0 ? fastest : widening_gemm(machine);
}

Image source_image(const ConvGeometry& geometry, ConvPass pass) {
  const Window& window = geometry.window;
  const Index pixels =
      pass == ConvPass::kInputGrad ? window.output_pixels() : window.input_pixels();
  return {geometry.groups * group_sources(geometry, pass),
          geometry.flags.channels_first ? pixels / max(window.axes[0].input, 1) : 1};
}

Image result_image(const ConvGeometry& geometry, ConvPass pass) {
  return source_image(geometry,
                      pass == ConvPass::kInputGrad ? ConvPass::kForward : ConvPass::kInputGrad);
}

Index halved(Index block, Index total, Index unit) {
  if (block <= unit) unit = 1;
  return even_piece(ceil_div(total, unit), ceil_div(ceil_div(block, unit), 2)) * unit;
}

PackPlan plan_pack(const ConvGeometry& geometry, ConvPass pass, const Panels& panels,
                   List<Index> taps) {
  constexpr Index kRowsPerTask = 256;
  const Index rows = group_sources(geometry, pass);
  const WeightSteps steps = geometry.weight_steps();
  const bool transposed = pass == ConvPass::kInputGrad;
  const Index tap_block = ceil_div(kRowsPerTask, rows);
  return {.panels = panels,
          .bands = taps,
          .first = steps.first,
          .band_step = steps.tap,
          .rows = rows,
          .row_step = transposed ? steps.output : steps.input,
          .period = group_results(geometry, pass),
          .column_step = transposed ? steps.input : steps.output,
          .period_step = geometry.group_outputs * steps.output,
          .set_step = geometry.group_outputs * steps.output,
          .band_block = tap_block,
          .band_blocks = ceil_div(taps.size, tap_block)};
}

Packing packing_of(const PackPlan& plan, const Gemm& gemm) {
  return {plan.tasks(), plan.panels.elements(), gemm.packed,
          [plan, pack = gemm.pack_b](auto... arguments) { pack(plan, arguments...); }};
}

Slices choose_slices(const ConvGeometry& geometry, Index tiles, const Machine& machine,
                     Index bytes) {
  const Index affordable = bytes / machine.bytes_of_sums(geometry.weights());
  const Index count = max(1, min(min(affordable, kMostSlices) / geometry.problems, tiles));
  // A power of two shares out evenly among the usual numbers of cores.
  return {static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(count))), tiles};
}

TileRegions add_tile_regions(ScratchLayout& layout, const Tiling& tiling, Index staged_bytes,
                             Index phases) {
  return {layout.add(staged_bytes), layout.add(tiling.most_copies * sizeof(Copy)),
          layout.add(tiling.tile_positions / tiling.axes[kWidth].tile * phases * sizeof(Row))};
}

Index crowding(Index pitch_bytes) { return max(1, (pitch_bytes & -pitch_bytes) / kCacheLine); }

Index spread_pitch(Index channels, const Machine& machine) {
  const bool crowds = crowding(machine.bytes_of_sums(channels)) >= 4;
  return channels + (crowds ? kCacheLine / sum_bytes(machine.element) : 0);
}

}  // namespace gradops
