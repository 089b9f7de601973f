// Padding and cropping on the CPU.
#pragma once

#include "cpu/machine.h"
#include "cpu/parallel_for.h"

namespace gradops {

void run_pad(const PadGeometry& geometry, Index problems, const Operand& x, const Operand& value,
             const Result& y, const Machine& machine, const ThreadPool& pool);

// For each problem, the sum of dy over the elements that padding added.
void run_border_sum(const PadGeometry& geometry, Index problems, const Operand& dy, void* result,
                    const Machine& machine, const ThreadPool& pool);

}  // namespace gradops
