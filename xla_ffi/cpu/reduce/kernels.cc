// Column sums: the bias gradient, and the last step of a sliced weight gradient.
#include "cpu/reduce/plan.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/define_kernels.h"
#include "cpu/simd/long_sum.h"

namespace gradops::GRADOPS_ISA {

// Channels-first, a column has a run of elements in each row.
template <class In, class Out>
void sum_planes(const ColumnSum& sum) {
  constexpr Index kStep = 4 * kLanes<In>, kBlock = kSumBlock * kStep;
  for (Index column = sum.columns.begin; column < sum.columns.end; ++column) {
    LongSum<In> total{};
    for (Index row = 0; row < sum.rows; ++row) {
      const In* const from =
          static_cast<const In*>(sum.source) + row * sum.row_step + column * sum.plane;
      for (Index i = 0; i < sum.plane;) {
        const Index end = min(i + kBlock, sum.plane);
        Vec<In> parts[4] = {};
        for (; i + kStep <= end; i += kStep) {
          GRADOPS_UNROLL
          for (int v = 0; v < 4; ++v) parts[v] += load(from + i + v * kLanes<In>);
        }
        for (; i < end; i += kLanes<In>) parts[0] += load(from + i, end - i);
        total.add((parts[0] + parts[1]) + (parts[2] + parts[3]));
      }
    }
    store_one(static_cast<Out*>(sum.result) + column, sum_lanes(total.rounded()));
  }
}

template <class In, class Out>
void sum_columns(const ColumnSum& sum) {
  if (sum.plane != 1) return sum_planes<In, Out>(sum);
  // Rows go in blocks, which keeps the reads close together and the rounding error small.
  constexpr Index kRowBlock = 2 * kSumBlock, kVectors = 64, kCount = kLanes<In>;
  for (Index first = sum.columns.begin; first < sum.columns.end; first += kVectors * kCount) {
    const Index columns = min(sum.columns.end - first, kVectors * kCount);
    LongSum<In> totals[kVectors];
    for (Index c = 0; c < columns; c += kCount) totals[c / kCount].clear();
    for (Index row = 0; row < sum.rows; row += kRowBlock) {
      const Index rows = min(kRowBlock, sum.rows - row);
      for (Index c = 0; c < columns; c += kCount) {
        const In* from = static_cast<const In*>(sum.source) + row * sum.row_step + first + c;
        Vec<In> block{};
        for (Index r = 0; r < rows; ++r) block += load(from + r * sum.row_step, columns - c);
        totals[c / kCount].add(block);
      }
    }
    for (Index c = 0; c < columns; c += kCount) {
      store(static_cast<Out*>(sum.result) + first + c, totals[c / kCount].rounded(), columns - c);
    }
  }
}

template <class E>
constexpr SumKernels kSumKernels = {sum_columns<E, E>, sum_columns<E, Sum<E>>,
                                    sum_columns<Sum<E>, E>};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(SumKernels, kSumKernels)
