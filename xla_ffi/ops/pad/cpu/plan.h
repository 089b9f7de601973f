// Padding's kernels, each of which does some of its result's elements.
#pragma once

#include "ops/pad/call.h"

namespace gradops {

// Along one axis, a cell of the border and the cell that it repeats.
struct BorderCopy {
  Index input, output;
};

struct RepeatGradPlan {
  const RepeatGeometry& geometry;
  List<BorderCopy> copies[kMostAxes];  // by input
};

struct PadKernels {
  void (*pad)(const PadGeometry&, const void* x, const void* value, void* y, Range elements);
  void (*sum_border)(const PadGeometry&, const void* dy, void* sum, Range elements);
  void (*repeat)(const RepeatGeometry&, const void* x, void* y, Range elements);
  void (*sum_copies)(const RepeatGradPlan&, const void* dy, void* dx, Range elements);
};

}  // namespace gradops
