// Column sums: the bias gradient, and the last step of a sliced weight gradient.
#pragma once

#include "cpu/conv_plans.h"
#include "cpu/kernels/convert.h"

namespace gradops::GRADOPS_ISA {

template <class In, class Out>
void sum_columns(const ColumnSum& sum) {
  // Rows go in blocks, which keeps the reads close together and the rounding error small.
  constexpr Index kRowBlock = 64, kVectors = 64, kCount = kLanes<In>;
  for (Index first = sum.columns.begin; first < sum.columns.end; first += kVectors * kCount) {
    const Index columns = min(sum.columns.end - first, kVectors * kCount);
    Vec<In> totals[kVectors];
    for (Index c = 0; c < columns; c += kCount) totals[c / kCount] = Vec<In>{};
    for (Index row = 0; row < sum.rows; row += kRowBlock) {
      const Index rows = min(kRowBlock, sum.rows - row);
      for (Index c = 0; c < columns; c += kCount) {
        const In* from = static_cast<const In*>(sum.source) + row * sum.row_step + first + c;
        Vec<In> block{};
        for (Index r = 0; r < rows; ++r) block += load(from + r * sum.row_step, columns - c);
        totals[c / kCount] += block;
      }
    }
    for (Index c = 0; c < columns; c += kCount) {
      store(static_cast<Out*>(sum.result) + first + c, totals[c / kCount], columns - c);
    }
  }
}

}  // namespace gradops::GRADOPS_ISA
