// Pools and patches on the CPU: chooses how to run a call, and shares out its tasks.
#include <algorithm>
#include <utility>

#include "cpu/runtime/backend.h"
#include "ops/pool/cpu/separable/planner.h"
#include "ops/pool/cpu/shortcuts.h"
#include "ops/pool/cpu/transposed_tiles.h"
#include "ops/pool/targets.h"

namespace gradops {
namespace {

// With more scratch than this for each thread, a channels-first pool leaves its planes where they
// are.
inline constexpr Index kMostTransposedBytes = 8 * kMiB;

// With only as many threads as the windows are worth.
Machine machine_for(const PoolCall& call, const Machine& host) {
  const Window& window = call.geometry.window;
  const double pixel_work = 1.0 * window.output_pixels() * window.taps() * 4 +
                            1.0 * (window.input_pixels() + window.output_pixels()) * kMoveWork;
  return host.for_work(pixel_work * call.problems *
                       (call.geometry.channels == 1 ? 0.25 : host.vectors(call.geometry.channels)));
}

// Tiles is TileReducer or TransposedTiles. Returns false, having done nothing, if transposed tiles
// would take too much scratch.
template <class Tiles>
bool run_tiles(const PoolCall& call, const Machine& host, const ThreadPool& pool) {
  constexpr bool kTransposes = std::is_same_v<Tiles, TransposedTiles>;
  const Machine machine = machine_for(call, host);
  const PoolTiling tiling(call, machine, kTransposes);
  ScratchLayout layout;
  const Tiles tiles(tiling, layout);
  if (kTransposes && layout.bytes > kMostTransposedBytes) return false;
  const Index workers = min(machine.threads, tiling.task_count());
  const Scratch scratch(0, layout.bytes, workers);
  parallel_for(pool, workers, tiling.task_count(), [&](Index task, Index worker) {
    tiles.run(tiling.task(task), scratch.of_worker(worker));
  });
  return true;
}

// Whether a pool of one channel does well with neighbours along the width in its lanes.
bool fills_lanes_along_width(const PoolCall& call, const Machine& machine) {
  const Window& window = call.geometry.window;
  const Axis& axis = window.axes[kWidth];
  // Spans are worked out for each place along the width, and its edges go one result at a time.
  return !call.geometry.adaptive && axis.stride <= 2 && axis.dilation == 1 && axis.low <= 0 &&
         axis.high <= 0 && axis.window <= axis.stride && axis.output >= machine.lanes() &&
         window.axes[kWidth - 1].output >= machine.lanes();
}

// A channels-first pool arrives as images of one channel. Narrow ones go into the lanes, as the
// channels of this call.
std::optional<PoolCall> with_images_in_lanes(PoolCall call, const Machine& machine) {
  Axis& images = call.geometry.window.axes[0];
  if (call.geometry.channels > 1 || images.input == 1 || is_patches(call.pass)) return {};
  if (fills_lanes_along_width(call, machine) || has_long_runs(call, machine)) return {};
  call.geometry.channels = std::exchange(images, {}).input;
  return call;
}

void run_windows(const PoolCall& call, const Machine& machine, const ThreadPool& pool) {
  const std::optional<PoolCall> planes = with_images_in_lanes(call, machine);
  if (planes && run_tiles<TransposedTiles>(*planes, machine, pool)) return;
  run_tiles<TileReducer>(call, machine, pool);
}

Estimate estimate_windows(const PoolCall& given, Work work, const Machine& host) {
  const std::optional<PoolCall> planes = with_images_in_lanes(given, host);
  const PoolCall& call = planes ? *planes : given;
  const Machine machine = machine_for(call, host);
  const Window& window = call.geometry.window;
  const Index channels = call.geometry.channels;
  if (!planes && has_long_runs(call, machine)) {
    // Each row of a window is a sum of vectors, and each result then adds up its lanes.
    const Index run = window.axes[kWidth].window;
    work.rows = 1.0 * call.problems * window.output_pixels();
    work.products = work.rows * (window.taps() / run) * machine.vectors(run * channels);
  } else {
    // Its images are not in the lanes, so they count one by one.
    PoolCall images = call;
    images.problems *= std::exchange(images.geometry.window.axes[0], {}).input;
    work.pool_cycles = direct_cycles(channels == 1 ? images : call, machine);
  }
  if (planes) {
    const double elements = work.bytes / element_bytes(machine.element);
    (2 * channels < machine.lanes() ? work.singles : work.transposes) = elements;
    // However short it is, each image is a run of memory to start.
    work.rows = 1.0 * call.problems * channels;
  }
  return estimate(work, PoolTiling(call, machine, !!planes).task_count(), machine);
}

struct NamedKernel {
  KernelName name;
  void (*run)(const PoolCall&, const Machine&, const ThreadPool&);
  // Null if memory sets its speed.
  Estimate (*estimate)(const PoolCall&, Work, const Machine&) = nullptr;
};

NamedKernel choose_kernel(const PoolCall& call, const Machine& machine) {
  const char* const plain = kernel_name(call.pass);
  if (call.channels_first) return {plain, run_channels_first_patches};
  const Window& window = call.geometry.window;
  const Index results = is_backward(call.pass) ? window.input_pixels() : window.output_pixels();
  if (call.problems == 0 || results == 0 || call.geometry.channels == 0) return {plain, nullptr};
  if (averages_whole_images(call, machine)) return {"pool_images", run_image_average};
  if (separable_wins(call, machine)) return {"pool_separable", run_separable, estimate_separable};
  return {has_long_runs(call, machine) ? "pool_runs" : plain, run_windows, estimate_windows};
}

Plan plan(const PoolCall& call, const Machine& machine) {
  const NamedKernel kernel = choose_kernel(call, machine);
  // Patches and adaptive pools are estimated by their bytes too.
  if (!kernel.estimate || is_patches(call.pass) || call.geometry.adaptive) return {kernel.name};
  const Window& window = call.geometry.window;
  const double channels = 1.0 * call.problems * call.geometry.channels;
  const double inputs = channels * window.input_pixels(),
               outputs = channels * window.output_pixels();
  const Work work{.bytes = (inputs + outputs) * element_bytes(machine.element) +
                           outputs * call.winner_bytes};
  return {.kernel = kernel.name, .estimate = kernel.estimate(call, work, machine)};
}

KernelName run(const PoolCall& call, const Machine& machine, const ThreadPool& pool) {
  const NamedKernel kernel = choose_kernel(call, machine);
  if (kernel.run) kernel.run(call, machine, pool);
  return kernel.name;
}

[[maybe_unused]] const bool kRegistered = std::ranges::all_of(
    kPoolTargets, [](const auto& target) { return serve_on_cpu(target, plan, run); });

}  // namespace
}  // namespace gradops
