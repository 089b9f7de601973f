// The CPU backend. Each function returns the name of the kernel that it ran.
#pragma once

#include "common/operations.h"
#include "cpu/machine.h"
#include "cpu/parallel_for.h"

namespace gradops {

const char* run(const ConvCall& call, const Machine& machine, const ThreadPool& pool);
const char* run(const WeightGradCall& call, const Machine& machine, const ThreadPool& pool);
const char* run(const BiasGradCall& call, const Machine& machine, const ThreadPool& pool);
const char* run(const PoolCall& call, const Machine& machine, const ThreadPool& pool);
const char* run(const UnpoolCall& call, const Machine& machine, const ThreadPool& pool);
const char* run(const PadCall& call, const Machine& machine, const ThreadPool& pool);
const char* run(const BorderSumCall& call, const Machine& machine, const ThreadPool& pool);

inline const char* run_on_cpu(const Operation& operation, const Machine& machine,
                              const ThreadPool& pool) {
  return std::visit([&](const auto& call) { return run(call, machine, pool); }, operation);
}

// The channels-first parts of run(PoolCall).
bool averages_whole_planes(const PoolCall& call, const Machine& machine);
void run_plane_average(const PoolCall& call, const Machine& machine, const ThreadPool& pool);
void run_planar_patches(const PoolCall& call, const Machine& machine, const ThreadPool& pool);

}  // namespace gradops
