// The pools and patches that need no spans.
#pragma once

#include "cpu/runtime/machine.h"
#include "cpu/runtime/parallel_for.h"
#include "ops/pool/call.h"
#include "ops/pool/cpu/plan.h"

namespace gradops {

bool averages_whole_images(const PoolCall& call, const Machine& machine);
void run_image_average(const PoolCall& call, const Machine& machine, const ThreadPool& pool);
void run_channels_first_patches(const PoolCall& call, const Machine& machine,
                                const ThreadPool& pool);

}  // namespace gradops
