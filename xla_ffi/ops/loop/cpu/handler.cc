// Fused loops on the CPU: runs the tasks, by generated code if the body has any.
#include <algorithm>

#include "cpu/runtime/backend.h"
#include "cpu/runtime/slices.h"
#include "ops/loop/cpu/generated.h"
#include "ops/loop/cpu/planner.h"
#include "ops/loop/targets.h"

namespace gradops {
namespace {

// Cuts it for as many threads as it is worth.
Machine spread(PlannedLoop& loop, const Machine& whole_machine) {
  const LoopPlan& plan = loop.plan;
  const double vectors = 1.0 * plan.planes * plan.rows * plan.columns / whole_machine.lanes();
  Index work = 0;
  for (const Instruction& own : plan.body.instructions) {
    work += own.operation == Operation::kThreefry ? 80 : 1;
  }
  for (const auto& arrays : {plan.operands, plan.results}) {
    work += kMoveWork * std::ranges::count(arrays, Spread::kEverywhere, &PlannedArray::spread);
  }
  const Machine machine = whole_machine.for_work(vectors * work);
  // Smaller tasks cost more, so settle for fewer than elsewhere.
  if (machine.threads > 1) loop.cut_further(machine.wanted_tasks() / 4);
  return machine;
}

Plan plan(const LoopCall& call, const Machine& machine) {
  PlannedLoop loop(call);
  const Index threads = spread(loop, machine).threads;
  const Index scratch = loop.shared.bytes + min(threads, loop.tasks()) * loop.own.bytes;
  return {"loop", {}, loop.tasks(), scratch};
}

void finish_sums(const PlannedLoop& loop, const Machine& machine, const ThreadPool& pool,
                 void* const* buffers, std::byte* shared) {
  Index chunks = 0;
  for (const SumPlan& sum : loop.sums) chunks += sum.chunks();
  const Index adders = machine.for_moving(loop.shared.bytes / sizeof(float)).threads;
  parallel_for(pool, adders, chunks, [&](Index chunk, Index) {
    auto sum = loop.sums.begin();
    while (chunk >= sum->chunks()) chunk -= sum++->chunks();
    machine.kernels<LoopKernels>().finish_sum(*sum, buffers, chunk, shared);
  });
}

KernelName run(const LoopCall& call, const Machine& whole_machine, const ThreadPool& pool) {
  PlannedLoop loop(call);
  const Machine machine = spread(loop, whole_machine);
  const auto function = find_function(key_of(loop.plan.body, machine.isa.build));
  loop.plan.function = function ? *function : nullptr;

  const LoopKernels& kernels = machine.kernels<LoopKernels>();
  const Index workers = min(machine.threads, loop.tasks());
  const Scratch scratch(loop.shared.bytes, loop.own.bytes, workers);
  // A thread takes neighbouring tasks together, since they follow each other in memory.
  const Slices groups{min(loop.tasks(), workers == 1 ? 1 : machine.wanted_tasks()), loop.tasks()};
  const auto run_group = [&](Index group, Index worker) {
    kernels.run(loop.plan, call.buffers, groups.tiles_of(group), scratch.shared(),
                scratch.of_worker(worker));
  };
  // Sums come between a layer and the loop that uses them. Going backwards, they start on what the
  // layer left in cache, and leave there what that loop starts on.
  const Order order = loop.sums.empty() ? Order::kForwards : Order::kBackwards;
  parallel_for(pool, workers, groups.count, run_group, order);
  finish_sums(loop, machine, pool, call.buffers, scratch.shared());
  return function ? "loop" : "interpreted_loop";
}

[[maybe_unused]] const bool kRegistered = serve_on_cpu(kFusedLoop, plan, run);

}  // namespace
}  // namespace gradops
