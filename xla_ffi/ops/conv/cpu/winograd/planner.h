// Plans and runs Winograd's method.
#pragma once

#include <optional>

#include "cpu/runtime/parallel_for.h"
#include "ops/conv/cpu/planning.h"

namespace gradops {

bool can_use_winograd(const Layer& layer);
bool winograd_wins(const Layer& layer);
// Only a summary if there are several phases: the plan of the largest.
ConvTasks plan_winograd(const Layer& layer);
GradTasks plan_winograd_grad(const Layer& layer);

// A stride means nothing along an axis with a single window.
Window without_idle_strides(Window window);
// The first result of each phase. Only a strided input gradient has several.
std::vector<Extents> winograd_phases(const Layer& layer);
// Nothing for a phase with too few taps.
std::optional<ConvTasks> plan_winograd_phase(const Layer& layer, const Extents& phase);

// The method, and then the direct one for whatever results that left to it.
void run_guarded_winograd(const Layer& layer, const ConvArrays& arrays, const ThreadPool& pool);
// The method, and then the direct one for each problem whose result cannot be trusted.
void run_guarded_winograd_grad(const Layer& layer, const WeightGradArrays& arrays,
                               const ThreadPool& pool);

}  // namespace gradops
