// Plans and runs pools whose windows overlap a lot, one axis at a time.
#pragma once

#include "cpu/runtime/machine.h"
#include "cpu/runtime/parallel_for.h"
#include "ops/pool/call.h"

namespace gradops {

bool separable_wins(const PoolCall& call, const Machine& machine);
void run_separable(const PoolCall& call, const Machine& machine, const ThreadPool& pool);

}  // namespace gradops
