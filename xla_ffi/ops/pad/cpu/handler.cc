// Padding and cropping on the CPU.
#include <algorithm>

#include "common/lists.h"
#include "cpu/reduce/sliced_sum.h"
#include "cpu/runtime/backend.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/slices.h"
#include "ops/pad/cpu/plan.h"
#include "ops/pad/targets.h"

namespace gradops {
namespace {

constexpr KernelName kKernel = "pad";

template <class Op>
Plan plan(const Op&, const Machine&) {
  return {kKernel};
}

KernelName run(const PadCall& call, const Machine& host, const ThreadPool& pool) {
  const Index outputs = call.geometry.outputs;
  const Machine machine = host.for_moving(2.0 * call.problems * outputs);
  const Index bytes = element_bytes(machine.element);
  const Index block = kStreamTileBytes / bytes, blocks = ceil_div(outputs, block);
  parallel_for(pool, machine.threads, call.problems * blocks, [&](Index task, Index) {
    const Range own = piece(take_coordinate(task, blocks), block, outputs);
    const auto of_task = [&](auto array) {
      return advance(array.data, task * array.problem_step * bytes);
    };
    machine.kernels<PadKernels>().pad(call.geometry, of_task(call.x), of_task(call.value),
                                      of_task(call.y), own);
  });
  return kKernel;
}

KernelName run(const BorderSumCall& call, const Machine& host, const ThreadPool& pool) {
  const Index problems = call.problems, outputs = call.geometry.outputs;
  if (problems == 0) return kKernel;
  const Machine machine = host.for_moving(1.0 * problems * outputs);
  const Index bytes = element_bytes(machine.element);
  const Index worthwhile = outputs * bytes / kStreamTileBytes;
  const Slices slices{max(1, min(kMostSlices / problems, worthwhile)), outputs};
  const Scratch scratch(machine.bytes_of_sums(problems * slices.count), 0, 0);
  parallel_for(pool, machine.threads, problems * slices.count, [&](Index task, Index) {
    void* const sum = scratch.shared() + machine.bytes_of_sums(task);
    const Range own = slices.tiles_of(take_coordinate(task, slices.count));
    const void* const dy = advance(call.dy.data, task * call.dy.problem_step * bytes);
    machine.kernels<PadKernels>().sum_border(call.geometry, dy, sum, own);
  });
  add_slices(scratch.shared(), problems, slices.count, 1, call.result, machine, pool);
  return kKernel;
}

std::vector<BorderCopy> border_copies(const CopyPadGeometry& geometry, int axis) {
  const Index input = geometry.input[axis], output = geometry.output[axis],
              low = geometry.low[axis];
  std::vector<BorderCopy> copies;
  for (Range side : {Range{0, min(low, output)}, Range{max(low + input, 0), output}}) {
    for (Index i = side.begin; i < side.end; ++i) {
      copies.push_back({copied_cell(geometry.mode, i - low, input), i});
    }
  }
  std::ranges::stable_sort(copies, {}, &BorderCopy::input);
  return copies;
}

KernelName run(const CopyPadCall& call, const Machine& host, const ThreadPool& pool) {
  const CopyPadGeometry& geometry = call.geometry;
  const Index results = call.is_gradient ? geometry.inputs : geometry.outputs;
  if (call.problems == 0 || results == 0) return kKernel;
  std::vector<std::vector<BorderCopy>> copies(geometry.rank);
  CopySumPlan plan{geometry, {}};
  for (int i = 0; call.is_gradient && geometry.outputs > 0 && i < geometry.rank; ++i) {
    plan.copies[i] = list_of(copies[i] = border_copies(geometry, i));
  }
  const Machine machine =
      host.for_moving(1.0 * call.problems * (geometry.inputs + geometry.outputs));
  const auto& kernels = machine.kernels<PadKernels>();
  const Index bytes = element_bytes(machine.element);
  const Index block = kStreamTileBytes / bytes, blocks = ceil_div(results, block);
  parallel_for(pool, machine.threads, call.problems * blocks, [&](Index task, Index) {
    const Range own = piece(take_coordinate(task, blocks), block, results);
    const void* const source = advance(call.source.data, task * call.source.problem_step * bytes);
    void* const result = advance(call.result.data, task * call.result.problem_step * bytes);
    call.is_gradient ? kernels.sum_copies(plan, source, result, own)
                     : kernels.pad_with_copies(geometry, source, result, own);
  });
  return kKernel;
}

[[maybe_unused]] const bool kRegistered =
    serve_on_cpu(kPad, plan, run) && serve_on_cpu(kPadValueGrad, plan, run) &&
    serve_on_cpu(kPadWithCopies, plan, run) && serve_on_cpu(kSumCopies, plan, run);

}  // namespace
}  // namespace gradops
