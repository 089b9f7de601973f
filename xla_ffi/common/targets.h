// The FFI targets. A released target keeps its name and attributes: changes get a new version.
#pragma once

#include "common/call.h"
#include "common/operations.h"

namespace gradops {

// Checks a call, and says what it asks for. Throws std::invalid_argument.
using Parser = Operation(const Call&);

namespace parse {
Parser conv_forward, conv_input_grad, conv_weight_grad, bias_grad;
Parser max_pool, max_pool_gather, max_pool_scatter, avg_pool, avg_pool_grad;
Parser adaptive_max_pool, adaptive_avg_pool, adaptive_avg_pool_grad, unpool, unpool_grad;
Parser im2col, col2im, pad, pad_value_grad;
}  // namespace parse

struct Target {
  const char* name;
  Parser* parse;
};

inline constexpr Target kTargets[] = {
    {"gradops_conv_forward_v1", parse::conv_forward},
    {"gradops_conv_input_grad_v1", parse::conv_input_grad},
    {"gradops_conv_weight_grad_v1", parse::conv_weight_grad},
    {"gradops_bias_grad_v1", parse::bias_grad},
    {"gradops_max_pool_v1", parse::max_pool},
    {"gradops_max_pool_gather_v1", parse::max_pool_gather},
    {"gradops_max_pool_scatter_v1", parse::max_pool_scatter},
    {"gradops_avg_pool_v1", parse::avg_pool},
    {"gradops_avg_pool_grad_v1", parse::avg_pool_grad},
    {"gradops_adaptive_max_pool_v1", parse::adaptive_max_pool},
    {"gradops_adaptive_avg_pool_v1", parse::adaptive_avg_pool},
    {"gradops_adaptive_avg_pool_grad_v1", parse::adaptive_avg_pool_grad},
    {"gradops_unpool_v1", parse::unpool},
    {"gradops_unpool_grad_v1", parse::unpool_grad},
    {"gradops_im2col_v1", parse::im2col},
    {"gradops_col2im_v1", parse::col2im},
    {"gradops_pad_v1", parse::pad},
    {"gradops_pad_value_grad_v1", parse::pad_value_grad},
};

}  // namespace gradops
