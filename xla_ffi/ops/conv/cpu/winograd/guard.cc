// Keeps the side effects of Winograd's method out of a call's results. Each tile of y or dx is
// judged by its own inputs alone, so no bit depends on other images, or on the threads.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>

#include "ops/conv/cpu/dense/planner.h"
#include "ops/conv/cpu/kernel_table.h"
#include "ops/conv/cpu/parts.h"
#include "ops/conv/cpu/remembered.h"
#include "ops/conv/cpu/run.h"
#include "ops/conv/cpu/winograd/plan.h"
#include "ops/conv/cpu/winograd/planner.h"

namespace gradops {
namespace {

FilterLayout layout_of(const ConvGeometry& geometry, ConvPass pass) {
  const WeightSteps steps = geometry.weight_steps();
  const Index taps = geometry.window.taps();
  const Index inputs = geometry.group_inputs, outputs = geometry.group_outputs;
  if (pass == ConvPass::kInputGrad) {
    return geometry.flags.filters_first ? FilterLayout{outputs, steps.output, taps, steps.input}
                                        : FilterLayout{taps, steps.tap, outputs, steps.input};
  }
  return geometry.flags.filters_first ? FilterLayout{1, 0, inputs * taps, steps.output}
                                      : FilterLayout{taps * inputs, steps.input, 1, steps.output};
}

bool are_learned(std::span<const FilterSummary> filters, Index weights) {
  Index zeros = 0;
  for (const FilterSummary& filter : filters) {
    const bool in_range = filter.magnitude > 0 && filter.magnitude <= kLargestWinogradInput;
    if (filter.designed || !in_range) return false;
    zeros += filter.zeros;
  }
  return zeros <= weights / kWeightsPerStrayZero;
}

// The sum of each filter's magnitudes, for each problem with weights of its own. They are all zero
// for a problem whose weights were designed rather than learned, which the direct method must
// serve.
std::vector<float> filter_magnitudes(const ConvCall& call, const Machine& machine,
                                     const ThreadPool& pool) {
  const ConvGeometry& geometry = call.geometry;
  const FilterLayout layout = layout_of(geometry, call.pass);
  const Index problems = geometry.weight_problems, columns = group_results(geometry, call.pass);
  // A task reads whole cache lines, and several together if there are enough for all threads.
  const Index block = clamp(round_up(columns / machine.threads, 16), 16, 128);
  const Index filters = geometry.groups * columns, blocks = ceil_div(columns, block);
  const Index group_step = geometry.group_outputs * geometry.weight_steps().output;
  const Operand& weights = call.arrays.weights;

  std::vector<FilterSummary> summaries(problems * filters);
  const Index workers = machine.for_moving(1.0 * problems * geometry.weights()).threads;
  parallel_for(pool, workers, problems * geometry.groups * blocks, [&](Index task, Index) {
    const Range own = piece(take_coordinate(task, blocks), block, columns);
    FilterSummary* const to = &summaries[task * columns + own.begin];
    const Index group = take_coordinate(task, geometry.groups);
    const Index first =
        task * weights.problem_step + group * group_step + own.begin * layout.filter_step;
    machine.kernels<WinogradKernels>().summarize_filters(
        layout, advance(weights.data, first * element_bytes(machine.element)), own.size(), to);
  });

  std::vector<float> magnitudes(summaries.size());
  for (Index first = 0; first < problems * filters; first += filters) {
    if (!are_learned(std::span(summaries).subspan(first, filters), geometry.weights())) continue;
    for (Index i = first; i < first + filters; ++i) magnitudes[i] = summaries[i].magnitude;
  }
  return magnitudes;
}

// Marks one phase of dx, in every image.
void defer_phase(const Window& window, const Extents& phase, std::span<std::uint8_t> deferred) {
  const auto& [batch, depth, height, width] = window.axes;
  for (Index first = 0; first < std::ssize(deferred);
       first += window.input_pixels() / batch.input) {
    for (Index d = phase[1]; d < depth.input; d += depth.stride) {
      for (Index h = phase[2]; h < height.input; h += height.stride) {
        for (Index w = phase[3]; w < width.input; w += width.stride) {
          deferred[first + (d * height.input + h) * width.input + w] = 1;
        }
      }
    }
  }
}

// Whether some value of one problem's dw is at least this large. Mostly one of the first is.
bool reaches(const WeightGradCall& call, float magnitude, const Machine& machine) {
  constexpr Index kBlock = 256;
  float values[kBlock];
  for (Index first = 0; first < call.geometry.weights(); first += kBlock) {
    const Index count = min(kBlock, call.geometry.weights() - first);
    const void* const from = advance(call.arrays.dw.data, first * element_bytes(machine.element));
    widen_array(values, from, count, machine);
    if (std::any_of(values, values + count, [&](float v) { return std::abs(v) >= magnitude; })) {
      return true;
    }
  }
  return false;
}

}  // namespace

void run_guarded_winograd(const Layer& layer, const ConvArrays& arrays, const ThreadPool& pool) {
  const auto& [geometry, pass, machine] = layer;
  const std::vector<float> magnitudes = filter_magnitudes({pass, geometry, arrays}, machine, pool);
  ConvGeometry direct = geometry;
  direct.flags.winograd = false;
  const Layer directly{direct, pass, machine};
  if (std::ranges::max(magnitudes) == 0) {
    return run_tasks(choose_kernel(directly).plan(directly), directly, arrays, pool);
  }
  const Index pixels = geometry.groups * result_pixels(geometry, pass);
  std::vector<std::uint8_t> deferred(geometry.problems * pixels);
  const Index filters = result_image(geometry, pass).channels;
  const Operand filter_sums{magnitudes.data(), geometry.weight_problems == 1 ? 0 : filters};
  const Result marks{deferred.data(), pixels};
  direct.window = without_idle_strides(geometry.window);
  for (Index number = 0; const Extents& phase : winograd_phases(layer)) {
    if (auto tasks =
            remembered(layer, number++, [&] { return plan_winograd_phase(layer, phase); })) {
      run_tasks(*tasks, layer, arrays, pool, filter_sums, marks);
    } else {
      defer_phase(direct.window, phase, deferred);
    }
  }
  if (!std::memchr(deferred.data(), 1, deferred.size())) return;
  run_tasks(plan_dense(directly), directly, arrays, pool, {}, marks);
}

// A tile also multiplies values of x and dy that share no window, and the last transform cancels
// those products. That fails if they dwarf the result, as a fill value does beside a masked dy, or
// if they are not finite. The transform's largest term shows both.
void run_guarded_winograd_grad(const Layer& layer, const WeightGradArrays& arrays,
                               const ThreadPool& pool) {
  const auto& [geometry, pass, machine] = layer;
  const GradTasks tasks = remembered(layer, 0, [&] { return plan_winograd_grad(layer); });
  std::vector<std::int32_t> terms(geometry.problems * tasks.per_problem);
  run_tasks(tasks, layer, {arrays.x, arrays.dy, arrays.dw, terms.data()}, pool);
  for (Index problem = 0; problem < geometry.problems; ++problem) {
    const float term = std::bit_cast<float>(
        std::ranges::max(std::span(terms).subspan(problem * tasks.per_problem, tasks.per_problem)));
    WeightGradCall own = one_problem({geometry, arrays}, problem, machine.element);
    if (term <= kLargestWinogradInput && reaches(own, term / kMostWinogradCancellation, machine)) {
      continue;
    }
    own.geometry.flags.winograd = false;
    const Layer directly{own.geometry, pass, machine};
    run_tasks(choose_kernel(directly).plan_weight_grad(directly), directly, own.arrays, pool);
  }
}

}  // namespace gradops
