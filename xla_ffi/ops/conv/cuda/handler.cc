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

void check_layouts(const ConvGeometry& geometry) {
  refuse_layout(geometry.flags.channels_first, "channels_first");
  require(!geometry.window.pads_with_copies(), "padding_mode must be 0 on CUDA");
  refuse_layout(geometry.flags.filters_first, "filters_first");
  refuse_layout(geometry.mirrored, "mirrored");
}

template <class Call>
KernelName choose(const Call& call, Element element) {
  if (has_stencil(call, element)) return "depthwise_stencil";
  if (call.geometry.has_no_products()) return "empty";
  if (!is_depthwise(call.geometry, call.pass)) return "dense";
  return call.geometry.group_inputs == 1 ? "depthwise" : "narrow_groups";
}

void launch(const ConvCall& call, Index, const Device& device) {
  const auto& [pass, geometry, arrays] = call;
  check_layouts(geometry);
  if (geometry.has_no_products()) {
    return launch_fill(geometry.problems, result_pixels(geometry, pass),
                       geometry.groups * group_results(geometry, pass), arrays.bias,
                       arrays.result.data, device);
  }
  if (has_stencil(call, device.element)) return launch_stencil(call, device);
  (is_depthwise(geometry, pass) ? launch_depthwise : launch_dense)(call, device);
}

void launch(const WeightGradCall& call, Index slices, const Device& device) {
  const ConvGeometry& geometry = call.geometry;
  check_layouts(geometry);
  void* const dw = call.arrays.dw.data;
  if (geometry.has_no_products()) {
    return launch_fill(geometry.problems, geometry.weights(), 1, {}, dw, device);
  }
  if (has_stencil(call, device.element)) {
    launch_stencil(call, slices, device);
  } else if (is_depthwise(geometry, ConvPass::kWeightGrad)) {
    launch_depthwise_grad(call, slices, device);
  } else {
    launch_dense_grad(call, slices, device);
  }
  if (slices > 1) launch_add_slices(geometry.problems, slices, geometry.weights(), dw, device);
}

[[maybe_unused]] const bool kRegistered =
    serve_on_cuda(kConvForward, {choose, launch}) &&
    serve_on_cuda(kConvInputGrad, {choose, launch}) &&
    serve_on_cuda(kConvWeightGrad, {choose, launch, choose_split, true});

}  // namespace
}  // namespace gradops::cuda
