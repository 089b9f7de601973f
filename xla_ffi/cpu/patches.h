// im2col and col2im on the CPU.
#pragma once

#include "cpu/pool.h"

namespace gradops {

// The pass is kIm2col or kCol2im.
void run_patches(const PoolCall& call, bool channels_first, const Machine& machine,
                 const ThreadPool& pool);

}  // namespace gradops
