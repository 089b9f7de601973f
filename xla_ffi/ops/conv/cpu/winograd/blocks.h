// Cuts Winograd's products into blocks for many threads. None of this changes the order of a sum.
//
// A smaller block transforms the same values more often. Unless the threads first transform them
// once, for all tasks to share: that costs a trip through the outer caches instead.
#pragma once

#include "cpu/runtime/machine.h"
#include "ops/conv/cpu/winograd/plan.h"

namespace gradops {

// The smallest multiple of `unit` that cuts `total` into as few pieces as `most` would.
Index even_block(Index total, Index most, Index unit);
void count_blocks(WinogradPlan& plan);

// These shrink the blocks that suit one thread to those with which all would finish soonest.
void spread_over_threads(WinogradPlan& plan, Index problems, const Machine& machine);
void spread_grad_over_threads(WinogradPlan& plan, Index problems, const Machine& machine);

}  // namespace gradops
