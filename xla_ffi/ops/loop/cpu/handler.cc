// Fused loops on the CPU: runs the tasks, by generated code if the body has any.
#include <algorithm>

#include "cpu/runtime/backend.h"
#include "cpu/runtime/slices.h"
#include "ops/loop/cpu/generated.h"
#include "ops/loop/cpu/planner.h"
#include "ops/loop/targets.h"

namespace gradops {
namespace {

Index count_workers(const PlannedLoop& loop, const Machine& machine) {
  const LoopPlan& plan = loop.plan;
  const double vectors = 1.0 * plan.planes * plan.rows * plan.columns / machine.lanes();
  Index work = plan.body.instructions.size;
  for (const auto& arrays : {plan.operands, plan.results}) {
    work += kMoveWork * std::ranges::count(arrays, Spread::kEverywhere, &PlannedArray::spread);
  }
  return min(machine.for_work(vectors * work).threads, loop.tasks());
}

Plan plan(const LoopCall& call, const Machine& machine) {
  const PlannedLoop loop(call);
  const Index scratch = loop.shared.bytes + count_workers(loop, machine) * loop.own.bytes;
  return {"loop", {}, loop.tasks(), scratch};
}

KernelName run(const LoopCall& call, const Machine& machine, const ThreadPool& pool) {
  PlannedLoop loop(call);
  const auto function = find_function(key_of(loop.plan.body, machine.isa.build));
  loop.plan.function = function ? *function : nullptr;

  const LoopKernels& kernels = machine.kernels<LoopKernels>();
  const Index workers = count_workers(loop, machine);
  const Scratch scratch(loop.shared.bytes, loop.own.bytes, workers);
  // A thread takes neighbouring tasks together, since they follow each other in memory.
  const Slices groups{min(loop.tasks(), workers == 1 ? 1 : machine.wanted_tasks()), loop.tasks()};
  parallel_for(pool, workers, groups.count, [&](Index group, Index worker) {
    // Sums come between a layer and the loop that uses them. Going backwards, they start on what
    // the layer left in cache, and leave there what that loop starts on.
    if (!loop.sums.empty()) group = groups.count - 1 - group;
    kernels.run(loop.plan, groups.tiles_of(group), scratch.shared(), scratch.of_worker(worker));
  });
  for (const SumPlan& sum : loop.sums) {
    const Index adders = machine.for_moving(2.0 * call.planes * sum.plane_step).threads;
    parallel_for(pool, adders, sum.planes * ceil_div(sum.size, kSumChunk),
                 [&](Index chunk, Index) { kernels.finish_sum(sum, chunk, scratch.shared()); });
  }
  return function ? "loop" : "interpreted_loop";
}

[[maybe_unused]] const bool kRegistered = serve_on_cpu(kFusedLoop, plan, run);

}  // namespace
}  // namespace gradops
