// Plans the depthwise kernels, which can serve any grouped layer.
#pragma once

#include "ops/conv/cpu/depthwise/plan.h"
#include "ops/conv/cpu/planning.h"

namespace gradops {

// Whether they are faster than the dense kernel, which has only one group in its lanes.
bool depthwise_wins(const Layer& layer);

ConvTasks plan_depthwise(const Layer& layer);
GradTasks plan_depthwise_grad(const Layer& layer);

}  // namespace gradops
