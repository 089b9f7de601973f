// Plans and runs pools whose windows overlap a lot, one axis at a time.
#pragma once

#include "cpu/runtime/estimate.h"
#include "cpu/runtime/machine.h"
#include "cpu/runtime/parallel_for.h"
#include "ops/pool/call.h"

namespace gradops {

// What reducing each window by itself would take.
double direct_cycles(const PoolCall& call, const Machine& machine);
bool separable_wins(const PoolCall& call, const Machine& machine);
// `work` has the call's bytes.
Estimate estimate_separable(const PoolCall& call, Work work, const Machine& machine);
void run_separable(const PoolCall& call, const Machine& machine, const ThreadPool& pool);

}  // namespace gradops
