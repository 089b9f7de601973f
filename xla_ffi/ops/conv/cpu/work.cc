#include "ops/conv/cpu/work.h"

namespace gradops {
namespace {

// Pairs of a result pixel and one of its taps. A stride shares out the taps among dx's phases.
double pixel_taps(const Layer& layer) {
  const Window& window = layer.geometry.window;
  double count = 1.0 * result_pixels(layer.geometry, layer.pass) * window.taps();
  for (const Axis& axis : window.axes)
    count /= layer.pass == ConvPass::kInputGrad ? axis.stride : 1;
  return count;
}

double activations(const ConvGeometry& geometry) {
  return 1.0 * geometry.window.input_pixels() * geometry.in_channels() +
         1.0 * geometry.window.output_pixels() * geometry.out_channels();
}

// What all kernels with channels in the lanes do: read, transpose if need be, and write.
Work moves(const Layer& layer) {
  const double elements = activations(layer.geometry);
  return {.bytes = elements * element_bytes(layer.machine.element),
          .transposes = source_image(layer.geometry, layer.pass).plane > 1 ? elements : 0};
}

// With these vectors in a pixel of the source, as staged, and of the result.
Work tiled_work(const Layer& layer, const Tiling& tiling, double sources, double results) {
  Work work = moves(layer);
  work.taps = tiling.tap_slots.size;
  work.copies =
      sources * tiling.tiles * tiling.slots + results * result_pixels(layer.geometry, layer.pass);
  return work;
}

// Adds the weights of `copies` problems or slices, of which each takes `vectors`.
Estimate with_weights(Work work, Index tasks, const Layer& layer, double copies, double vectors) {
  const auto& [geometry, pass, machine] = layer;
  work.repeat(geometry.problems);
  work.convolutions = 1;
  const double weights = 1.0 * geometry.weight_problems * geometry.weights();
  work.bytes += weights * element_bytes(machine.element);
  work.packs += copies * vectors;
  // A vector holds the weights of neighbouring results, which may lie far apart.
  const WeightSteps steps = geometry.weight_steps();
  if (geometry.flags.filters_first && geometry.window.taps() > 1) {
    work.singles += weights;
  } else if ((pass == ConvPass::kInputGrad ? steps.input : steps.output) != 1) {
    work.transposes += weights;
  }
  return estimate(work, geometry.problems * tasks, machine);
}

}  // namespace

Work dense_work(const Layer& layer, const Tiling& tiling, Index stagings) {
  const auto& [geometry, pass, machine] = layer;
  const Index sources = group_sources(geometry, pass);
  const double results = 1.0 * geometry.groups * machine.vectors(group_results(geometry, pass));
  const double staged = 1.0 * stagings * geometry.groups * machine.vectors(sources);
  Work work = tiled_work(layer, tiling, tiling.in_place ? 0 : staged, results);
  work.products = pixel_taps(layer) * sources * results / dense_gemm(layer).terms_per_step;
  return work;
}

Work depthwise_work(const Layer& layer, const DepthwisePlan& plan) {
  const auto& [geometry, pass, machine] = layer;
  const double vectors = machine.vectors(result_image(geometry, pass).channels);
  // A permutation is gathered from about three vectors.
  const Index stagings = plan.access == SourceAccess::kStreamed   ? 0
                         : plan.access == SourceAccess::kPermuted ? 3 * plan.staged_permutations
                                                                  : 1;
  Work work = tiled_work(layer, plan.tiling, stagings * vectors, vectors);
  work.products = pixel_taps(layer) * group_sources(geometry, pass) * vectors;
  return work;
}

Work rows_work(const Layer& layer, const RowsPlan& plan) {
  const auto& [geometry, pass, machine] = layer;
  const double vectors =
      1.0 * machine.vectors(plan.unit_pixels * geometry.groups) / plan.unit_pixels;
  const Window& window = geometry.window;
  const double results = result_pixels(geometry, pass);
  const double sources = 1.0 * window.input_pixels() + window.output_pixels() - results;
  Work work = moves(layer);
  work.taps = window.taps();
  work.copies = vectors * (plan.stages.source * sources + (1 + plan.stages.result) * results);
  work.rows = plan.stages.source * sources / plan.width.sources + plan.slices.tiles;
  work.products = pixel_taps(layer) * vectors;
  return work;
}

Work along_width_work(const Layer& layer, const Tiling& tiling) {
  const auto& [geometry, pass, machine] = layer;
  const Index width = tiling.axes[kWidth].tile;
  const double sources = group_sources(geometry, pass), results = group_results(geometry, pass);
  const double elements = activations(geometry);
  const bool interleaved =
      !geometry.flags.channels_first && geometry.groups * sources * results > 1;
  const bool strided = geometry.window.axes[kWidth].stride > 1;
  // A lone filter waits for its loads.
  const double filters = geometry.groups * std::max(results, 1.5);
  return {.taps = tiling.tap_slots.size * sources,
          .bytes = elements * element_bytes(machine.element),
          .copies = elements / machine.lanes(),
          .transposes = interleaved || strided ? elements : 0,
          .rows = (sources + results) * geometry.groups * result_pixels(geometry, pass) / width,
          .products = pixel_taps(layer) / width * machine.vectors(width) * sources * filters};
}

Work scatter_work(const Layer& layer, double rows) {
  const auto& [geometry, pass, machine] = layer;
  const Index taps = geometry.window.taps(), row_taps = geometry.window.axes[kWidth].window;
  const double windows = rows * geometry.groups;
  const double vectors = windows * machine.vectors(taps * geometry.group_inputs);
  Work work = moves(layer);
  work.products = vectors * geometry.group_outputs;
  work.copies = vectors;
  // Each row of a window is added to the tile by itself.
  work.singles = windows * (taps / row_taps) * machine.vectors(row_taps * geometry.group_inputs);
  return work;
}

Work winograd_work(const Layer& layer, double multiply_adds) {
  Work work = moves(layer);
  work.products = layer.geometry.groups * multiply_adds;
  return work;
}

Estimate estimate(const ConvTasks& tasks, const Layer& layer) {
  return with_weights(tasks.work, tasks.per_problem, layer, layer.geometry.weight_problems,
                      layer.machine.vectors(tasks.packing.elements));
}

Estimate estimate(const GradTasks& tasks, const Layer& layer) {
  return with_weights(tasks.work, tasks.per_problem, layer,
                      1.0 * layer.geometry.problems * tasks.slices,
                      layer.machine.vectors(layer.geometry.weights()));
}

}  // namespace gradops
