// Resizing on the CPU. A task is a piece of the width, in some rows.
#include <bit>

#include "cpu/runtime/backend.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/slices.h"
#include "ops/resize/cpu/plan.h"
#include "ops/resize/targets.h"

namespace gradops {
namespace {

constexpr KernelName kKernel = "resize";
// The elements in a piece of a row, so that its sums stay in the first cache.
constexpr Index kPieceElements = 4096;

struct Weights {
  explicit Weights(const ResizeAxis& axis) {
    for (Index first = 0; const Index count : axis.counts) firsts.push_back(first), first += count;
    for (const Index bits : axis.weights) wide.push_back(std::bit_cast<double>(bits));
    narrow.assign(wide.begin(), wide.end());
  }

  std::vector<Index> firsts;
  std::vector<double> wide;
  std::vector<float> narrow;
};

Range inputs_of(const ResizeAxis& axis, Range outputs) {
  Range inputs{axis.inputs, 0};
  for (Index i = outputs.begin; i < outputs.end; ++i) {
    inputs = {min(inputs.begin, axis.starts[i]), max(inputs.end, axis.starts[i] + axis.counts[i])};
  }
  return inputs;
}

Plan plan(const ResizeCall&, const Machine&) { return {kKernel}; }

KernelName run(const ResizeCall& call, const Machine& host, const ThreadPool& pool) {
  const auto& [depth, height, width] = call.axes;
  const Index rows = call.batch * depth.starts.size * height.starts.size,
              outputs = width.starts.size;
  if (call.problems * rows * outputs * call.channels == 0) return kKernel;
  const Weights weights[] = {Weights(depth), Weights(height), Weights(width)};
  ResizeTaps taps[kResizeAxes];
  for (int i = 0; i < kResizeAxes; ++i) {
    const void* own = weights[i].narrow.data();
    if (host.element == Element::kFloat64) own = weights[i].wide.data();
    taps[i] = {call.axes[i].starts.data, call.axes[i].counts.data, weights[i].firsts.data(), own};
  }
  const Index each =
      even_piece(outputs, kPieceElements / call.channels * outputs / max(width.inputs, 1));
  std::vector<Range> inputs(ceil_div(outputs, each));
  Index widest = 0;
  for (Index i = 0; Range& own : inputs) {
    own = inputs_of(width, piece(i++, each, outputs));
    widest = max(widest, own.size());
  }
  const double taps_in_all = 1.0 * depth.weights.size * height.weights.size * width.inputs +
                             1.0 * depth.starts.size * height.starts.size * width.weights.size;
  const Machine machine =
      host.for_work(4 * taps_in_all * call.problems * call.batch * host.vectors(call.channels));
  const Index pieces = std::ssize(inputs), others = call.problems * pieces;
  const Slices slices{clamp(ceil_div(machine.wanted_tasks(), others), 1, rows), rows};
  const Index tasks = others * slices.count, workers = min(machine.threads, tasks);
  const Scratch scratch(0, machine.bytes_of_sums(widest * call.channels + machine.lanes()),
                        workers);
  parallel_for(pool, workers, tasks, [&](Index task, Index worker) {
    const Index part = take_coordinate(task, pieces), slice = take_coordinate(task, slices.count);
    const ResizeTile tile{
        call, taps, task, slices.tiles_of(slice), piece(part, each, outputs), inputs[part]};
    machine.kernels<ResizeKernels>().resize(tile, scratch.of_worker(worker));
  });
  return kKernel;
}

[[maybe_unused]] const bool kRegistered = serve_on_cpu(kResize, plan, run);

}  // namespace
}  // namespace gradops
