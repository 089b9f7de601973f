// Unpooling on the CPU: moves elements to the places that their indices name, and back.
#include "cpu/runtime/backend.h"
#include "cpu/runtime/scratch.h"
#include "ops/unpool/cpu/plan.h"
#include "ops/unpool/targets.h"

namespace gradops {
namespace {

constexpr KernelName kKernel = "unpool";
// The float32 sums of a task that unpools a half type, unless one channel needs more.
inline constexpr Index kUnpoolSumBytes = 4 * kMiB;

Machine machine_for(const UnpoolCall& call, const Machine& host) {
  // Each pooled element moves on its own.
  const double pixels = 1.0 * call.pooled_pixels * host.lanes() / 4 + call.spread_pixels;
  return host.for_moving(pixels * call.problems * call.batch * call.channels);
}

// `task` counts the blocks of `per_task` images across problems and batch. The block starts at
// these pooled pixels and channels.
UnpoolBlock block_of(const UnpoolCall& call, Index task, Index per_task, Range pixels,
                     Range channels, Index bytes) {
  const Range examples =
      piece(take_coordinate(task, ceil_div(call.batch, per_task)), per_task, call.batch);
  const Index example = examples.begin, problem = task;
  const Index pooled =
      (example * call.pooled_pixels + pixels.begin) * call.channels + channels.begin;
  const Index spread = example * call.spread_pixels * call.channels + channels.begin;
  const Index source = problem * call.source.problem_step + (call.backward ? spread : pooled);
  const Index result = problem * call.result.problem_step + (call.backward ? pooled : spread);
  return {.source = advance(call.source.data, source * bytes),
          .indices = call.indices.of<std::int32_t>(problem) + pooled,
          .result = advance(call.result.data, result * bytes),
          .pooled_pixels = pixels.size(),
          .spread_pixels = call.spread_pixels,
          .channels = channels.size(),
          .pixel_step = call.channels,
          .images = examples.size()};
}

// Channels-first arrays arrive as many small images, of which a task takes several.
Index images_per_task(const UnpoolCall& call, const Machine& machine) {
  const Index bytes =
      max(call.pooled_pixels, call.spread_pixels) * call.channels * element_bytes(machine.element);
  return clamp(kStreamTileBytes / 4 / max(bytes, 1), 1, max(call.batch, 1));
}

// An index may point anywhere in its image, so only images and channels can be shared out.
void spread_out(const UnpoolCall& call, const Machine& host, const ThreadPool& pool) {
  const Index per_task = images_per_task(call, host);
  const Index images = call.problems * ceil_div(call.batch, per_task);
  if (images == 0 || call.spread_pixels == 0 || call.channels == 0) return;
  const Machine machine = machine_for(call, host);
  const Index bytes = element_bytes(machine.element);
  const Index unit = kCacheLine / bytes, units = ceil_div(call.channels, unit);
  Index block = min(call.channels,
                    unit * even_piece(units, units / ceil_div(machine.wanted_tasks(), images)));
  // Half types are summed in scratch.
  const Index channel_bytes =
      machine.sums_in_place() ? 0 : machine.bytes_of_sums(call.spread_pixels);
  if (channel_bytes > 0) block = clamp(kUnpoolSumBytes / channel_bytes, 1, block);
  const Index blocks = ceil_div(call.channels, block);
  const Index workers = min(machine.threads, images * blocks);
  const Scratch scratch(0, block * channel_bytes, workers);
  parallel_for(pool, workers, images * blocks, [&](Index task, Index worker) {
    const Range channels = piece(take_coordinate(task, blocks), block, call.channels);
    machine.kernels<UnpoolKernels>().unpool(
        block_of(call, task, per_task, {0, call.pooled_pixels}, channels, bytes),
        scratch.of_worker(worker));
  });
}

void gather(const UnpoolCall& call, const Machine& host, const ThreadPool& pool) {
  if (call.channels == 0) return;
  const Machine machine = machine_for(call, host);
  const Index bytes = element_bytes(machine.element);
  const Index block = ceil_div(kStreamTileBytes / 4, call.channels * bytes);
  const Index blocks = ceil_div(call.pooled_pixels, block);
  const Index per_task = images_per_task(call, host);
  parallel_for(pool, machine.threads, call.problems * ceil_div(call.batch, per_task) * blocks,
               [&](Index task, Index) {
                 const Range pixels =
                     piece(take_coordinate(task, blocks), block, call.pooled_pixels);
                 machine.kernels<UnpoolKernels>().unpool_grad(
                     block_of(call, task, per_task, pixels, {0, call.channels}, bytes));
               });
}

Plan plan(const UnpoolCall&, const Machine&) { return {kKernel}; }

KernelName run(const UnpoolCall& call, const Machine& machine, const ThreadPool& pool) {
  (call.backward ? gather : spread_out)(call, machine, pool);
  return kKernel;
}

[[maybe_unused]] const bool kRegistered =
    serve_on_cpu(kUnpool, plan, run) && serve_on_cpu(kUnpoolGrad, plan, run);

}  // namespace
}  // namespace gradops
