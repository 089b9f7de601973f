// Rearranges weights into panels of the sum type.
#pragma once

#include "cpu/conv_plans.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/turns.h"

namespace gradops::GRADOPS_ISA {

// One vector of columns whose rows are contiguous in the weights.
template <class E>
void pack_transposed(const E* weights, const Index* offsets, Index columns, Index rows,
                     Sum<E>* packed, Index width) {
  for (Index row = 0; row < rows; row += kLanes<E>) {
    const Index count = min(kLanes<E>, rows - row);
    Vec<E> block[kLanes<E>];
    GRADOPS_UNROLL
    for (int i = 0; i < kLanes<E>; ++i) {
      block[i] = i < columns ? load(weights + offsets[i] + row, count) : Vec<E>{};
    }
    transpose<Sum<E>>(block);
    for (Index i = 0; i < count; ++i) store(packed + (row + i) * width, block[i]);
  }
}

template <class E>
void pack(const PackPlan& plan, const void* weights, void* packed, Index task) {
  const Panels& panels = plan.panels;
  const Index panel = take_coordinate(task, panels.count), set = take_coordinate(task, panels.sets);
  const Range taps = piece(task, plan.tap_block, plan.taps.size);
  const Range columns = panels.columns_of(panel);
  const Index count = columns.size(), width = round_up(count, kLanes<E>);

  Index offsets[kPanelVectors * kLanes<E>];
  Index period = columns.begin, column = take_coordinate(period, plan.period);
  bool contiguous = true;
  for (Index i = 0; i < count; ++i) {
    offsets[i] =
        plan.first + set * plan.set_step + column * plan.column_step + period * plan.period_step;
    contiguous &= offsets[i] == offsets[0] + i;
    if (++column == plan.period) column = 0, ++period;
  }

  for (Index tap = taps.begin; tap < taps.end; ++tap) {
    const E* from = static_cast<const E*>(weights) + plan.taps[tap] * plan.tap_step;
    Sum<E>* to = static_cast<Sum<E>*>(packed) + panels.offset(set, panel) + tap * plan.rows * width;
    if (contiguous) {
      for (Index row = 0; row < plan.rows; ++row) {
        convert_padded(to + row * width, from + row * plan.row_step + offsets[0], count);
      }
    } else if (plan.row_step > 1) {
      if (count < width) zero(to, plan.rows * width);
      for (Index i = 0; i < count; ++i) {
        for (Index row = 0; row < plan.rows; ++row) {
          to[row * width + i] = load_one(from + offsets[i] + row * plan.row_step);
        }
      }
    } else {
      for (Index i = 0; i < count; i += kLanes<E>) {
        pack_transposed(from, offsets + i, count - i, plan.rows, to + i, width);
      }
    }
  }
  if (plan.in_turns) {
    reorder_turns(
        static_cast<Sum<E>*>(packed) + panels.offset(set, panel) + taps.begin * plan.rows * width,
        taps.size(), plan.rows, false);
  }
}

}  // namespace gradops::GRADOPS_ISA
