// Padding's kernels, each of which does some of its result's elements.
#pragma once

#include "ops/pad/call.h"

namespace gradops {

// Along one axis, a cell of the border and the cell that it copies.
struct BorderCopy {
  Index input, output;
};

struct CopySumPlan {
  const CopyPadGeometry& geometry;
  List<BorderCopy> copies[kMostAxes];  // by input
};

struct PadKernels {
  void (*pad)(const PadGeometry&, const void* x, const void* value, void* y, Range elements);
  void (*sum_border)(const PadGeometry&, const void* dy, void* sum, Range elements);
  void (*pad_with_copies)(const CopyPadGeometry&, const void* x, void* y, Range elements);
  void (*sum_copies)(const CopySumPlan&, const void* dy, void* dx, Range elements);
};

}  // namespace gradops
