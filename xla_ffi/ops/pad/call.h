// A checked call of padding, or of one of its gradients.
#pragma once

#include "common/arrays.h"
#include "common/padding_mode.h"

namespace gradops {

// Output i of an axis is input i - low, where that exists. Axes without padding merge into the one
// before.
struct PadGeometry {
  int rank;
  Index input[kMostAxes], output[kMostAxes], low[kMostAxes];
  Index outputs;
};

struct PadCall {
  PadGeometry geometry;
  Index problems;
  Operand x, value;
  Result y;
};

// For each problem, the sum of dy over the elements that padding added.
struct BorderSumCall {
  PadGeometry geometry;
  Index problems;
  Operand dy;
  void* result;
};

// Output i of an axis is the input that i - low copies. Neighbouring axes without padding merge,
// and those at the end make a `cell` of elements that stay together.
struct CopyPadGeometry {
  PaddingMode mode;
  int rank;
  Index input[kMostAxes], output[kMostAxes], low[kMostAxes];
  Index cell, inputs, outputs;
};

// From x to y, or for the gradient from dy to dx.
struct CopyPadCall {
  CopyPadGeometry geometry;
  bool is_gradient;
  Index problems;
  Operand source;
  Result result;
};

}  // namespace gradops
