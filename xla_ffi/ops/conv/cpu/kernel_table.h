// The CPU's convolution kernels, and the choice among them.
#pragma once

#include <optional>
#include <string>

#include "common/call_counts.h"
#include "cpu/runtime/parallel_for.h"
#include "ops/conv/cpu/planning.h"

namespace gradops {

struct ConvKernel {
  KernelName name;
  bool (*can_serve)(const Layer&);
  // Whether it is faster than the later kernels that can. Asked only if it can.
  bool (*wins)(const Layer&);
  ConvTasks (*plan)(const Layer&);
  GradTasks (*plan_weight_grad)(const Layer&);
  // Null if running its plan is all there is to do.
  void (*run)(const Layer&, const ConvArrays&, const ThreadPool&) = nullptr;
  void (*run_weight_grad)(const Layer&, const WeightGradArrays&, const ThreadPool&) = nullptr;
  bool has_width_in_lanes = false;  // rather than channels
};

const ConvKernel& choose_kernel(const Layer& layer);

// At stride 1, a convolution is the input gradient of its mirror image, in which x and y change
// places. That turns too few result channels into few input channels, which the kernels are good
// at. Returns that image if it is the faster way to run a forward pass or a weight gradient.
std::optional<ConvGeometry> faster_mirror_image(const Layer& layer);

// For tests: later calls take this kernel wherever it can serve. No name restores the usual
// choice.
void force_conv_kernel(const std::optional<std::string>& name);
std::vector<std::string> conv_kernel_names();

}  // namespace gradops
