// Unpooling on the CPU: moves elements to the places that their indices name, and back.
#pragma once

#include "cpu/machine.h"
#include "cpu/parallel_for.h"

namespace gradops {

struct UnpoolCall {
  Index problems, batch, pooled_pixels, spread_pixels, channels;
  Operand source, indices;
  Result result;
};

void run_unpool(const UnpoolCall& call, const Machine& machine, const ThreadPool& pool);
void run_unpool_grad(const UnpoolCall& call, const Machine& machine, const ThreadPool& pool);

}  // namespace gradops
