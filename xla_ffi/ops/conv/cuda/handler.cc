// Convolution on CUDA: chooses the kernel, and how many slices a weight gradient has.
#include "cuda/backend.h"
#include "ops/conv/cuda/plan.h"
#include "ops/conv/targets.h"

namespace gradops::cuda {
namespace {

// Less than this would leave most of a GEMM tile's columns idle.
constexpr Index kLeastDenseColumns = 16;

bool is_depthwise(const ConvGeometry& geometry, ConvPass pass) {
  return geometry.groups > 1 &&
         (geometry.group_inputs == 1 || group_results(geometry, pass) < kLeastDenseColumns);
}

Split choose_split(const WeightGradCall& call, Element element) {
  const ConvGeometry& geometry = call.geometry;
  if (geometry.has_no_products()) return {1, 0};
  const Index pixels = geometry.window.output_pixels(),
              weights = geometry.problems * geometry.weights();
  if (has_line(geometry, element))
    return affordable(line_slices({geometry, call.arrays}, element), weights * sum_bytes(element));
  if (has_stencil(call, element))
    return affordable(stencil_slices(call, element), weights * sum_bytes(element));
  if (is_depthwise(geometry, ConvPass::kWeightGrad)) {
    constexpr Index kWeightsPerThread = 4 * kShortRun, kLeastPixels = 48;
    const Index wanted = ceil_div(kWantedThreads * kWeightsPerThread, weights);
    return affordable(min(wanted, pixels / kLeastPixels), weights * sum_bytes(element));
  }
  constexpr Index kLeastPixels = 8 * kTileDepth;
  const Index blocks = geometry.problems * geometry.groups *
                       ceil_div(geometry.window.taps() * geometry.group_inputs, kTileRows) *
                       ceil_div(geometry.group_outputs, kTileColumns);
  return affordable(min(ceil_div(kWantedBlocks, blocks), pixels / kLeastPixels),
                    weights * sum_bytes(element));
}

// The lowering transposes what a plan refuses, so this must not depend on the batch or the buffers.
void check_layouts(const ConvGeometry& geometry, Element element) {
  if (has_line(geometry, element)) return;
  refuse_layout(geometry.flags.channels_first, "channels_first");
  refuse_layout(geometry.flags.filters_first, "filters_first");
}

void check_options(const ConvGeometry& geometry, Element element) {
  check_layouts(geometry, element);
  require(!geometry.window.pads_with_copies(), "padding_mode must be 0 on CUDA");
  refuse_layout(geometry.mirrored, "mirrored");
}

template <class Call>
KernelName choose(const Call& call, Element element) {
  check_layouts(call.geometry, element);
  if (call.geometry.has_no_products()) return "empty";
  if (has_line(call.geometry, element)) return "depthwise_line";
  if (has_stencil(call, element)) return "depthwise_stencil";
  if (!is_depthwise(call.geometry, call.pass)) return "dense";
  return call.geometry.group_inputs == 1 ? "depthwise" : "narrow_groups";
}

void launch(const ConvCall& call, Index, const Device& device) {
  const auto& [pass, geometry, arrays] = call;
  check_options(geometry, device.element);
  if (geometry.has_no_products()) {
    return launch_fill(geometry.problems, result_pixels(geometry, pass),
                       geometry.groups * group_results(geometry, pass), arrays.bias,
                       arrays.result.data, device);
  }
  if (has_line(geometry, device.element)) return launch_line(call, device);
  if (has_stencil(call, device.element)) return launch_stencil(call, device);
  (is_depthwise(geometry, pass) ? launch_depthwise : launch_dense)(call, device);
}

void launch(const WeightGradCall& call, Index slices, const Device& device) {
  const ConvGeometry& geometry = call.geometry;
  check_options(geometry, device.element);
  void* const dw = call.arrays.dw.data;
  if (geometry.has_no_products()) {
    return launch_fill(geometry.problems, geometry.weights(), 1, {}, dw, device);
  }
  if (has_line(geometry, device.element)) {
    launch_line({geometry, call.arrays}, slices, device);
  } else if (has_stencil(call, device.element)) {
    launch_stencil(call, slices, device);
  } else if (is_depthwise(geometry, ConvPass::kWeightGrad)) {
    launch_depthwise_grad(call, slices, device);
  } else {
    launch_dense_grad(call, slices, device);
  }
  if (slices > 1) launch_add_slices(geometry.problems, slices, geometry.weights(), dw, device);
}

// The lowering asks for all gradients at once only if one kernel makes them. But a stored program
// may meet larger arrays or another release, so any call is served, if need be pass by pass.
bool is_one_pass(const BackwardCall& call, Element element) {
  return !call.geometry.has_no_products() &&
         (has_line(call.geometry, element) || has_stencil(call, element));
}

KernelName choose_backward(const BackwardCall& call, Element element) {
  check_layouts(call.geometry, element);
  if (!is_one_pass(call, element)) return "separate";
  return has_line(call.geometry, element) ? "depthwise_line" : "depthwise_stencil";
}

Split split_backward(const BackwardCall& call, Element element) {
  const ConvGeometry& geometry = call.geometry;
  if (!is_one_pass(call, element)) return choose_split({geometry, call.arrays}, element);
  const Index slices =
      has_line(geometry, element) ? line_slices(call, element) : stencil_slices(call, element);
  const Index sums = geometry.weights() + geometry.out_channels();
  return affordable(slices, geometry.problems * sums * sum_bytes(element));
}

void launch_backward(const BackwardCall& call, Index slices, const Device& device) {
  const ConvGeometry& geometry = call.geometry;
  const Index problems = geometry.problems, channels = geometry.out_channels();
  check_options(geometry, device.element);
  Device bias_device = device;
  if (is_one_pass(call, device.element)) {
    has_line(geometry, device.element) ? launch_line(call, slices, device)
                                       : launch_stencil(call, slices, device);
    if (slices > 1)
      launch_add_slices(problems, slices, geometry.weights(), call.arrays.dw.data, device);
    bias_device = for_bias(call, slices, device);
  } else {
    launch({ConvPass::kInputGrad, geometry, {call.arrays.dy, call.weights, {}, call.dx}}, 1,
           device);
    launch(WeightGradCall{geometry, call.arrays}, slices, device);
    if (call.dbias) {
      launch_sum_rows(call.arrays.dy, problems, geometry.window.output_pixels(), channels, slices,
                      call.dbias, device);
    }
  }
  if (call.dbias && slices > 1)
    launch_add_slices(problems, slices, channels, call.dbias, bias_device);
}

[[maybe_unused]] const bool kRegistered =
    serve_on_cuda(kConvForward, {choose, launch}) &&
    serve_on_cuda(kConvInputGrad, {choose, launch}) &&
    serve_on_cuda(kConvWeightGrad, {choose, launch, choose_split, 0}) &&
    serve_on_cuda(kConvBackward, {choose_backward, launch_backward, split_backward, 1});

}  // namespace
}  // namespace gradops::cuda
