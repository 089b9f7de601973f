// The generic packers, from the input type E to the packed type P.
#pragma once

#include "cpu/gemm/microkernel.h"
#include "cpu/simd/matrix.h"

namespace gradops::GRADOPS_ISA {

template <class E, class P>
void pack_a(void* to, Index pitch, const void* from, Index row_step, Index term_step, Index rows,
            Index terms) {
  copy_to_rows(static_cast<P*>(to), pitch,
               Matrix<const E>{static_cast<const E*>(from), row_step, term_step}, rows, terms);
}

// One vector of columns whose rows are contiguous in the input.
template <class E, class P>
void pack_transposed(const E* input, const Index* offsets, Index columns, Index rows, P* packed,
                     Index width) {
  for (Index row = 0; row < rows; row += kLanes<E>) {
    const Index count = min(kLanes<E>, rows - row);
    Vec<E> block[kLanes<E>];
    GRADOPS_UNROLL
    for (int i = 0; i < kLanes<E>; ++i) {
      block[i] = i < columns ? load(input + offsets[i] + row, count) : Vec<E>{};
    }
    transpose<Sum<E>>(block);
    for (Index i = 0; i < count; ++i) store(packed + (row + i) * width, block[i]);
  }
}

template <class E, class P>
void pack_b(const PackPlan& plan, const void* input, void* packed, Index task) {
  const Panels& panels = plan.panels;
  const Index panel = take_coordinate(task, panels.count), set = take_coordinate(task, panels.sets);
  const Range bands = piece(task, plan.band_block, plan.bands.size);
  const Range columns = panels.columns_of(panel);
  const Index count = columns.size(), width = round_up(count, kLanes<E>);

  Index offsets[kWidestPanel * kLanes<E>];
  Index period = columns.begin, column = take_coordinate(period, plan.period);
  bool contiguous = true;
  for (Index i = 0; i < count; ++i) {
    offsets[i] =
        plan.first + set * plan.set_step + column * plan.column_step + period * plan.period_step;
    contiguous &= offsets[i] == offsets[0] + i;
    if (++column == plan.period) column = 0, ++period;
  }

  for (Index band = bands.begin; band < bands.end; ++band) {
    const E* from = static_cast<const E*>(input) + plan.bands[band] * plan.band_step;
    P* to = static_cast<P*>(packed) + panels.offset(set, panel) + band * plan.packed_rows() * width;
    if (plan.zero_rows > 0) zero(to + plan.rows * width, plan.zero_rows * width);
    if (contiguous) {
      for (Index row = 0; row < plan.rows; ++row) {
        convert_padded(to + row * width, from + row * plan.row_step + offsets[0], count);
      }
    } else if (plan.row_step > 1) {
      if (count < width) zero(to, plan.rows * width);
      for (Index i = 0; i < count; ++i) {
        for (Index row = 0; row < plan.rows; ++row) {
          store_one(to + row * width + i, load_one(from + offsets[i] + row * plan.row_step));
        }
      }
    } else {
      for (Index i = 0; i < count; i += kLanes<E>) {
        pack_transposed(from, offsets + i, count - i, plan.rows, to + i, width);
      }
    }
  }
}

}  // namespace gradops::GRADOPS_ISA
