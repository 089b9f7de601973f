// A checked call of a resize. Along each axis, an output is a weighted sum of a run of inputs. The
// gradient has that form too, so it is the same call with other weights.
//
// The attributes list the outputs of each axis in turn: `starts` and `counts` give their runs, and
// `weights` has each run's, as the bits of float64.
#pragma once

#include "common/arrays.h"

namespace gradops {

inline constexpr int kResizeAxes = 3;

// An axis that the call lacks has one input, which it copies.
struct ResizeAxis {
  Index inputs;
  Shape starts, counts, weights;
};

struct ResizeCall {
  Index problems, batch, channels;
  ResizeAxis axes[kResizeAxes];
  Operand x;
  Result y;
};

}  // namespace gradops
