// The bias gradient on CUDA.
#include "cuda/backend.h"
#include "ops/bias/targets.h"

namespace gradops::cuda {
namespace {

Split choose_split(const BiasGradCall& call, Element element) {
  constexpr Index kLeastPixels = 128;
  return affordable(min(ceil_div(kWantedBlocks, max(call.problems, 1)), call.pixels / kLeastPixels),
                    call.problems * call.channels * sum_bytes(element));
}

KernelName choose(const BiasGradCall& call, Element) {
  refuse_layout(call.channels_first, "channels_first");
  return "bias";
}

void launch(const BiasGradCall& call, Index slices, const Device& device) {
  refuse_layout(call.channels_first, "channels_first");
  launch_sum_rows(call.dy, call.problems, call.pixels, call.channels, slices, call.result, device);
  if (slices > 1) launch_add_slices(call.problems, slices, call.channels, call.result, device);
}

[[maybe_unused]] const bool kRegistered =
    serve_on_cuda(kBiasGrad, {choose, launch, choose_split, 0});

}  // namespace
}  // namespace gradops::cuda
