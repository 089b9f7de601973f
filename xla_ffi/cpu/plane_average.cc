// Average pools of one channel whose only window is the whole image.
#include "cpu/run.h"

namespace gradops {

bool averages_whole_planes(const PoolCall& call, const Machine& machine) {
  if (call.pass != PoolPass::kAverage && call.pass != PoolPass::kAverageGrad) return false;
  const Window& window = call.geometry.window;
  for (int i = 1; i < kAxes; ++i) {
    const Axis& axis = window.axes[i];
    const bool covers =
        axis.window == axis.input && axis.dilation == 1 && axis.low == 0 && axis.high >= 0;
    if (axis.output != 1 || axis.input == 0 || !(covers || call.geometry.adaptive)) return false;
  }
  // Larger planes are summed in blocks.
  return call.geometry.channels == 1 &&
         window.inputs() <= window.outputs() * kLargeWindow * machine.lanes();
}

void run_plane_average(const PoolCall& call, const Machine& machine, const ThreadPool& pool) {
  const Window& window = call.geometry.window;
  const Index planes = window.outputs(), cells = window.inputs() / planes;
  const Index bytes = element_bytes(machine.element);
  const Index block = round_up(ceil_div(kStreamTileBytes, cells * bytes), machine.lanes()),
              blocks = ceil_div(planes, block);
  const bool backward = is_backward(call.pass);
  const auto kernel =
      backward ? machine.kernels().spread_over_planes : machine.kernels().average_planes;
  const Index workers = machine.for_moving(1.0 * call.problems * window.inputs()).threads;
  parallel_for(pool, workers, call.problems * blocks, [&](Index task, Index) {
    const Range own = piece(take_coordinate(task, blocks), block, planes);
    const Index source = task * call.source.problem_step + own.begin * (backward ? 1 : cells);
    const Index result = task * call.result.problem_step + own.begin * (backward ? cells : 1);
    kernel({advance(call.source.data, source * bytes), advance(call.result.data, result * bytes),
            own.size(), cells, call.divisor != 0 ? call.divisor : cells});
  });
}

}  // namespace gradops
