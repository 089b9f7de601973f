// Kernels multiply the zeros round an image, which is harmless until the other factor is an inf or
// a NaN. These find such calls cheaply, and compute them again without those zeros.
#pragma once

#include "cpu/runtime/machine.h"
#include "cpu/runtime/parallel_for.h"
#include "ops/conv/call.h"

namespace gradops {

// For a finished input gradient. Only strided, ungrouped ones are made again: in the others, XLA
// multiplies the same zeros.
void repair_non_finite(const ConvCall& call, const Machine& machine, const ThreadPool& pool);

// For a finished weight gradient. Its finite values keep their bits.
void repair_non_finite(const WeightGradCall& call, const Machine& machine, const ThreadPool& pool);

}  // namespace gradops
