// Channels-first patches on the CPU, where each channel of each image is a plane of its own.
#include "ops/pool/cpu/shortcuts.h"

namespace gradops {

void run_channels_first_patches(const PoolCall& call, const Machine& host, const ThreadPool& pool) {
  Window window = call.geometry.window;
  window.axes[0].input = window.axes[0].output *= call.geometry.channels;
  const bool backward = call.pass == PoolPass::kCol2im;
  const Index columns = window.output_pixels() * window.taps();
  const Index results = backward ? window.input_pixels() : columns;
  if (results == 0) return;
  const Machine machine = host.for_moving(1.0 * call.problems * (window.input_pixels() + columns));
  const Index bytes = element_bytes(machine.element);
  const Index block = ceil_div(kStreamTileBytes / bytes, max(1, columns / results));
  const Index blocks = ceil_div(results, block);
  const auto kernel = backward ? machine.kernels<PoolKernels>().col2im_channels_first
                               : machine.kernels<PoolKernels>().im2col_channels_first;
  parallel_for(pool, machine.threads, call.problems * blocks, [&](Index task, Index) {
    const Range own = piece(take_coordinate(task, blocks), block, results);
    kernel(window, call.source.of(task, bytes), call.result.of(task, bytes), own);
  });
}

}  // namespace gradops
