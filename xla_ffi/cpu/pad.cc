#include "cpu/pad.h"

#include "cpu/sums.h"

namespace gradops {

void run_pad(const PadGeometry& geometry, Index problems, const Operand& x, const Operand& value,
             const Result& y, const Machine& host, const ThreadPool& pool) {
  const Machine machine = host.for_moving(2.0 * problems * geometry.outputs);
  const Index bytes = element_bytes(machine.element);
  const Index block = kStreamTileBytes / bytes, blocks = ceil_div(geometry.outputs, block);
  parallel_for(pool, machine.threads, problems * blocks, [&](Index task, Index) {
    const Range own = piece(take_coordinate(task, blocks), block, geometry.outputs);
    machine.kernels().pad(geometry, advance(x.data, task * x.problem_step * bytes),
                          advance(value.data, task * value.problem_step * bytes),
                          advance(y.data, task * y.problem_step * bytes), own);
  });
}

void run_border_sum(const PadGeometry& geometry, Index problems, const Operand& dy, void* result,
                    const Machine& host, const ThreadPool& pool) {
  if (problems == 0) return;
  const Machine machine = host.for_moving(1.0 * problems * geometry.outputs);
  const Index bytes = element_bytes(machine.element);
  const Index worthwhile = geometry.outputs * bytes / kStreamTileBytes;
  const Slices slices{max(1, min(kMostSlices / problems, worthwhile)), geometry.outputs};
  const Scratch scratch(machine.bytes_of_sums(problems * slices.count), 0, 0);
  parallel_for(pool, machine.threads, problems * slices.count, [&](Index task, Index) {
    void* const sum = scratch.shared() + machine.bytes_of_sums(task);
    const Range own = slices.tiles_of(take_coordinate(task, slices.count));
    machine.kernels().sum_border(geometry, advance(dy.data, task * dy.problem_step * bytes), sum,
                                 own);
  });
  add_slices(scratch.shared(), problems, slices.count, 1, result, machine, pool);
}

}  // namespace gradops
