// Padding with copies of the array's own cells, and its gradient.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/simd/copy.h"
#include "ops/pad/cpu/plan.h"

namespace gradops::GRADOPS_ISA {

// Calls for_each_row_part with a last axis of elements rather than cells.
template <class Visit>
GRADOPS_INLINE void for_each_cell_row(const CopyPadGeometry& geometry, const Index* cells,
                                      Range elements, Visit visit) {
  Index sizes[kMostAxes];
  for (int i = 0; i < geometry.rank; ++i) sizes[i] = cells[i];
  sizes[geometry.rank - 1] *= geometry.cell;
  for_each_row_part<kMostAxes>(sizes, geometry.rank, elements, visit);
}

template <class B>
void pad_with_copies(const CopyPadGeometry& geometry, const void* x, void* y, Range elements) {
  const int last = geometry.rank - 1;
  const Index cell = geometry.cell, low = geometry.low[last], width = geometry.input[last];
  for_each_cell_row(
      geometry, geometry.output, elements, [&](const Index* at, Range columns, Index row) {
        Index source = 0;
        for (int i = 0; i < last; ++i) {
          source = source * geometry.input[i] +
                   copied_cell(geometry.mode, at[i] - geometry.low[i], geometry.input[i]);
        }
        const B* const from = static_cast<const B*>(x) + source * width * cell;
        for (Index column = columns.begin, end; column < columns.end; column = end) {
          Index position = column;
          const Index within = take_coordinate(position, cell);
          const bool inside = low <= position && position < low + width;
          end = min(columns.end, (inside ? low + width : position + 1) * cell);
          copy_bits(static_cast<B*>(y) + row + column,
                    from + copied_cell(geometry.mode, position - low, width) * cell + within,
                    end - column);
        }
      });
}

// Gathers, for some elements of one row of dx, all their copies in dy. It sums in float64, since
// a cell at the edge may have millions.
template <class E>
class CopySum {
 public:
  static constexpr Index kMostElements = 1024;

  CopySum(const CopySumPlan& plan, const E* dy, const Index* at, Range columns)
      : plan_(plan), geometry_(plan.geometry), dy_(dy), at_(at), columns_(columns) {
    zero(sums_, round_up(columns.size(), kCount) + kCount);
    add_rows(0, 0);
  }

  void write(E* row) const {
    for (Index i = 0; i < columns_.size(); i += kCount) {
      const auto& sum = *reinterpret_cast<const Unaligned<Doubles>*>(sums_ + i);
      store(row + (columns_.begin + i), __builtin_convertvector(sum.lanes, Vec<E>),
            columns_.size() - i);
    }
  }

 private:
  static constexpr Index kCount = kLanes<E>;
  using Doubles = Lanes<double, kCount>;

  // Calls visit(copy) for the border's copies of these cells along an axis.
  template <class Visit>
  GRADOPS_INLINE void for_each_copy(int axis, Range cells, Visit visit) const {
    const List<BorderCopy> copies = plan_.copies[axis];
    Index begin = 0;
    for (Index end = copies.size; begin < end;) {
      const Index middle = (begin + end) / 2;
      copies[middle].input < cells.begin ? begin = middle + 1 : end = middle;
    }
    for (; begin < copies.size && copies[begin].input < cells.end; ++begin) visit(copies[begin]);
  }

  void add_rows(int axis, Index row) {
    const Index outputs = geometry_.output[axis], low = geometry_.low[axis];
    row *= outputs;
    if (axis + 1 < geometry_.rank) {
      const Index own = at_[axis] + low;
      if (0 <= own && own < outputs) add_rows(axis + 1, row + own);
      for_each_copy(axis, {at_[axis], at_[axis] + 1},
                    [&](BorderCopy copy) { add_rows(axis + 1, row + copy.output); });
      return;
    }
    const Index cell = geometry_.cell;
    add(row * cell, -low * cell, outputs * cell);
    for_each_copy(
        axis, {floor_div(columns_.begin, cell), ceil_div(columns_.end, cell)},
        [&](BorderCopy copy) { add((row + copy.output) * cell, copy.input * cell, cell); });
  }

  // Adds `count` elements of dy, from `first` on, to the columns from `column` on.
  GRADOPS_INLINE void add(Index first, Index column, Index count) {
    const Index end = min(column + count, columns_.end);
    for (Index i = max(column, columns_.begin); i < end; i += kCount) {
      auto& sum = *reinterpret_cast<Unaligned<Doubles>*>(sums_ + (i - columns_.begin));
      sum.lanes += __builtin_convertvector(load(dy_ + (first + i - column), end - i), Doubles);
    }
  }

  const CopySumPlan& plan_;
  const CopyPadGeometry& geometry_;
  const E* const dy_;
  const Index* const at_;
  const Range columns_;
  alignas(64) double sums_[kMostElements + kCount];
};

template <class E>
void sum_copies(const CopySumPlan& plan, const void* dy, void* dx, Range elements) {
  for_each_cell_row(
      plan.geometry, plan.geometry.input, elements, [&](const Index* at, Range columns, Index row) {
        for (Index first = columns.begin; first < columns.end; first += CopySum<E>::kMostElements) {
          const Range block{first, min(first + CopySum<E>::kMostElements, columns.end)};
          CopySum<E>(plan, static_cast<const E*>(dy), at, block).write(static_cast<E*>(dx) + row);
        }
      });
}

}  // namespace gradops::GRADOPS_ISA
