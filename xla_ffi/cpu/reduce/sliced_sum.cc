#include "cpu/reduce/sliced_sum.h"

#include "cpu/reduce/plan.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/slices.h"

namespace gradops {
namespace {

constexpr Index kColumnBlock = 1024;

// Sums each of `slices` runs of a problem's rows into a row of the result.
struct SlicedSum {
  SumKernels::Kernel kernel;
  Operand source;
  Index source_bytes;
  void* result;
  Index result_bytes;
  Index problems, slices, rows, columns, plane = 1;

  void run(const Machine& machine, const ThreadPool& pool) const {
    const Index block = ceil_div(kColumnBlock, max(plane, 1)), blocks = ceil_div(columns, block);
    const Index workers = machine.for_moving(1.0 * problems * rows * columns * plane).threads;
    parallel_for(pool, workers, problems * slices * blocks, [&](Index task, Index) {
      const Range own_columns = piece(take_coordinate(task, blocks), block, columns);
      void* const row = advance(result, task * columns * result_bytes);
      const Range own_rows = Slices{slices, rows}.tiles_of(take_coordinate(task, slices));
      const Index first = task * source.problem_step + own_rows.begin * columns * plane;
      kernel({advance(source.data, first * source_bytes), row, own_rows.size(), columns * plane,
              own_columns, plane});
    });
  }
};

}  // namespace

void add_slices(const void* partial, Index problems, Index slices, Index size, void* result,
                const Machine& machine, const ThreadPool& pool) {
  SlicedSum{.kernel = machine.kernels<SumKernels>().from_sums,
            .source = {partial, slices * size},
            .source_bytes = sum_bytes(machine.element),
            .result = result,
            .result_bytes = element_bytes(machine.element),
            .problems = problems,
            .slices = 1,
            .rows = slices,
            .columns = size}
      .run(machine, pool);
}

void sum_rows(const RowSum& sum, const Machine& machine, const ThreadPool& pool) {
  const auto& [source, result, problems, given_rows, columns, plane] = sum;
  if (problems == 0 || columns == 0) return;
  // An empty array may have any number of rows.
  const Index rows = plane == 0 ? 0 : given_rows;
  constexpr Index kLeastSliceRows = 256;
  const Index affordable = min(kPartialSumBytes / machine.bytes_of_sums(columns), kMostSlices);
  const Index slices = max(1, min(affordable / problems, rows / kLeastSliceRows));
  const bool sliced = slices > 1;
  const Scratch scratch(sliced ? machine.bytes_of_sums(problems * slices * columns) : 0, 0, 0);
  const auto& kernels = machine.kernels<SumKernels>();
  SlicedSum{.kernel = sliced ? kernels.to_sums : kernels.whole,
            .source = source,
            .source_bytes = element_bytes(machine.element),
            .result = sliced ? scratch.shared() : result,
            .result_bytes = sliced ? sum_bytes(machine.element) : element_bytes(machine.element),
            .problems = problems,
            .slices = slices,
            .rows = rows,
            .columns = columns,
            .plane = plane}
      .run(machine, pool);
  if (sliced) add_slices(scratch.shared(), problems, slices, columns, result, machine, pool);
}

}  // namespace gradops
