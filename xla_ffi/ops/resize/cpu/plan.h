// What the resize kernel is given.
#pragma once

#include "ops/resize/call.h"

namespace gradops {

struct ResizeTaps {
  const Index *starts, *counts;
  const Index* firsts;  // of each output's weights
  const void* weights;  // of the type of the sums
};

// Some outputs of some rows of one problem. Rows are counted through the depth and the batch.
struct ResizeTile {
  const ResizeCall& call;
  const ResizeTaps* taps;  // of each axis
  Index problem;
  Range rows, outputs, inputs;  // the inputs along the width that those outputs read
};

struct ResizeKernels {
  // The scratch holds the sums of one row's inputs, and a vector more.
  void (*resize)(const ResizeTile&, std::byte* scratch);
};

}  // namespace gradops
