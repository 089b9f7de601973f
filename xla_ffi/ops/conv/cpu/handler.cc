// Convolution on the CPU: a call gets a kernel, whose planner makes tasks, which are then run.
#include <string_view>

#include "cpu/runtime/backend.h"
#include "ops/conv/cpu/border_grad.h"
#include "ops/conv/cpu/kernel_table.h"
#include "ops/conv/cpu/live_taps.h"
#include "ops/conv/cpu/non_finite.h"
#include "ops/conv/cpu/remembered.h"
#include "ops/conv/cpu/run.h"
#include "ops/conv/cpu/work.h"
#include "ops/conv/targets.h"

namespace gradops {
namespace {

// The call itself, or the call on its mirror image if that is faster.
ConvCall as_run(const ConvCall& call, const Machine& machine) {
  const auto mirror = faster_mirror_image({call.geometry, call.pass, machine});
  return mirror ? ConvCall{ConvPass::kInputGrad, *mirror, call.arrays} : call;
}

WeightGradCall as_run(const WeightGradCall& call, const Machine& machine) {
  const auto& [geometry, arrays] = call;
  const auto mirror = faster_mirror_image({geometry, call.pass, machine});
  return mirror ? WeightGradCall{*mirror, {arrays.dy, arrays.x, arrays.dw}} : call;
}

// With only as many threads as the work is worth.
Machine machine_for(const ConvKernel& kernel, const ConvGeometry& geometry,
                    const Machine& whole_machine) {
  const double inputs = geometry.window.input_pixels(), outputs = geometry.window.output_pixels();
  const double moved = inputs * geometry.in_channels() + outputs * geometry.out_channels();
  const double vectors = kernel.has_width_in_lanes
                             ? 2.0 * geometry.out_channels() / whole_machine.lanes()
                             : whole_machine.vectors(geometry.out_channels());
  const double products = outputs * geometry.window.taps() * geometry.group_inputs * vectors;
  return whole_machine.for_work(
      geometry.problems *
      (products + (moved + geometry.weights()) / whole_machine.lanes() * kMoveWork));
}

// Calls visit(kernel, layer, arrays) with what is chosen for a call.
template <class Op>
KernelName with_kernel(const Op& given, const Machine& whole_machine, auto visit) {
  const Op call = as_run(given, whole_machine);
  const ConvKernel& kernel = choose_kernel({call.geometry, call.pass, whole_machine});
  const Machine machine = machine_for(kernel, call.geometry, whole_machine);
  const Layer layer{call.geometry, call.pass, machine};
  visit(kernel, layer, call.arrays);
  return kernel.name;
}

ConvTasks plan_tasks(const ConvKernel& kernel, const Layer& layer, const ConvArrays&) {
  return remembered(layer, reinterpret_cast<Index>(&kernel), [&] { return kernel.plan(layer); });
}

GradTasks plan_tasks(const ConvKernel& kernel, const Layer& layer, const WeightGradArrays&) {
  return remembered(layer, reinterpret_cast<Index>(&kernel),
                    [&] { return kernel.plan_weight_grad(layer); });
}

auto own_run(const ConvKernel& kernel, const ConvArrays&) { return kernel.run; }
auto own_run(const ConvKernel& kernel, const WeightGradArrays&) { return kernel.run_weight_grad; }

template <class Op>
Plan plan(const Op& given, const Machine& whole_machine) {
  Op call = given;
  if constexpr (std::is_same_v<Op, ConvCall>) {
    if (call.pass == ConvPass::kInputGrad) call = with_zero_padding(call);
  }
  const std::optional<LiveTaps> live = LiveTaps::of(call.geometry, whole_machine.element);
  if (live) call.geometry = live->geometry();
  Plan plan{};
  plan.kernel = with_kernel(
      call, whole_machine, [&](const ConvKernel& kernel, const Layer& layer, const auto& arrays) {
        auto tasks = plan_tasks(kernel, layer, arrays);
        if (live) tasks.work.singles += layer.geometry.weights();
        plan.tasks = layer.geometry.problems * tasks.per_problem;
        plan.scratch_bytes = scratch_bytes(tasks, layer) + (live ? live->weight_bytes() : 0);
        plan.estimate = estimate(tasks, layer);
      });
  return plan;
}

KernelName choose(ConvCall call, const Machine& machine) {
  if (const auto live = LiveTaps::of(call.geometry, machine.element))
    call.geometry = live->geometry();
  return with_kernel(call, machine, [](const auto&...) {});
}

template <class Op>
KernelName run_kernel(const Op& call, const Machine& whole_machine, const ThreadPool& pool) {
  return with_kernel(call, whole_machine,
                     [&](const ConvKernel& kernel, const Layer& layer, const auto& arrays) {
                       if (const auto own = own_run(kernel, arrays)) {
                         own(layer, arrays, pool);
                       } else {
                         run_tasks(plan_tasks(kernel, layer, arrays), layer, arrays, pool);
                       }
                       repair_non_finite(call, layer.machine, pool);
                     });
}

template <class Op>
KernelName run(const Op& given, const Machine& machine, const ThreadPool& pool) {
  if constexpr (std::is_same_v<Op, ConvCall>) {
    if (given.pass == ConvPass::kInputGrad && given.geometry.window.pads_with_copies()) {
      const auto run_plain = [&](const ConvCall& plain, const Machine& own) {
        run(plain, own, pool);
      };
      const KernelName name = choose(with_zero_padding(given), machine);
      run_with_border(given, name == std::string_view("winograd"), machine, pool, run_plain);
      return name;
    }
  }
  const std::optional<LiveTaps> live = LiveTaps::of(given.geometry, machine.element);
  if (!live) return run_kernel(given, machine, pool);
  const Scratch weights(live->weight_bytes(), 0, 0);
  Op call = given;
  call.geometry = live->geometry();
  const Index step = call.geometry.weight_problems > 1 ? call.geometry.weights() : 0;
  if constexpr (std::is_same_v<Op, ConvCall>) {
    live->select(given.arrays.weights.data, weights.shared());
    call.arrays.weights = {weights.shared(), step};
    return run_kernel(call, machine, pool);
  } else {
    call.arrays.dw = {weights.shared(), step};
    const KernelName name = run_kernel(call, machine, pool);
    live->spread(weights.shared(), given.arrays.dw.data);
    return name;
  }
}

[[maybe_unused]] const bool kRegistered = serve_on_cpu(kConvForward, plan, run) &&
                                          serve_on_cpu(kConvInputGrad, plan, run) &&
                                          serve_on_cpu(kConvWeightGrad, plan, run);

}  // namespace
}  // namespace gradops
