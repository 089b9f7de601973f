// What lies beyond the ends of an axis, as in numpy.pad.
#pragma once

#include "common/arithmetic.h"

namespace gradops {

// Exported programs hold these numbers.
enum class PaddingMode { kConstant = 0, kReflect = 1, kSymmetric = 2, kEdge = 3, kWrap = 4 };

// The cell that `position` copies, of an axis that is not empty. The mode is not kConstant.
GRADOPS_INLINE Index copied_cell(PaddingMode mode, Index position, Index size) {
  if (mode == PaddingMode::kEdge || size == 1) return clamp(position, 0, size - 1);
  if (mode == PaddingMode::kWrap) return modulo(position + size, size);
  // The mirror stands on the last cell, or just beyond it.
  const Index beyond = mode == PaddingMode::kSymmetric, period = 2 * (size - 1 + beyond);
  const Index place = modulo(position + period, period);
  return place < size ? place : period - beyond - place;
}

}  // namespace gradops
