// Stages a part of a view, so that a loop's body finds it in order.
#pragma once

#include "cpu/simd/copy.h"
#include "ops/loop/cpu/plan.h"

namespace gradops::GRADOPS_ISA {

// Copies these elements of the view to `to`, from its element `offset` on.
inline void copy_from_view(void* to, Index offset, const PlannedArray& view, void* const* buffers,
                           Range elements) {
  const Index bytes = view.type == LoopType::kBits32 ? 4 : view.type == LoopType::kBool ? 1 : 2;
  Index line = 0, start = 0;
  for (const Piece& piece : view.pieces) line += piece.width;
  const Index first_line = floor_div(elements.begin, line);
  for (const Piece& piece : view.pieces) {
    const auto* const source = static_cast<const std::uint8_t*>(buffers[piece.buffer]);
    Index at[kMostPieceAxes], from = piece.first, rest = first_line;
    for (Index axis = piece.axes - 1; axis >= 0; --axis) {
      at[axis] = axis > 0 ? take_coordinate(rest, piece.sizes[axis]) : rest;
      from += at[axis] * piece.steps[axis];
    }
    for (Index run = first_line * line + start; run < elements.end; run += line) {
      const Range own{max(run, elements.begin), min(run + piece.width, elements.end)};
      if (own.size() > 0) {
        copy_bits(static_cast<std::uint8_t*>(to) + (offset + own.begin - elements.begin) * bytes,
                  source + (from + own.begin - run) * bytes, own.size() * bytes);
      }
      Index axis = piece.axes - 1;
      for (; axis > 0 && ++at[axis] == piece.sizes[axis]; --axis) {
        from -= (at[axis] - 1) * piece.steps[axis], at[axis] = 0;
      }
      from += piece.steps[axis];
    }
    start += piece.width;
  }
}

}  // namespace gradops::GRADOPS_ISA
