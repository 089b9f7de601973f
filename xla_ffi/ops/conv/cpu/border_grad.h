// The input gradient of a layer whose padding copies cells of x. It is that of the layer padded
// with zeros, plus the gradient of each padding cell, added to the cell that it copies.
#pragma once

#include "cpu/runtime/machine.h"
#include "cpu/runtime/parallel_for.h"
#include "ops/conv/call.h"

namespace gradops {

// Runs an input gradient with zero padding.
using RunPlain = std::function<void(const ConvCall&, const Machine&)>;

// `by_winograd` says whether the layer gets that method when it is padded with zeros.
void run_with_border(const ConvCall& call, bool by_winograd, const Machine& machine,
                     const ThreadPool& pool, const RunPlain& run_plain);

ConvCall with_zero_padding(ConvCall call);

}  // namespace gradops
