// The bias gradient on the CPU.
#include "cpu/reduce/sliced_sum.h"
#include "cpu/runtime/backend.h"
#include "ops/bias/targets.h"

namespace gradops {
namespace {

constexpr KernelName kKernel = "bias";

Plan plan(const BiasGradCall&, const Machine&) { return {kKernel}; }

KernelName run(const BiasGradCall& call, const Machine& machine, const ThreadPool& pool) {
  sum_rows({call.dy, call.result, call.problems, call.pixels, call.channels, call.plane}, machine,
           pool);
  return kKernel;
}

[[maybe_unused]] const bool kRegistered = serve_on_cpu(kBiasGrad, plan, run);

}  // namespace
}  // namespace gradops
