// Plans channels-first depthwise layers with the width in the lanes.
#pragma once

#include "ops/conv/cpu/planning.h"

namespace gradops {

bool can_use_planes(const Layer& layer);
bool planar_wins(const Layer& layer);
ConvTasks plan_planar(const Layer& layer);
GradTasks plan_planar_grad(const Layer& layer);

}  // namespace gradops
