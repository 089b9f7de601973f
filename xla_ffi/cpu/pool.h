// Pools, and channels-last patches, on the CPU: cuts them into tiles and runs the kernels.
#pragma once

#include "cpu/machine.h"
#include "cpu/parallel_for.h"

namespace gradops {

enum class PoolPass {
  kMax,
  kGatherWinners,
  kScatterWinners,
  kAverage,
  kAverageGrad,
  kIm2col,
  kCol2im
};

// Whether the result is shaped like the pool's input.
inline bool is_backward(PoolPass pass) {
  return pass == PoolPass::kScatterWinners || pass == PoolPass::kAverageGrad ||
         pass == PoolPass::kCol2im;
}

struct PoolCall {
  PoolPass pass;
  PoolGeometry geometry;
  Index problems;
  Operand source;
  Result result;
  Result winners = {};  // written by kMax alone
  Index winner_bytes = 0;
  bool count_padding = false;
  double divisor = 0;  // zero: the number of cells
};

void run_pool(const PoolCall& call, const Machine& machine, const ThreadPool& pool);

}  // namespace gradops
