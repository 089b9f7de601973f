// Column sums: the bias gradient, and the last step of every sliced sum.
#include <bit>

#include "cuda/indexing.h"
#include "cuda/launch.h"
#include "cuda/pack.h"
#include "cuda/split.h"

namespace gradops::cuda {
namespace {

constexpr Index kLongChain = 1024;  // packs that a block loads

// A block's threads form `lanes` columns of packs, and share the rows out among themselves.
template <class In, class E, class I, int V>
struct SumColumns {
  using Sums = Pack<Sum<E>, V>;
  static constexpr int kThreads = 256, kInFlight = 4;
  struct Shared {
    Sums sums[kThreads];
  };

  Input<In, I> source;
  I rows, slice_rows, columns;
  int lanes;  // a power of two
  Divider<I> column_blocks, slices;
  SliceOutput<E, I> result;

  GRADOPS_DEVICE void operator()(Index block, Shared& shared) const {
    const int thread = thread_index(), row_step = kThreads / lanes;
    I problem = static_cast<I>(block);
    const I column = (column_blocks.take(problem) * lanes + thread % lanes) * V;
    const I slice = slices.take(problem), end = smaller((slice + 1) * slice_rows, rows);
    Sums sums{};
    for (I first = slice * slice_rows + thread / lanes; column < columns && first < end;
         first += kInFlight * row_step) {
      Sums terms[kInFlight] = {};
      GRADOPS_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const I row = first + i * row_step;
        if (row < end) terms[i] = load<V>(source.of(problem) + (row * columns + column));
      }
      GRADOPS_UNROLL
      for (int i = 0; i < kInFlight; ++i) sums += terms[i];
    }
    for (int half = kThreads / 2; half >= lanes; half /= 2) {
      if (half <= thread && thread < 2 * half) shared.sums[thread] = sums;
      barrier();
      if (thread < half) sums += shared.sums[thread + half];
    }
    if (thread < lanes && column < columns) result.put(problem, slice, column, sums);
  }
};

template <class In, class E>
void sum_columns(const Operand& source, Index problems, Index rows, Index columns, Index slices,
                 void* result, const Device& device) {
  const Demands demands{1.0 * problems * (rows + slices) * columns,
                        {columns},
                        {source.data, result, device.workspace}};
  with_index_and_pack<In>(demands, [&]<class I, int V>() {
    Index lanes = min(std::bit_ceil(static_cast<std::uint64_t>(columns / V)), kWarp);
    // A few blocks would each wait on a long chain of loads, so they are made narrower.
    while (lanes > 2 && rows * lanes > kLongChain * slices &&
           problems * slices * ceil_div(columns / V, lanes) < kWantedBlocks / 4) {
      lanes /= 2;
    }
    const Index column_blocks = ceil_div(columns / V, lanes);
    const SumColumns<In, E, I, V> kernel{
        source,        I(rows), I(ceil_div(rows, slices)),        I(columns), int(lanes),
        column_blocks, slices,  {result, device, slices, columns}};
    launch(device, kernel, problems * slices * column_blocks);
  });
}

}  // namespace

void launch_add_slices(Index problems, Index slices, Index size, void* result,
                       const Device& device) {
  with_element(device.element, [&]<class E>() {
    sum_columns<Sum<E>, E>({device.workspace, slices * size}, problems, slices, size, 1, result,
                           device);
  });
}

void launch_sum_rows(const Operand& source, Index problems, Index rows, Index columns, Index slices,
                     void* result, const Device& device) {
  with_element(device.element, [&]<class E>() {
    sum_columns<E, E>(source, problems, rows, columns, slices, result, device);
  });
}

}  // namespace gradops::cuda
