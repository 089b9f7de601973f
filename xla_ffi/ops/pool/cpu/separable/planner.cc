#include "ops/pool/cpu/separable/planner.h"

#include <algorithm>

#include "cpu/runtime/slices.h"
#include "ops/pool/cpu/separable/plan.h"
#include "ops/pool/cpu/tiling.h"

namespace gradops {
namespace {

// The cells of a tile: what stays in cache, and the most that a large window may need.
constexpr Index kCellBytes = 48 * kKiB, kMostCellBytes = 8 * kMiB;

bool follows_winners(PoolPass pass) {
  return pass == PoolPass::kGatherWinners || pass == PoolPass::kScatterWinners;
}

SeparableAxis axis_without_tile(const Axis& axis, PoolPass pass) {
  const Index readable = axis.input + min(axis.high, 0), reach = axis.extent() - 1;
  SeparableAxis along{};
  if (is_backward(pass)) {
    along.sources = along.source_end = axis.output, along.source_step = axis.stride;
    along.results = axis.input, along.result_end = readable, along.result_step = 1;
    along.origin = axis.low - reach;
    along.first_result = pass == PoolPass::kScatterWinners ? reach : 0;
  } else {
    along.sources = axis.input, along.source_end = readable, along.source_step = 1;
    along.results = along.result_end = axis.output, along.result_step = axis.stride;
    along.origin = -axis.low;
  }
  return along;
}

// Returns the elements of a tile's cells.
double choose_tiles(const PoolCall& call, const Machine& machine, SeparablePlan& plan) {
  const Index channels = call.geometry.channels, line = kCacheLine / sum_bytes(machine.element);
  plan.call = &call;
  plan.channel_block = channels < 2 * line ? channels : line;
  plan.channel_blocks = ceil_div(channels, plan.channel_block);
  Extents results, halo;
  double least = 1;
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = call.geometry.window.axes[i];
    plan.axes[i] = axis_without_tile(axis, call.pass);
    results[i] = plan.axes[i].results;
    halo[i] = (axis.extent() - 1) / plan.axes[i].result_step;
    // In a tile of fewer than three halos, the halo would dominate.
    least *= clamp(3 * min(halo[i], results[i]), 1, results[i]);
  }
  const auto cells_along = [&](int i, Index tile) {
    const SeparableAxis& axis = plan.axes[i];
    return (tile - 1) * axis.result_step + call.geometry.window.axes[i].extent() +
           axis.first_result;
  };
  const auto elements = [&](const Extents& tile) {
    double count = plan.channel_block;
    for (int i = 0; i < kAxes; ++i) count *= cells_along(i, tile[i]);
    return count;
  };
  const Extents tile = choose_tile(results, halo, 1, [&](const Extents& size) {
    return volume(size) <= least || elements(size) * sum_bytes(machine.element) <= kCellBytes;
  });
  for (int i = 0; i < kAxes; ++i) {
    SeparableAxis& axis = plan.axes[i];
    axis.tile = tile[i], axis.tiles = ceil_div(axis.results, tile[i]);
    axis.cells = cells_along(i, tile[i]);
  }
  return elements(tile);
}

Index count_pool_tasks(const SeparablePlan& plan) {
  Index tasks = plan.call->problems * plan.channel_blocks;
  for (const SeparableAxis& axis : plan.axes) tasks *= axis.tiles;
  return tasks;
}

// The steps that make windows of `window` taps, which are `spacing` elements apart. All but an
// axis's last leave them at `partial`.
void add_steps(Index window, Index spacing, Index code_unit, Index partial, Index to,
               std::vector<SeparableStep>& steps) {
  const Index part = window > kMostSeparableTerms ? window / kSeparableRadix : 1;
  if (part > 1) add_steps(part, spacing, code_unit, partial, partial, steps);
  SeparableStep& step = steps.emplace_back();
  step.to = to, step.reach = (window - part) * spacing;
  for (Index tap = 0; tap < window;) {
    const bool joins = part > 1 && step.count < kSeparableRadix;
    step.terms[step.count++] = {(joins ? partial : 0) + tap * spacing, tap * code_unit};
    tap += joins ? part : 1;
  }
}

// The loads of all those steps, and their stores.
double moves_along(Index window) {
  if (window <= kMostSeparableTerms) return window == 1 ? 0 : window + 1;
  return moves_along(window / kSeparableRadix) + kSeparableRadix + window % kSeparableRadix + 1;
}

// The two estimates below are in cycles. This is that of one tap of one vector.
double tap_cycles(const PoolCall& call) {
  if (call.pass == PoolPass::kMax) return call.winner_bytes > 0 ? 2.2 : 1.5;
  return follows_winners(call.pass) ? 1.6 : 0.7;
}

double separable_cycles(const SeparablePlan& plan, double elements, const Machine& machine) {
  const PoolCall& call = *plan.call;
  const Window& window = call.geometry.window;
  const bool has_codes = call.pass == PoolPass::kMax && call.winner_bytes > 0;
  double per_vector = 3, runs = 0;
  for (const Axis& axis : window.axes) {
    if (!follows_winners(call.pass)) per_vector += moves_along(axis.window) * tap_cycles(call);
  }
  const Axis& width = window.axes[kWidth];
  const bool has_flat_rows = plan.channel_blocks == 1;
  runs += 1.0 * window.input_pixels() / (has_flat_rows ? width.input : 1);
  runs += 1.0 * window.output_pixels() / (has_flat_rows && width.stride == 1 ? width.output : 1);
  const double per_run = (has_flat_rows ? 8 : 30) * (has_codes ? 1.7 : 1);
  const double singles =
      follows_winners(call.pass) ? 3.0 * window.output_pixels() * call.geometry.channels : 0;
  return count_pool_tasks(plan) * elements / machine.lanes() * per_vector * (has_codes ? 1.3 : 1) +
         call.problems * (runs * plan.channel_blocks * per_run + singles);
}

}  // namespace

double direct_cycles(const PoolCall& call, const Machine& machine) {
  const Window& window = call.geometry.window;
  const Axis& width = window.axes[kWidth];
  const Index channels = call.geometry.channels, lanes = machine.lanes();
  const double results = is_backward(call.pass) ? window.input_pixels() : window.output_pixels();
  const double taps = 1.0 * window.output_pixels() * window.taps();
  // A result of few vectors waits for each tap in turn, and one of less than a vector loads slowly.
  const auto tap_of = [&](Index count) {
    return (count < lanes ? 0 : std::max(count / lanes * tap_cycles(call), 3.0)) +
           (count % lanes ? 4 : 0);
  };
  const auto result_of = [&](Index count) {
    return 12 + 3 * (count / lanes) + (count % lanes ? 15 : 0);
  };
  double per_tap = tap_of(channels), per_result = result_of(channels);
  const Index images = window.axes[0].input;
  if (channels == 1 && 2 * images >= lanes) {
    per_tap = tap_of(images) / images, per_result = 1.0 * result_of(images) / images + 1;
  } else if (channels % lanes != 0 && window.taps() <= kMostListedCells &&
             width.stride <= (channels == 1 ? 2 : 1)) {
    const double edges =
        std::min(1.0, 1.0 * (max(width.low, 0) + max(width.high, 0)) / width.input);
    per_tap = edges * per_tap + 1.5 * tap_cycles(call) * channels / lanes;
    per_result = edges * per_result + 4.0 * channels / lanes;
  }
  // A single row's spans serve no other.
  if (window.output_pixels() == images * width.output && (channels > 1 || images == 1)) {
    per_result += 15;
  }
  return call.problems * (taps * per_tap + results * per_result);
}

bool separable_wins(const PoolCall& call, const Machine& machine) {
  const Window& window = call.geometry.window;
  if (is_patches(call.pass) || call.geometry.adaptive) return false;
  if (window.input_pixels() == 0 || window.output_pixels() == 0) return false;
  bool overlaps = false;
  for (const Axis& axis : window.axes) overlaps |= axis.window > axis.stride && axis.output > 1;
  if (!overlaps) return false;
  SeparablePlan plan{};
  const double elements = choose_tiles(call, machine, plan);
  if (elements * sum_bytes(machine.element) > kMostCellBytes) return false;
  return separable_cycles(plan, elements, machine) < direct_cycles(call, machine);
}

Estimate estimate_separable(const PoolCall& call, Work work, const Machine& machine) {
  SeparablePlan plan{};
  const double elements = choose_tiles(call, machine, plan);
  work.bytes *= 3;  // They are staged, reduced and written, in a pass each.
  work.pool_cycles = separable_cycles(plan, elements, machine);
  return estimate(work, count_pool_tasks(plan), machine.for_work(work.pool_cycles));
}

void run_separable(const PoolCall& call, const Machine& machine, const ThreadPool& pool) {
  SeparablePlan plan{};
  const double elements = choose_tiles(call, machine, plan);
  // Steps make several whole vectors at a time.
  const Index partial =
      round_up(static_cast<Index>(elements), machine.lanes()) + 8 * machine.lanes();
  std::vector<SeparableStep> steps;
  std::vector<Index> tap_offsets{0};
  ScratchLayout layout;
  Index pitch = plan.channel_block, code_unit = 1;
  for (int i = kWidth; i >= 0; pitch *= plan.axes[i--].cells) {
    const Axis& axis = call.geometry.window.axes[i];
    plan.axes[i].pitch = pitch;
    if (follows_winners(call.pass)) {
      for (Index code = code_unit; code < code_unit * axis.window; ++code) {
        tap_offsets.push_back(tap_offsets[code - code_unit] + axis.dilation * pitch);
      }
    } else if (axis.window > 1) {
      // The width goes first, so that of equal maxima the first in row-major order stays.
      add_steps(axis.window, axis.dilation * pitch, code_unit, partial, 0, steps);
    }
    code_unit *= axis.window;
    plan.divisors[i] = layout.add(machine.bytes_of_sums(
        plan.axes[i].cells * (i == kWidth ? plan.channel_block : 1) + machine.lanes()));
  }
  plan.steps = list_of(steps), plan.tap_offsets = list_of(tap_offsets);
  plan.values = layout.add(machine.bytes_of_sums(2 * partial));
  plan.codes = layout.add(call.winner_bytes > 0 ? machine.bytes_of_sums(2 * partial) : 0);

  const Index tasks = count_pool_tasks(plan);
  const Index workers =
      min(tasks, machine.for_work(separable_cycles(plan, elements, machine)).threads);
  const Scratch scratch(0, layout.bytes, workers);
  // Neighbouring tiles follow each other in memory, so a thread takes several.
  const Slices groups{min(tasks, machine.wanted_tasks()), tasks};
  parallel_for(pool, workers, groups.count, [&](Index group, Index worker) {
    const Range own = groups.tiles_of(group);
    for (Index task = own.begin; task < own.end; ++task) {
      machine.kernels<SeparableKernels>().run(plan, task, scratch.of_worker(worker));
    }
  });
}

}  // namespace gradops
