// Counts the work in a planned convolution, for its estimate of time.
#pragma once

#include "ops/conv/cpu/depthwise/plan.h"
#include "ops/conv/cpu/depthwise_rows/plan.h"
#include "ops/conv/cpu/planning.h"

namespace gradops {

// For one problem, by the kernels' method. The source is staged `stagings` times over.
Work dense_work(const Layer& layer, const Tiling& tiling, Index stagings);
Work depthwise_work(const Layer& layer, const DepthwisePlan& plan);
Work rows_work(const Layer& layer, const RowsPlan& plan);
Work along_width_work(const Layer& layer, const Tiling& tiling);
// `rows` pixels of dy are multiplied out to their windows.
Work scatter_work(const Layer& layer, double rows);
Work winograd_work(const Layer& layer, double multiply_adds);

// For all problems, with what is done to their weights.
Estimate estimate(const ConvTasks& tasks, const Layer& layer);
Estimate estimate(const GradTasks& tasks, const Layer& layer);

}  // namespace gradops
