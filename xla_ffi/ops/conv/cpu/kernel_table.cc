#include "ops/conv/cpu/kernel_table.h"

#include <atomic>

#include "common/check.h"
#include "ops/conv/cpu/along_width/planner.h"
#include "ops/conv/cpu/dense/planner.h"
#include "ops/conv/cpu/depthwise/planner.h"
#include "ops/conv/cpu/depthwise_rows/planner.h"
#include "ops/conv/cpu/remembered.h"
#include "ops/conv/cpu/scatter/planner.h"
#include "ops/conv/cpu/winograd/planner.h"

namespace gradops {
namespace {

bool always(const Layer&) { return true; }
bool is_empty(const Layer& layer) { return layer.geometry.has_no_products(); }
bool is_grouped(const Layer& layer) { return layer.geometry.groups > 1; }
bool has_one_input_per_group(const Layer& layer) {
  return is_grouped(layer) && layer.geometry.group_inputs == 1;
}
bool has_wider_groups(const Layer& layer) {
  return is_grouped(layer) && layer.geometry.group_inputs > 1;
}
bool has_one_tap(const Layer& layer) { return layer.geometry.window.taps() == 1; }
bool has_few_channels(const Layer& layer) { return layer.geometry.group_inputs <= 4; }

// A layer gets the first that can serve it and wins.
constexpr ConvKernel kKernels[] = {
    {"empty", is_empty, always, plan_empty, plan_empty_grad},
    {"depthwise_rows", can_go_by_rows, rows_win, plan_rows, plan_rows_grad},
    {.name = "along_width",
     .can_serve = [](const Layer& layer) { return !layer.geometry.mirrored; },
     .wins = along_width_wins,
     .plan = plan_along_width,
     .plan_weight_grad = plan_along_width_grad,
     .has_width_in_lanes = true},
    {"depthwise", has_one_input_per_group, depthwise_wins, plan_depthwise, plan_depthwise_grad},
    {"narrow_groups", has_wider_groups, depthwise_wins, plan_depthwise, plan_depthwise_grad},
    {"winograd", can_use_winograd, winograd_wins, plan_winograd, plan_winograd_grad,
     run_guarded_winograd, run_guarded_winograd_grad},
    {"scatter", can_scatter, scatter_wins, plan_scatter, nullptr},
    // The dense planner makes a 1x1 layer one long row, and merges the taps of few channels.
    {"pointwise", has_one_tap, always, plan_dense, plan_dense_grad},
    {"few_channels", has_few_channels, always, plan_dense, plan_dense_grad},
    {"dense", always, always, plan_dense, plan_dense_grad},
};

std::atomic<const ConvKernel*> forced{nullptr};

const ConvKernel* forced_for(const Layer& layer) {
  const ConvKernel* const kernel = forced.load(std::memory_order_relaxed);
  return kernel && !is_empty(layer) && kernel->can_serve(layer) ? kernel : nullptr;
}

}  // namespace

const ConvKernel& choose_kernel(const Layer& layer) {
  if (const ConvKernel* const kernel = forced_for(layer)) return *kernel;
  return *remembered(layer, 0, [&] {
    const ConvKernel* kernel = kKernels;
    while (!kernel->can_serve(layer) || !kernel->wins(layer)) ++kernel;
    return kernel;
  });
}

std::optional<ConvGeometry> faster_mirror_image(const Layer& layer) {
  const auto& [geometry, pass, machine] = layer;
  if (pass == ConvPass::kInputGrad || is_grouped(layer) || is_empty(layer) || geometry.mirrored)
    return {};
  if (2 * geometry.group_outputs > machine.lanes() ||
      geometry.group_inputs <= geometry.group_outputs)
    return {};
  if (geometry.window.pads_with_copies() || forced_for(layer) || along_width_wins(layer)) return {};
  ConvGeometry mirror = geometry;
  mirror.mirrored = true;
  std::swap(mirror.group_inputs, mirror.group_outputs);
  for (Axis& axis : mirror.window.axes) {
    if (axis.stride > 1 || axis.low < 0 || axis.high < 0) return {};
    std::swap(axis.input, axis.output);
    axis.low = axis.extent() - 1 - axis.low;
    axis.high = axis.extent() - 1 - axis.high;
  }
  const Layer gradient{mirror, ConvPass::kInputGrad, machine};
  const bool wins = pass == ConvPass::kForward
                        ? can_scatter(gradient) && scatter_wins(gradient)
                        : mirror.window.output_pixels() <= 2 * mirror.window.input_pixels();
  return wins ? std::optional(mirror) : std::nullopt;
}

void force_conv_kernel(const std::optional<std::string>& name) {
  const ConvKernel* found = nullptr;
  for (const ConvKernel& kernel : kKernels) {
    if (kernel.name == name) found = &kernel;
  }
  require(found || !name, "unknown kernel '", name.value_or(""), "'");
  forced.store(found);
}

std::vector<std::string> conv_kernel_names() {
  std::vector<std::string> names;
  for (const ConvKernel& kernel : kKernels) names.push_back(kernel.name);
  return names;
}

}  // namespace gradops
