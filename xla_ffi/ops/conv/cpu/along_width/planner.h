// Plans the kernels that have neighbours along the width in the lanes, rather than channels.
#pragma once

#include "ops/conv/cpu/planning.h"

namespace gradops {

bool along_width_wins(const Layer& layer);
ConvTasks plan_along_width(const Layer& layer);
GradTasks plan_along_width_grad(const Layer& layer);

}  // namespace gradops
