// The average of whole planes, which ends most channels-first networks, and its gradient.
#pragma once

#include "cpu/kernels/convert.h"
#include "cpu/pool_plans.h"

namespace gradops::GRADOPS_ISA {

// Each plane is summed in the lanes of a vector, and a transpose adds up those of several.
template <class E>
void average_planes(const PlaneAverage& average) {
  const Index cells = average.cells;
  for (Index first = 0; first < average.planes; first += kLanes<E>) {
    const Index count = min(kLanes<E>, average.planes - first);
    Vec<E> sums[kLanes<E>] = {};
    for (Index i = 0; i < count; ++i) {
      const E* const plane = static_cast<const E*>(average.source) + (first + i) * cells;
      Vec<E> sum{};
      for (Index cell = 0; cell < cells; cell += kLanes<E>) sum += load(plane + cell, cells - cell);
      sums[i] = sum;
    }
    transpose<Sum<E>>(sums);
    GRADOPS_UNROLL
    for (int i = 1; i < kLanes<E>; ++i) sums[0] += sums[i];
    store(static_cast<E*>(average.result) + first, sums[0] / static_cast<Sum<E>>(average.divisor),
          count);
  }
}

template <class E>
void spread_over_planes(const PlaneAverage& average) {
  for (Index i = 0; i < average.planes; ++i) {
    const Sum<E> share =
        load_one(static_cast<const E*>(average.source) + i) / static_cast<Sum<E>>(average.divisor);
    fill_with(static_cast<E*>(average.result) + i * average.cells, average.cells, share);
  }
}

}  // namespace gradops::GRADOPS_ISA
