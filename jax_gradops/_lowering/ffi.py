"""The calling convention of the native handlers."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_gradops._native import cpu
from jax_gradops._options import (
    AvgPoolOptions,
    ConvOptions,
    Options,
    PadOptions,
    PatchOptions,
    WindowOptions,
)

CONV_FORWARD = "gradops_conv_forward_v1"
CONV_INPUT_GRAD = "gradops_conv_input_grad_v1"
CONV_WEIGHT_GRAD = "gradops_conv_weight_grad_v1"
BIAS_GRAD = "gradops_bias_grad_v1"
MAX_POOL = "gradops_max_pool_v1"
MAX_POOL_SCATTER = "gradops_max_pool_scatter_v1"
MAX_POOL_GATHER = "gradops_max_pool_gather_v1"
AVG_POOL = "gradops_avg_pool_v1"
AVG_POOL_GRAD = "gradops_avg_pool_grad_v1"
ADAPTIVE_MAX_POOL = "gradops_adaptive_max_pool_v1"
ADAPTIVE_AVG_POOL = "gradops_adaptive_avg_pool_v1"
ADAPTIVE_AVG_POOL_GRAD = "gradops_adaptive_avg_pool_grad_v1"
UNPOOL = "gradops_unpool_v1"
UNPOOL_GRAD = "gradops_unpool_grad_v1"
IM2COL = "gradops_im2col_v1"
COL2IM = "gradops_col2im_v1"
PAD = "gradops_pad_v1"
PAD_VALUE_GRAD = "gradops_pad_value_grad_v1"

# The targets that have one kernel for every shape.
_ONLY_KERNEL = {
    BIAS_GRAD: "bias",
    **dict.fromkeys((MAX_POOL, MAX_POOL_SCATTER, MAX_POOL_GATHER, AVG_POOL, AVG_POOL_GRAD), "pool"),
    **dict.fromkeys((ADAPTIVE_MAX_POOL, ADAPTIVE_AVG_POOL, ADAPTIVE_AVG_POOL_GRAD), "pool"),
    **dict.fromkeys((UNPOOL, UNPOOL_GRAD), "unpool"),
    **dict.fromkeys((IM2COL, COL2IM), "patches"),
    **dict.fromkeys((PAD, PAD_VALUE_GRAD), "pad"),
}


def _attributes(options: Options) -> dict[str, Any]:
    if isinstance(options, PadOptions):
        widths = {"padding_low": options.low, "padding_high": options.high}
        return {name: np.array(side, np.int64) for name, side in widths.items()}
    if not isinstance(options, WindowOptions):
        return {}
    window = options.window
    integers: dict[str, Any] = {
        "stride": window.stride,
        "dilation": window.dilation,
        "padding_low": window.padding_low,
        "padding_high": window.padding_high,
    }
    if isinstance(options, ConvOptions):
        integers |= {"groups": options.groups}
    else:
        integers |= {"window": window.shape, "overhang": window.overhang}
    attributes: dict[str, Any] = {name: np.int64(value) for name, value in integers.items()}
    if isinstance(options, AvgPoolOptions):
        attributes["count_include_pad"] = options.count_include_pad
        attributes["divisor"] = np.float64(options.divisor or 0)
    if isinstance(options, PatchOptions):
        attributes["channels_first"] = options.channels_first
    return attributes


def call(
    target: str, results: Sequence[Any], options: Options, *operands: jax.Array
) -> Sequence[jax.Array]:
    return jax.ffi.ffi_call(target, list(results))(*operands, **_attributes(options))


def kernel_name(target: str, options: Options, operands: Sequence[Any], result: Any) -> str:
    """The kernel that the handler of `target` picks for operands and a result of these types."""
    if not isinstance(options, ConvOptions):
        return _ONLY_KERNEL[target]
    first, second = operands[0].shape, operands[1].shape
    conv_pass, x, w, y = {
        CONV_FORWARD: ("forward", first, second, result.shape),
        CONV_INPUT_GRAD: ("input_grad", result.shape, second, first),
        CONV_WEIGHT_GRAD: ("weight_grad", first, result.shape, second),
    }[target]
    window = options.window
    steps = window.stride, window.dilation, window.padding_low, window.padding_high
    # The number of threads changes the scratch that a plan needs, never its kernel.
    kernel, _, _ = cpu.plan_conv(conv_pass, result.dtype.name, x, w, y, *steps, options.groups, 1)
    return kernel
