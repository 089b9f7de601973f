// Pools and patches on CUDA.
#include <algorithm>

#include "cuda/backend.h"
#include "ops/pool/cuda/plan.h"
#include "ops/pool/targets.h"

namespace gradops::cuda {
namespace {

KernelName choose(const PoolCall& call, Element element) {
  if (has_stencil(call, element)) return "pool_stencil";
  if (shares_windows(call)) return "pool_shared_windows";
  return kernel_name(call.pass);
}

void launch(const PoolCall& call, Index, const Device& device) {
  if (has_stencil(call, device.element)) return launch_stencil(call, device);
  if (shares_windows(call)) return launch_shared_windows(call, device);
  (call.pass == PoolPass::kIm2col ? launch_im2col : launch_pool)(call, device);
}

[[maybe_unused]] const bool kRegistered = std::ranges::all_of(
    kPoolTargets, [](const auto& target) { return serve_on_cuda(target, {choose, launch}); });

}  // namespace
}  // namespace gradops::cuda
