// Plans channels-last depthwise layers by rows: see plan.h.
#pragma once

#include "ops/conv/cpu/planning.h"

namespace gradops {

bool can_go_by_rows(const Layer& layer);
bool rows_win(const Layer& layer);

ConvTasks plan_rows(const Layer& layer);
GradTasks plan_rows_grad(const Layer& layer);

}  // namespace gradops
