// Convolution on the CPU: chooses a kernel and runs it.
#pragma once

#include "cpu/machine.h"
#include "cpu/parallel_for.h"

namespace gradops {

struct ConvSummary {
  const char* kernel;
  Index tasks, scratch_bytes;
};

ConvSummary describe_conv(const ConvGeometry& geometry, ConvPass pass, const Machine& machine);

// The forward pass or the input gradient, from unpacked weights. Both return the kernel's name.
const char* run_conv(const ConvGeometry& geometry, ConvPass pass, const ConvArrays& arrays,
                     const Machine& machine, const ThreadPool& pool);
const char* run_weight_grad(const ConvGeometry& geometry, const WeightGradArrays& arrays,
                            const Machine& machine, const ThreadPool& pool);

}  // namespace gradops
