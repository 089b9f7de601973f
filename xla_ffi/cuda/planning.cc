#include "cuda/planning.h"

#include <string_view>

namespace gradops::cuda {
namespace {

// Enough to fill the largest GPUs twice over.
constexpr Index kWantedThreads = 1 << 19, kWantedBlocks = 512;
constexpr Index kMostWorkspaceBytes = Index{32} << 20;
// Less than this would leave most of a GEMM tile's columns idle.
constexpr Index kLeastDenseColumns = 16;

bool uses_lanes(const ConvGeometry& geometry, ConvPass pass) {
  return geometry.groups > 1 &&
         (geometry.group_inputs == 1 || group_results(geometry, pass) < kLeastDenseColumns);
}

const char* conv_kernel(const ConvGeometry& geometry, ConvPass pass) {
  if (geometry.has_no_products()) return "empty";
  if (!uses_lanes(geometry, pass)) return "dense";
  return geometry.group_inputs == 1 ? "depthwise" : "narrow_groups";
}

Split affordable(Index count, Index bytes) {
  return {bytes == 0 ? 1 : max(1, min(count, kMostWorkspaceBytes / bytes)), bytes};
}

struct KernelName {
  const char* operator()(const ConvCall& call) const {
    return conv_kernel(call.geometry, call.pass);
  }
  const char* operator()(const WeightGradCall& call) const {
    return conv_kernel(call.geometry, ConvPass::kWeightGrad);
  }
  const char* operator()(const BiasGradCall&) const { return "bias"; }
  const char* operator()(const PoolCall& call) const {
    return call.pass == PoolPass::kIm2col || call.pass == PoolPass::kCol2im ? "patches" : "pool";
  }
  const char* operator()(const UnpoolCall&) const { return "unpool"; }
  const char* operator()(const PadCall&) const { return "pad"; }
  const char* operator()(const BorderSumCall&) const { return "pad"; }
};

struct Launcher {
  const Device& device;

  template <class Call>
  Index parts(const Call& call) const {
    return choose_split(call, device.element).count_within(device.workspace_bytes);
  }

  void operator()(const ConvCall& call) const {
    const auto& [pass, geometry, arrays] = call;
    if (geometry.has_no_products()) {
      const Window& window = geometry.window;
      return launch_fill(
          geometry.problems, pass == ConvPass::kForward ? window.outputs() : window.inputs(),
          geometry.groups * group_results(geometry, pass), arrays.bias, arrays.result.data, device);
    }
    (uses_lanes(geometry, pass) ? launch_lanes : launch_dense)(call, device);
  }

  void operator()(const WeightGradCall& call) const {
    const ConvGeometry& geometry = call.geometry;
    void* const dw = call.arrays.dw.data;
    if (geometry.has_no_products()) {
      return launch_fill(geometry.problems, geometry.weights(), 1, {}, dw, device);
    }
    const Index slices = parts(call);
    const bool lanes = uses_lanes(geometry, ConvPass::kWeightGrad);
    (lanes ? launch_lanes_grad : launch_dense_grad)(call, slices, device);
    if (slices > 1) launch_add_slices(geometry.problems, slices, geometry.weights(), dw, device);
  }

  void operator()(const BiasGradCall& call) const {
    const Index slices = parts(call);
    launch_bias_grad(call, slices, device);
    if (slices > 1) launch_add_slices(call.problems, slices, call.channels, call.result, device);
  }

  void operator()(const BorderSumCall& call) const {
    const Index slices = parts(call);
    launch_border_sum(call, slices, device);
    if (slices > 1) launch_add_slices(call.problems, slices, 1, call.result, device);
  }

  void operator()(const PoolCall& call) const {
    (call.pass == PoolPass::kIm2col ? launch_im2col : launch_pool)(call, device);
  }
  void operator()(const UnpoolCall& call) const { launch_unpool(call, parts(call), device); }
  void operator()(const PadCall& call) const { launch_pad(call, device); }
};

}  // namespace

Split choose_split(const WeightGradCall& call, Element element) {
  const ConvGeometry& geometry = call.geometry;
  if (geometry.has_no_products()) return {1, 0};
  const Index pixels = geometry.window.outputs(), weights = geometry.problems * geometry.weights();
  if (uses_lanes(geometry, ConvPass::kWeightGrad)) {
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

Split choose_split(const BiasGradCall& call, Element element) {
  constexpr Index kLeastPixels = 128;
  return affordable(min(ceil_div(kWantedBlocks, max(call.problems, 1)), call.pixels / kLeastPixels),
                    call.problems * call.channels * sum_bytes(element));
}

Split choose_split(const BorderSumCall& call, Element element) {
  constexpr Index kLeastElements = 4096;
  const Index wanted = ceil_div(4 * kWantedBlocks, max(call.problems, 1));
  return affordable(min(wanted, call.geometry.outputs / kLeastElements),
                    call.problems * sum_bytes(element));
}

// The parts are segments of the pooled pixels, for each of which the range of its indices is noted.
Split choose_split(const UnpoolCall& call, Element) {
  constexpr Index kMostSegments = 256, kLeastPixels = 8;
  if (call.backward) return {1, 0};
  const Index columns = call.problems * call.batch * ceil_div(call.channels, kWarp);
  return affordable(min(kMostSegments, call.pooled_pixels / kLeastPixels),
                    columns * 2 * sizeof(std::int32_t));
}

Plan plan(const Operation& operation, Element element) {
  const auto workspace_bytes = [element](const auto& call) -> Index {
    if constexpr (requires { choose_split(call, element); }) {
      return choose_split(call, element).workspace_bytes();
    }
    return 0;
  };
  return {std::visit(KernelName{}, operation), std::visit(workspace_bytes, operation)};
}

const char* run_on_device(const Operation& operation, const Device& device) {
  std::visit(Launcher{device}, operation);
  return std::visit(KernelName{}, operation);
}

bool takes_workspace(const char* target) {
  for (std::string_view name : {"gradops_conv_weight_grad_v1", "gradops_bias_grad_v1",
                                "gradops_unpool_v1", "gradops_pad_value_grad_v1"}) {
    if (name == target) return true;
  }
  return false;
}

}  // namespace gradops::cuda
