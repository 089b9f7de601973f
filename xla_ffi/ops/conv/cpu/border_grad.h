// The input gradient of a layer whose padding repeats cells of x. It is that of the layer padded
// with zeros, plus the gradient of each padding cell, added to the cell that it repeats.
#pragma once

#include "cpu/runtime/machine.h"
#include "cpu/runtime/parallel_for.h"
#include "ops/conv/call.h"

namespace gradops {

// `run_plain` runs an input gradient with zero padding.
void add_border_gradients(const ConvCall& call, const Machine& machine, const ThreadPool& pool,
                          const std::function<void(const ConvCall&)>& run_plain);

ConvCall with_zero_padding(ConvCall call);

}  // namespace gradops
