// Padding on CUDA.
#include "cuda/backend.h"
#include "ops/pad/cuda/plan.h"
#include "ops/pad/targets.h"

namespace gradops::cuda {
namespace {

Split choose_split(const BorderSumCall& call, Element element) {
  constexpr Index kLeastElements = 4096;
  const Index wanted = ceil_div(4 * kWantedBlocks, max(call.problems, 1));
  return affordable(min(wanted, call.geometry.outputs / kLeastElements),
                    call.problems * sum_bytes(element));
}

template <class Op>
KernelName choose(const Op&, Element) {
  return "pad";
}

void launch(const PadCall& call, Index, const Device& device) { launch_pad(call, device); }

void launch(const BorderSumCall& call, Index slices, const Device& device) {
  launch_border_sum(call, slices, device);
  if (slices > 1) launch_add_slices(call.problems, slices, 1, call.result, device);
}

[[maybe_unused]] const bool kRegistered =
    serve_on_cuda(kPad, {choose, launch}) &&
    serve_on_cuda(kPadValueGrad, {choose, launch, choose_split, 0});

}  // namespace
}  // namespace gradops::cuda
