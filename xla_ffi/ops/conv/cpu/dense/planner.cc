#include "ops/conv/cpu/dense/planner.h"

#include <algorithm>

#include "ops/conv/cpu/dense/plan.h"
#include "ops/conv/cpu/work.h"

namespace gradops {
namespace {

// Staging several small groups together reads whole cache lines, in order.
Index groups_staged_together(const ConvGeometry& geometry, Index sources, const Machine& machine) {
  constexpr Index kStagedPixelBytes = 1024;
  return even_piece(geometry.groups, kStagedPixelBytes / machine.bytes_of_sums(sources));
}

// Taps that lie next to each other merge into one run, which is what makes few channels fast.
// A run ends at each multiple of kGemmDepth terms.
void add_runs(List<Index> tap_slots, Index pitch, Index channels, std::vector<TermRun>& runs) {
  Index in_chunk = 0;
  for (Index slot : tap_slots) {
    for (Index first = 0; first < channels;) {
      const TermRun run{slot * pitch + first, min(channels - first, kGemmDepth - in_chunk)};
      if (in_chunk > 0 && runs.back().offset + runs.back().length == run.offset) {
        runs.back().length += run.length;
      } else {
        runs.push_back(run);
      }
      first += run.length;
      in_chunk = (in_chunk + run.length) % kGemmDepth;
    }
  }
}

bool can_skip_staging(const Tiler& tiler, const Image& source, const Gemm& gemm) {
  // The rows of a register tile would all fall into the same L1 set.
  const bool crowds = crowding(source.channels * element_bytes(gemm.packed)) >= kL1Sets;
  return gemm.input == gemm.packed && source.plane == 1 && !crowds && !tiler.reads_padding();
}

// Whether memory takes about as long as the arithmetic, so that tiles should follow its order.
bool is_shallow(const ConvGeometry& geometry, ConvPass pass, const Machine& machine) {
  const Window& window = geometry.window;
  const double moved = 1.0 * window.input_pixels() * geometry.group_inputs +
                       1.0 * window.output_pixels() * geometry.group_outputs;
  const double products = 1.0 * window.output_pixels() * window.taps() *
                          group_sources(geometry, pass) *
                          machine.vectors(group_results(geometry, pass));
  return products < kShallowMoves * kMoveWork * moved / machine.lanes();
}

Index choose_dense_tile(const ConvGeometry& geometry, ConvPass pass, const Tiler& tiler,
                        const Machine& machine) {
  const Index others = geometry.problems * geometry.groups;
  const Index panels =
      ceil_div(machine.vectors(group_results(geometry, pass)), fastest_gemm(machine).panel_vectors);
  const Index wanted = ceil_div(tiler.positions(), ceil_div(machine.wanted_tasks(), others));
  // Small tiles are slower, but not as slow as idle threads.
  const Index enough = tiler.positions() / ceil_div(machine.threads, others * panels);
  constexpr Index kTallestRegisterTile = 8;
  return max(kTallestRegisterTile,
             min(enough, clamp(wanted, kLeastDenseTilePixels, kMostDenseTilePixels)));
}

Index count_tasks(const DenseGradPlan& plan) {
  return plan.slices.count * plan.group_blocks * plan.channel_blocks * plan.panel_blocks;
}

// Cuts dw into blocks that fit in cache and are enough to go round. Keeping them square keeps down
// how often x is staged and dy packed.
void choose_blocks(const ConvGeometry& geometry, const Machine& machine, DenseGradPlan& plan) {
  const Panels& panels = plan.panels;
  const Index taps = geometry.window.taps(), lanes = machine.lanes();
  plan.group_block = groups_staged_together(geometry, geometry.group_inputs, machine);
  plan.channel_block = geometry.group_inputs;
  plan.panel_block = panels.count;
  for (;;) {
    plan.group_blocks = ceil_div(geometry.groups, plan.group_block);
    plan.channel_blocks = ceil_div(geometry.group_inputs, plan.channel_block);
    plan.panel_blocks = ceil_div(panels.count, plan.panel_block);
    const Index columns = plan.panel_block * panels.width;
    const Index staged = plan.channel_block * plan.tiling.slots;
    const bool too_large =
        machine.bytes_of_sums(plan.group_block * max(taps * plan.channel_block * columns,
                                                     plan.channel_block > lanes ? staged : 0)) >
        cache_blocks().grad_block;
    // Smaller blocks cost more staging, so settle for fewer tasks than elsewhere.
    const Index tasks = geometry.problems * count_tasks(plan);
    const bool too_few = tasks < machine.wanted_tasks() / 2;
    if (!too_large && !too_few) return;
    const bool can_cut_channels =
        plan.channel_block > (too_large || tasks < machine.threads ? 1 : lanes);
    const bool channels_dominate =
        plan.channel_block > lanes && staged >= columns * plan.tiling.tile_positions;
    if (plan.group_block > 1) {
      plan.group_block = halved(plan.group_block, geometry.groups);
    } else if (plan.panel_block > 1 && !channels_dominate) {
      plan.panel_block = halved(plan.panel_block, panels.count);
    } else if (can_cut_channels) {
      plan.channel_block = halved(plan.channel_block, geometry.group_inputs, lanes);
    } else {
      return;
    }
  }
}

// How many pixels along the width to take as one, with their channels side by side. At a stride
// such as an STFT's hop of 256, a tap's sources would otherwise crowd into a few cache sets.
Index pixels_to_fold(const ConvGeometry& geometry, const Machine& machine) {
  const Axis& width = geometry.window.axes[kWidth];
  const bool adjacent = geometry.group_inputs == 1 ||
                        !(geometry.flags.channels_first || geometry.flags.filters_first);
  const bool divides = width.dilation == 1 && width.window % width.stride == 0 &&
                       width.input % width.stride == 0 && width.low % width.stride == 0;
  if (geometry.groups > 1 || geometry.mirrored || !adjacent || !divides ||
      geometry.window.pads_with_copies())
    return 1;
  const auto crowds = [&](Index channels) { return spread_pitch(channels, machine) > channels; };
  return crowds(width.stride * geometry.group_inputs) && !crowds(geometry.group_inputs)
             ? width.stride
             : 1;
}

ConvGeometry folded(ConvGeometry geometry, Index pixels) {
  Axis& width = geometry.window.axes[kWidth];
  for (Index* size : {&width.input, &width.window, &width.stride, &width.low}) *size /= pixels;
  width.high = floor_div(width.high, pixels);
  geometry.group_inputs *= pixels;
  return geometry;
}

bool is_thin_pointwise(const ConvGeometry& geometry) {
  return geometry.groups == 1 && std::ranges::all_of(geometry.window.axes, is_identity) &&
         min(geometry.group_inputs, geometry.group_outputs) <= kMostThinChannels;
}

// In a pointwise layer's weight gradient, x and dy can change places. The thin one goes in the
// lanes, where it stays in L1, unless it would leave some of them empty.
bool is_faster_swapped(const ConvGeometry& geometry, const Gemm& gemm) {
  const Index inputs = geometry.group_inputs, outputs = geometry.group_outputs;
  constexpr double kWideLanesCost = 1.05;
  const auto time = [&](Index rows, Index columns) {
    return term_time(rows, fastest_panels(1, rows, kGradTilePixels, columns, gemm), gemm) *
           (columns > rows ? kWideLanesCost : 1);
  };
  return is_thin_pointwise(geometry) && time(outputs, inputs) < time(inputs, outputs);
}

// Tasks that fill an array of each problem with empty sums. arrays_of(arrays, problem) gives that
// array and its epilogue.
template <class Arrays>
Tasks<Arrays> plan_fill(Index pixels, Image image, const Machine& machine, auto arrays_of) {
  if (pixels == 0 || image.channels == 0) return {0, 0, {}, {}};
  const Index bytes = element_bytes(machine.element);
  const Index block = ceil_div(kStreamTileBytes, image.channels * bytes);
  const Index blocks = ceil_div(pixels, block);
  const auto fill = machine.kernels<DenseKernels>().fill;
  return {blocks,
          0,
          [=](const Arrays& arrays, Index task, std::byte*) {
            const Range own = piece(take_coordinate(task, blocks), block, pixels);
            const auto [result, epilogue] = arrays_of(arrays, task);
            fill(advance(result.data, task * result.problem_step * bytes), epilogue, own, image);
          },
          {.bytes = 1.0 * pixels * image.channels * bytes}};
}

}  // namespace

ConvTasks plan_empty(const Layer& layer) {
  const auto arrays_of = [bytes = sum_bytes(layer.machine.element)](const PassArrays& arrays,
                                                                    Index problem) {
    return std::pair(arrays.result, Epilogue{arrays.bias.of(problem, bytes)});
  };
  return {plan_fill<PassArrays>(result_pixels(layer.geometry, layer.pass),
                                result_image(layer.geometry, layer.pass), layer.machine, arrays_of),
          {}};
}

GradTasks plan_empty_grad(const Layer& layer) {
  const auto arrays_of = [](const WeightGradArrays& arrays, Index) {
    return std::pair(arrays.dw, Epilogue{});
  };
  return {plan_fill<WeightGradArrays>(layer.geometry.weights(), {1, 1}, layer.machine, arrays_of),
          1};
}

ConvTasks plan_dense(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  const Gemm& gemm = dense_gemm(layer);
  struct Owner {
    Tiler tiler;
    std::vector<TermRun> runs = {};
    std::vector<Range> phase_runs = {};
    DensePlan plan = {};
  };
  const auto owner = std::make_shared<Owner>(Owner{Tiler(geometry.window, pass)});
  Tiler& tiler = owner->tiler;
  DensePlan& plan = owner->plan;
  plan.gemm = &gemm;
  const Index sources = plan.group_sources = group_sources(geometry, pass);
  plan.group_block = groups_staged_together(geometry, sources, machine);
  plan.group_blocks = ceil_div(geometry.groups, plan.group_block);

  plan.source = source_image(geometry, pass);
  plan.result = result_image(geometry, pass);
  plan.result_pixels = result_pixels(geometry, pass);
  const Index terms = round_up(sources, gemm.terms_per_step);
  const bool in_place = terms == sources && can_skip_staging(tiler, plan.source, gemm);
  plan.pitch =
      in_place ? geometry.groups * sources : spread_pitch(plan.group_block * terms, machine);

  const Index tiles_wanted =
      ceil_div(machine.wanted_tasks(), geometry.problems * plan.group_blocks);
  plan.tiling = tiler.tile({
      .positions = choose_dense_tile(geometry, pass, tiler, machine),
      .slots = cache_blocks().dense_stage / machine.bytes_of_sums(plan.group_block * sources),
      .least_positions = kRowUnit,
      .width_unit = kRowUnit,
      .in_order = is_shallow(geometry, pass, machine),
      .in_place = in_place,
  });
  const Tiling& tiling = plan.tiling;

  const Panels& panels = plan.panels =
      fastest_panels(geometry.groups, tiling.tile_positions, tiling.tap_slots.size * terms,
                     group_results(geometry, pass), gemm);
  plan.panel_block =
      even_piece(panels.count, panels.count / ceil_div(tiles_wanted, 2 * tiling.tiles));
  plan.panel_blocks = ceil_div(panels.count, plan.panel_block);

  plan.slices = {min(tiling.tiles, ceil_div(tiles_wanted, plan.panel_blocks)), tiling.tiles};
  plan.terms = count_terms(tiling.tile_positions, panels.depth, plan.group_block * plan.panel_block,
                           panels, gemm);
  // Weights that do not stay in L2 are fetched anew for each tile.
  const Index columns = plan.panel_block * panels.width, weights = columns * panels.depth;
  plan.fetches_weights =
      plan.group_block * weights * element_bytes(gemm.packed) > cache_blocks().dense_stage &&
      weights > 2 * tiling.tile_positions * (sources + columns);
  for (const Phase& phase : tiling.phases) {
    const Index first = std::ssize(owner->runs);
    add_runs(tiling.tap_slots.slice(phase.taps), plan.pitch, terms, owner->runs);
    owner->phase_runs.push_back({first, std::ssize(owner->runs)});
  }
  plan.runs = list_of(owner->runs);
  plan.phase_runs = list_of(owner->phase_runs);

  ScratchLayout layout;
  const Index rows = round_up(tiling.tile_positions, kRowUnit);
  plan.tile = add_tile_regions(layout, tiling, machine.bytes_of_sums(tiling.slots * plan.pitch));
  plan.source_offsets = layout.add(rows * sizeof(Index) + machine.isa.vector_bytes);
  plan.result_offsets = layout.add(rows * sizeof(Index) + machine.isa.vector_bytes);
  plan.partial = layout.add(machine.bytes_of_sums(rows * panels.width));
  PackPlan pack = plan_pack(geometry, pass, panels, tiling.tap_weights);
  pack.zero_rows = terms - sources;
  if (pack.column_step == 1) {
    // Weights come from memory, where a panel's short pieces of rows would be slow to read.
    pack.panel_block =
        even_piece(panels.count, kPackedRowBytes / machine.bytes_of_sums(panels.width));
    pack.row_block = round_up(
        ceil_div(kPackTaskBytes, machine.bytes_of_sums(pack.panel_block * panels.width)), 2);
  }
  return {{plan.slices.count * plan.group_blocks * plan.panel_blocks, layout.bytes,
           bind_plan(machine.kernels<DenseKernels>().forward, owner),
           dense_work(layer, tiling, plan.panel_blocks)},
          packing_of(pack, gemm)};
}

GradTasks plan_dense_grad(const Layer& layer) {
  const ConvGeometry& unfolded = layer.geometry;
  const Machine& machine = layer.machine;
  const Gemm& gemm = widening_gemm(machine);
  const Index fold = pixels_to_fold(unfolded, machine);
  ConvGeometry geometry = folded(unfolded, fold);
  const Index pair = dense_gemm(layer).terms_per_step;
  const bool swaps = fold == 1 && is_faster_swapped(geometry, gemm);
  if (swaps) std::swap(geometry.group_inputs, geometry.group_outputs);
  geometry.window.axes[0].output = geometry.window.axes[0].input /= pair;
  struct Owner {
    Tiler tiler;
    DenseGradPlan plan = {};
  };
  const auto owner = std::make_shared<Owner>(Owner{Tiler(geometry.window, ConvPass::kWeightGrad)});
  DenseGradPlan& plan = owner->plan;
  plan.widening = &gemm, plan.gemm = &dense_gemm(layer);
  plan.x_partner = geometry.window.input_pixels() * geometry.in_channels();
  plan.dy_partner = geometry.window.output_pixels() * geometry.out_channels();
  plan.group_inputs = geometry.group_inputs;
  plan.x = source_image(geometry, ConvPass::kWeightGrad);
  plan.dy = result_image(geometry, ConvPass::kWeightGrad);
  plan.weight_steps = unfolded.weight_steps();
  plan.swaps = swaps;
  if (swaps) std::swap(plan.weight_steps.input, plan.weight_steps.output);
  if (fold > 1) {
    plan.x.plane = 1;
    plan.weight_steps.input = plan.weight_steps.tap / unfolded.group_inputs;
    plan.weight_steps.tap *= fold;
  }
  // A register tile reads a few channels of many pixels. Those must lie close together, or else be
  // read only a few times.
  const Index x_pitch = machine.bytes_of_sums(plan.x.channels);
  const bool is_thin = is_thin_pointwise(geometry) && crowding(x_pitch) <= kL1Sets / 4;
  const bool in_place = can_skip_staging(owner->tiler, plan.x, gemm) && geometry.groups == 1 &&
                        (x_pitch <= 4 * kCacheLine || is_thin);
  // Packing a panel pays if many rows read it, and sooner if it would crowd in L1.
  const Index all_rows = geometry.window.taps() * geometry.group_inputs;
  const Index dy_crowding = crowding(machine.bytes_of_sums(plan.dy.channels));
  plan.dy_in_place = gemm.input == gemm.packed && plan.dy.plane == 1 && dy_crowding <= 4 &&
                     all_rows * dy_crowding <= kMostUnpackedRows;
  const Tiling& tiling = plan.tiling = owner->tiler.tile({
      .positions = kGradTilePixels,
      .slots = kGradStageBytes / machine.bytes_of_sums(min(plan.group_inputs, machine.lanes())),
      .least_positions = kRowUnit,
      .in_order = is_shallow(geometry, ConvPass::kWeightGrad, machine),
      .in_place = in_place,
  });
  const Index most_slices = owner->tiler.positions() / kLeastGradSlicePixels;
  plan.slices = {choose_slices(geometry, min(tiling.tiles, most_slices), machine).count,
                 tiling.tiles};
  plan.panels = fastest_panels(geometry.groups, all_rows, tiling.tile_positions,
                               geometry.group_outputs, gemm);
  // Narrow panels are slower, but not as slow as idle threads.
  for (;;) {
    choose_blocks(geometry, machine, plan);
    const Index vectors = plan.panels.width / gemm.lanes;
    if (geometry.problems * count_tasks(plan) >= machine.threads || vectors == 1) break;
    plan.panels = make_panels(geometry.groups, tiling.tile_positions, geometry.group_outputs,
                              vectors / 2, gemm);
  }
  const Panels& panels = plan.panels;
  plan.pitch =
      in_place ? plan.x.channels : spread_pitch(plan.group_block * plan.channel_block, machine);
  plan.terms = count_terms(tiling.tap_slots.size * plan.channel_block, tiling.tile_positions,
                           plan.group_block * plan.panel_block, panels, gemm);

  ScratchLayout layout;
  const Index rows = round_up(tiling.tap_slots.size * plan.channel_block, kRowUnit);
  plan.panel_sums = rows * panels.width;
  plan.tile = add_tile_regions(layout, tiling, machine.bytes_of_sums(tiling.slots * plan.pitch));
  plan.weight_rows = layout.add(rows * sizeof(Index));
  plan.runs = layout.add(tiling.tile_positions * sizeof(TermRun));
  plan.packed = layout.add(machine.bytes_of_sums(panels.depth * panels.width));
  const Index partners = max(tiling.slots * plan.pitch, panels.depth * panels.width);
  plan.partners = layout.add(pair > 1 ? machine.bytes_of_sums(partners) : 0);
  plan.sums =
      layout.add(machine.bytes_of_sums(plan.group_block * plan.panel_block * plan.panel_sums));
  return {{count_tasks(plan), layout.bytes,
           bind_plan(machine.kernels<DenseKernels>().weight_grad, owner),
           dense_work(layer, tiling, plan.panel_blocks)},
          plan.slices.count};
}

}  // namespace gradops
