// Unpooling on CUDA.
#include "cuda/backend.h"
#include "ops/unpool/cuda/plan.h"
#include "ops/unpool/targets.h"

namespace gradops::cuda {
namespace {

// The slices are segments of the pooled pixels, for each of which the range of its indices is
// noted.
Split choose_split(const UnpoolCall& call, Element) {
  constexpr Index kMostSegments = 256, kLeastPixels = 8;
  const Index columns = call.problems * call.batch * ceil_div(call.channels, kWarp);
  return affordable(min(kMostSegments, call.pooled_pixels / kLeastPixels),
                    columns * 2 * sizeof(std::int32_t));
}

KernelName choose(const UnpoolCall&, Element) { return "unpool"; }

[[maybe_unused]] const bool kRegistered =
    serve_on_cuda(kUnpool, {choose, launch_unpool, choose_split}) &&
    serve_on_cuda(kUnpoolGrad, {choose, launch_unpool});

}  // namespace
}  // namespace gradops::cuda
