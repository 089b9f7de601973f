// Plans the depthwise kernels, which can serve any grouped layer.
#pragma once

#include "ops/conv/cpu/depthwise/plan.h"
#include "ops/conv/cpu/planning.h"

namespace gradops {

// Whether a vector holds whole groups with as many results as sources.
bool holds_square_groups(const Layer& layer);
// Whether memory, rather than arithmetic, sets a depthwise layer's speed.
bool is_memory_bound(const Layer& layer);
// Whether staging permutations of a grouped layer costs less than the dense kernel's empty lanes.
bool permuting_wins(const Layer& layer);

ConvTasks plan_depthwise(const Layer& layer, SourceAccess access);
GradTasks plan_depthwise_grad(const Layer& layer, SourceAccess access);

}  // namespace gradops
