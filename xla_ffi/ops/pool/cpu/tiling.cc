#include "ops/pool/cpu/tiling.h"

namespace gradops {

PoolTiling::PoolTiling(const PoolCall& call, const Machine& machine, bool transposes)
    : call(call), machine(machine), backward(is_backward(call.pass)), transposes(transposes) {
  const Window& window = call.geometry.window;
  const bool adaptive = call.geometry.adaptive;
  Index code_unit = 1;
  for (int i = kWidth; i >= 0; --i) {
    const Axis& axis = window.axes[i];
    spans[i] = adaptive ? adaptive_spans(axis, code_unit)
                        : sliding_spans(axis, code_unit, call.count_padding);
    code_unit *= adaptive ? axis.input : axis.window;
  }
  const Index channels = call.geometry.channels;
  const Index columns = is_patches(call.pass) ? window.taps() : 1;
  const Extents inputs = sizes_of(window, &Axis::input), outputs = sizes_of(window, &Axis::output);
  results = backward ? inputs : outputs;
  sources = backward ? outputs : inputs;
  strides = {strides_of(inputs, channels), strides_of(outputs, columns * channels)};
  if (backward) std::swap(strides.source, strides.result);
  const Index moved = max(volume(inputs), volume(outputs) * columns);
  choose_blocks(max(1, moved / volume(results)));
  window_cells = adaptive ? moved / volume(results) : window.taps();
}

PoolTask PoolTiling::task(Index index) const {
  PoolTask task;
  task.channels =
      piece(take_coordinate(index, channel_blocks), channel_block, call.geometry.channels);
  for (int i = kWidth; i >= 0; --i) {
    task.results.axes[i] = piece(take_coordinate(index, tiles[i]), tile[i], results[i]);
  }
  task.problem = index;
  return task;
}

void PoolTiling::choose_blocks(Index pixels_per_result) {
  // Blocks of channels are multiples of the four vectors that a kernel usually reduces at once.
  const Index channels = call.geometry.channels, unit = 4 * machine.lanes();
  const Index units = ceil_div(channels, unit);
  const Index result_bytes = machine.bytes_of_sums(pixels_per_result);
  const Index tasks_wanted = ceil_div(machine.wanted_tasks(), call.problems);
  Extents halo;
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = call.geometry.window.axes[i];
    halo[i] = max(0, axis.extent() - axis.stride) / (backward ? 1 : axis.stride);
  }
  // The most results in a tile. Those of one channel are cheap, so they get more.
  Index most = min(ceil_div(volume(results), tasks_wanted),
                   min(kStreamTileBytes / result_bytes / channels,
                       kStreamTilePixels * (channels == 1 && !is_patches(call.pass) ? 4 : 1)));
  if (channels == 1 || transposes) halo[kWidth] += kStreamTilePixels;  // keeps rows whole
  if (transposes) {
    most = min(ceil_div(volume(results), ceil_div(tasks_wanted, units)),
               kStreamTileBytes / result_bytes / unit);
  }
  tile = choose_tile(results, halo, 1, [&](const Extents& size) { return volume(size) <= most; });
  for (int i = 0; i < kAxes; ++i) tiles[i] = ceil_div(results[i], tile[i]);
  // Only a pool with few results, a global one say, is short of tasks after that.
  channel_block =
      min(channels, unit * even_piece(units, units / ceil_div(tasks_wanted, volume(tiles))));
  if (transposes) channel_block = min(channel_block, unit * max(1, most / volume(tile)));
  if (call.pass == PoolPass::kIm2col) channel_block = channels;
  channel_blocks = ceil_div(channels, channel_block);
}

}  // namespace gradops
