// Sums over rows, in an order that depends on the shape alone.
#pragma once

#include "cpu/machine.h"
#include "cpu/parallel_for.h"

namespace gradops {

// (problems, slices, size) partial sums -> (problems, size) elements.
void add_slices(const void* partial, Index problems, Index slices, Index size, void* result,
                const Machine& machine, const ThreadPool& pool);

}  // namespace gradops
