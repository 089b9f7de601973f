#include "cpu/sums.h"

#include "cpu/run.h"

namespace gradops {
namespace {

constexpr Index kColumnBlock = 1024;

// Sums each of `slices` runs of a problem's rows into a row of the result.
struct SlicedSum {
  SumKernel kernel;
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
  SlicedSum{.kernel = machine.kernels().sum_columns.from_sums,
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

const char* run(const BiasGradCall& call, const Machine& machine, const ThreadPool& pool) {
  const auto& [problems, pixels, channels, dy, result, plane] = call;
  if (problems == 0 || channels == 0) return "bias";
  constexpr Index kLeastSliceRows = 256;
  const Index affordable = min(kPartialSumBytes / machine.bytes_of_sums(channels), kMostSlices);
  const Index slices = max(1, min(affordable / problems, pixels / kLeastSliceRows));
  const bool sliced = slices > 1;
  const Scratch scratch(sliced ? machine.bytes_of_sums(problems * slices * channels) : 0, 0, 0);
  const auto& kernels = machine.kernels().sum_columns;
  SlicedSum{.kernel = sliced ? kernels.to_sums : kernels.whole,
            .source = dy,
            .source_bytes = element_bytes(machine.element),
            .result = sliced ? scratch.shared() : result,
            .result_bytes = sliced ? sum_bytes(machine.element) : element_bytes(machine.element),
            .problems = problems,
            .slices = slices,
            .rows = pixels,
            .columns = channels,
            .plane = plane}
      .run(machine, pool);
  if (sliced) add_slices(scratch.shared(), problems, slices, channels, result, machine, pool);
  return "bias";
}

}  // namespace gradops
