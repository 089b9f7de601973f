#include "ops/conv/cpu/non_finite.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "ops/conv/cpu/kernel_table.h"
#include "ops/conv/cpu/parts.h"
#include "ops/conv/cpu/run.h"
#include "ops/conv/cpu/scatter/planner.h"

namespace gradops {
namespace {

// An array of floats, of which only the exponents are read.
struct Exponents {
  const void* data;
  Element element;

  // Whether the `count` elements from `first` on, `step` apart, are all finite.
  bool are_finite(Index first, Index count, Index step = 1) const {
    const auto none_has_exponent = [&]<class Bits>(Bits infinity) {
      const Bits* const from = static_cast<const Bits*>(data) + first;
      Bits found = 0;
      Index i = 0;
      // The compiler vectorises only a loop of known length.
      for (constexpr Index kBlock = 128; step == 1 && i + kBlock <= count; i += kBlock) {
        for (Index j = 0; j < kBlock; ++j) found |= (from[i + j] & infinity) == infinity;
      }
      for (; i < count; ++i) found |= (from[i * step] & infinity) == infinity;
      return !found;
    };
    if (element == Element::kFloat64) return none_has_exponent(std::uint64_t{0x7ff} << 52);
    if (element == Element::kFloat32) return none_has_exponent(std::uint32_t{0x7f800000});
    return none_has_exponent(std::uint16_t(element == Element::kBFloat16 ? 0x7f80 : 0x7c00));
  }
};

// An inf or NaN in x spoils a whole row of some tap's matrix in its group, and one in dy a whole
// column. So the first row and column of each tell, and a large dw need not be read again.
bool came_from_finite_inputs(const ConvGeometry& geometry, Exponents dw) {
  const bool is_narrow = min(geometry.group_inputs, geometry.group_outputs) < 16;
  if (is_narrow) return dw.are_finite(0, geometry.weights());
  const WeightSteps steps = geometry.weight_steps();
  for (Index tap = 0; tap < geometry.window.taps(); ++tap) {
    for (Index group = 0; group < geometry.groups; ++group) {
      const Index first =
          steps.first + tap * steps.tap + group * geometry.group_outputs * steps.output;
      if (!dw.are_finite(first, geometry.group_outputs, steps.output) ||
          !dw.are_finite(first, geometry.group_inputs, steps.input)) {
        return false;
      }
    }
  }
  return true;
}

// Neighbouring taps that read real cells at the same outputs, and the axis of just those.
struct TapRun {
  Range taps, outputs;
  Axis axis;
};

std::vector<TapRun> tap_runs(const Axis& axis) {
  if (axis.mode != PaddingMode::kConstant) return {{{0, axis.window}, {0, axis.output}, axis}};
  std::vector<TapRun> runs;
  for (Index tap = 0; tap < axis.window; ++tap) {
    const Range outputs = outputs_reading(axis, {tap, tap + 1}, {0, axis.input});
    if (tap == 0 || outputs.begin != runs.back().outputs.begin ||
        outputs.end != runs.back().outputs.end) {
      runs.push_back({{tap, tap}, outputs, {}});
    }
    TapRun& run = runs.back();
    run.axis = part_of(axis, {0, axis.input}, {run.taps.begin, ++run.taps.end}, outputs);
  }
  return runs;
}

// Replaces what is not finite in a box of the taps of dw by the values of `part`, which has only
// those taps.
void replace_non_finite(const WeightGradCall& call, const Box& taps, const WeightGradCall& part,
                        Element element) {
  const ConvGeometry& geometry = call.geometry;
  const WeightSteps to = geometry.weight_steps(), from = part.geometry.weight_steps();
  const Index bytes = element_bytes(element);
  const Exponents dw{call.arrays.dw.data, element};
  for (Index own = 0; own < taps.size(); ++own) {
    Index tap = 0;
    for (Index i = kWidth, rest = own, step = 1; i > 0; step *= geometry.window.axes[i--].window) {
      tap += (taps.axes[i].begin + take_coordinate(rest, taps.axes[i].size())) * step;
    }
    for (Index input = 0; input < geometry.group_inputs; ++input) {
      const Index row = to.first + tap * to.tap + input * to.input;
      const Index own_row = from.first + own * from.tap + input * from.input;
      for (Index output = 0; output < geometry.out_channels(); ++output) {
        if (dw.are_finite(row + output * to.output, 1)) continue;
        std::memcpy(advance(call.arrays.dw.data, (row + output * to.output) * bytes),
                    advance(part.arrays.dw.data, (own_row + output * from.output) * bytes), bytes);
      }
    }
  }
}

// Of one problem. Each box of taps is a layer without padding, on the part of dy that it meets.
void repair_taps(const WeightGradCall& call, const Machine& machine, const ThreadPool& pool) {
  std::vector<TapRun> runs[kAxes];
  Index boxes = 1;
  for (int i = 0; i < kAxes; ++i) {
    boxes *= std::ssize(runs[i] = tap_runs(call.geometry.window.axes[i]));
  }
  const Index bytes = element_bytes(machine.element);
  for (Index box = 0; box < boxes; ++box) {
    WeightGradCall part = call;
    part.geometry.flags.winograd = false;
    Box taps, outputs;
    for (Index i = 0, rest = box; i < kAxes; ++i) {
      const TapRun& run = runs[i][take_coordinate(rest, std::ssize(runs[i]))];
      taps.axes[i] = run.taps, outputs.axes[i] = run.outputs;
      part.geometry.window.axes[i] = run.axis;
    }
    const Scratch dw(part.geometry.weights() * bytes, 0, 0);
    part.arrays.dw = {dw.shared()};
    if (outputs.size() == 0) {
      std::memset(dw.shared(), 0, part.geometry.weights() * bytes);
    } else {
      const Scratch dy(cropped_dy_elements(call.geometry, call.arrays.dy, outputs) * bytes, 0, 0);
      part.arrays.dy = crop_dy(call.geometry, call.arrays.dy, outputs, dy.shared(), machine.element,
                               machine, pool);
      const Layer layer{part.geometry, part.pass, machine};
      run_tasks(choose_kernel(layer).plan_weight_grad(layer), layer, part.arrays, pool);
    }
    replace_non_finite(call, taps, part, machine.element);
  }
}

}  // namespace

void repair_non_finite(const ConvCall& call, const Machine& machine, const ThreadPool& pool) {
  const ConvGeometry& geometry = call.geometry;
  const bool is_strided =
      std::ranges::any_of(geometry.window.axes, [](const Axis& axis) { return axis.stride > 1; });
  if (call.pass != ConvPass::kInputGrad || !is_strided || geometry.groups > 1) return;
  if (geometry.has_no_products()) return;
  const Index image =
      geometry.window.input_pixels() / geometry.window.axes[0].input * geometry.in_channels();
  const auto& [dy, weights, bias, dx] = call.arrays;
  const auto is_finite = [&](const void* data, Index count) {
    return Exponents{data, machine.element}.are_finite(0, count);
  };
  ConvGeometry single = geometry;
  single.problems = single.weight_problems = 1;
  for (Index problem = 0; problem < geometry.problems; ++problem) {
    const auto own = [&](auto array) { return of_problem(array, problem, machine.element); };
    // A bad weight spoils every image, so the first one tells too, and may be less to read.
    if (image < geometry.weights() && is_finite(own(dx).data, image)) continue;
    if (is_finite(own(weights).data, geometry.weights())) continue;
    // This kernel multiplies only dy's own pixels.
    const Layer layer{single, call.pass, machine};
    run_tasks(plan_scatter(layer), layer, {own(dy), own(weights), own(bias), own(dx)}, pool);
  }
}

void repair_non_finite(const WeightGradCall& call, const Machine& machine, const ThreadPool& pool) {
  if (call.geometry.has_no_products()) return;
  for (Index problem = 0; problem < call.geometry.problems; ++problem) {
    const WeightGradCall own = one_problem(call, problem, machine.element);
    if (!came_from_finite_inputs(own.geometry, {own.arrays.dw.data, machine.element})) {
      repair_taps(own, machine, pool);
    }
  }
}

}  // namespace gradops
