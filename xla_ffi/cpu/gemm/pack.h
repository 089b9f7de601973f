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

// One vector of columns whose rows are contiguous in the input. The next vector is `ahead`.
template <class E, class P>
void pack_transposed(const E* input, const Index* offsets, Index columns, Index rows, P* packed,
                     Index width, Index ahead) {
  for (Index row = 0; row < rows; row += kLanes<E>) {
    const Index count = min(kLanes<E>, rows - row);
    Vec<E> block[kLanes<E>];
    GRADOPS_UNROLL
    for (int i = 0; i < kLanes<E>; ++i) {
      if (i < columns) prefetch(address_of(input, offsets[i] + row + ahead));
      block[i] = i < columns ? load(input + offsets[i] + row, count) : Vec<E>{};
    }
    transpose<Sum<E>>(block);
    for (Index i = 0; i < count; ++i) store(packed + (row + i) * width, block[i]);
  }
}

// Some rows of one band: where they start in the input, and their place among a panel's rows.
template <class E>
struct BandRows {
  const E* from;
  Index first, count;
  GRADOPS_INLINE BandRows(const PackPlan& plan, const PackPlan::Part& part, const void* input,
                          Index band)
      : from(static_cast<const E*>(input) + plan.first + part.set * plan.set_step +
             plan.bands[band] * plan.band_step + part.rows.begin * plan.row_step),
        first(band * plan.packed_rows() + part.rows.begin),
        count(min(part.rows.end, plan.rows) - part.rows.begin) {}
};

// Columns that are neighbours in the input go row by row, in the order of memory.
template <class E, class P>
void pack_rows(const PackPlan& plan, const PackPlan::Part part, const void* input, P* packed) {
  constexpr Index kRowsAhead = 4;
  const Panels panels = plan.panels;
  const Index row_step = plan.row_step;
  for (Index band = part.bands.begin; band < part.bands.end; ++band) {
    const BandRows<E> rows(plan, part, input, band);
    for (Index row = 0; row < rows.count; ++row) {
      for (Index panel = part.panels.begin; panel < part.panels.end; ++panel) {
        const Range columns = panels.columns_of(panel);
        const Index width = round_up(columns.size(), kLanes<E>);
        const E* const from = rows.from + row * row_step + columns.begin;
        P* const to = packed + panels.offset(part.set, panel) + (rows.first + row) * width;
        for (Index i = 0; i < width; i += kLanes<E>) {
          prefetch(address_of(from, kRowsAhead * row_step + i));
          store(to + i, load(from + i, columns.size() - i));
        }
      }
    }
  }
}

// One panel, whose columns may lie anywhere.
template <class E, class P>
void pack_columns(const PackPlan& plan, const PackPlan::Part& part, const void* input, P* packed,
                  Range columns) {
  const Index count = columns.size(), width = round_up(count, kLanes<E>);
  Index offsets[kWidestPanel * kLanes<E>];
  Index period = columns.begin, column = take_coordinate(period, plan.period);
  for (Index i = 0; i < count; ++i) {
    offsets[i] = column * plan.column_step + period * plan.period_step;
    if (++column == plan.period) column = 0, ++period;
  }
  for (Index band = part.bands.begin; band < part.bands.end; ++band) {
    const BandRows<E> rows(plan, part, input, band);
    P* const to = packed + rows.first * width;
    if (plan.row_step > 1) {
      if (count < width) zero(to, rows.count * width);
      for (Index i = 0; i < count; ++i) {
        for (Index row = 0; row < rows.count; ++row) {
          store_one(to + row * width + i, load_one(rows.from + offsets[i] + row * plan.row_step));
        }
      }
    } else {
      for (Index i = 0; i < count; i += kLanes<E>) {
        pack_transposed(rows.from, offsets + i, count - i, rows.count, to + i, width,
                        kLanes<E> * plan.column_step);
      }
    }
  }
}

template <class E, class P>
void pack_b(const PackPlan& plan, const void* input, void* packed, Index task) {
  const Panels& panels = plan.panels;
  const PackPlan::Part part = plan.part_of(task);
  const bool contiguous = (plan.period == 1 || plan.column_step == 1) &&
                          (plan.period >= panels.columns || plan.period_step == plan.period);
  if (contiguous) pack_rows<E>(plan, part, input, static_cast<P*>(packed));
  for (Index panel = part.panels.begin; panel < part.panels.end; ++panel) {
    const Range columns = panels.columns_of(panel);
    const Index width = round_up(columns.size(), kLanes<E>);
    P* const to = static_cast<P*>(packed) + panels.offset(part.set, panel);
    if (!contiguous) pack_columns<E>(plan, part, input, to, columns);
    for (Index band = part.bands.begin; part.rows.end > plan.rows && band < part.bands.end; ++band)
      zero(to + (band * plan.packed_rows() + plan.rows) * width, plan.zero_rows * width);
  }
}

}  // namespace gradops::GRADOPS_ISA
