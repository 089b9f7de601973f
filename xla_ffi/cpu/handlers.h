// The FFI targets. A released target keeps its name and attributes: changes get a new version.
#pragma once

#include "common/call.h"
#include "cpu/machine.h"
#include "cpu/parallel_for.h"

namespace gradops {

// Checks the call, runs it and returns the name of its kernel. It may throw.
using Handler = const char*(const Call&, const Machine&, const ThreadPool&);

Handler conv_forward, conv_input_grad, conv_weight_grad, bias_grad;
Handler max_pool, max_pool_gather, max_pool_scatter, avg_pool, avg_pool_grad;
Handler adaptive_max_pool, adaptive_avg_pool, adaptive_avg_pool_grad, unpool, unpool_grad;
Handler im2col, col2im, pad, pad_value_grad;

struct Target {
  const char* name;
  Handler* handler;
};

inline constexpr Target kTargets[] = {
    {"gradops_conv_forward_v1", conv_forward},
    {"gradops_conv_input_grad_v1", conv_input_grad},
    {"gradops_conv_weight_grad_v1", conv_weight_grad},
    {"gradops_bias_grad_v1", bias_grad},
    {"gradops_max_pool_v1", max_pool},
    {"gradops_max_pool_gather_v1", max_pool_gather},
    {"gradops_max_pool_scatter_v1", max_pool_scatter},
    {"gradops_avg_pool_v1", avg_pool},
    {"gradops_avg_pool_grad_v1", avg_pool_grad},
    {"gradops_adaptive_max_pool_v1", adaptive_max_pool},
    {"gradops_adaptive_avg_pool_v1", adaptive_avg_pool},
    {"gradops_adaptive_avg_pool_grad_v1", adaptive_avg_pool_grad},
    {"gradops_unpool_v1", unpool},
    {"gradops_unpool_grad_v1", unpool_grad},
    {"gradops_im2col_v1", im2col},
    {"gradops_col2im_v1", col2im},
    {"gradops_pad_v1", pad},
    {"gradops_pad_value_grad_v1", pad_value_grad},
};

}  // namespace gradops
