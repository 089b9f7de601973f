"""When XLA is faster than our kernels, so that `enable()` leaves an operation to it.

Each function returns the reason, or None. The limits were measured on a CPU, inside `lax.scan` and
outside it. A lowering cannot tell the two apart, so ours must keep up in both.
"""

import math
from typing import Any

import jax

from jax_gradops._geometry import Window
from jax_gradops._options import ConvOptions

# A handler call costs some 2 microseconds, and keeps XLA from making one kernel of a small loop.
# In that time XLA does about this many multiply-adds, or visits this many cells of windows.
DENSE_PRODUCTS = 6000
GROUPED_PRODUCTS = 512
POOL_VISITS = 4096
# Lower, since a derivative is taken before `vmap` shows how many examples there are.
DERIVATIVE_VISITS = 512

# In a loop, XLA vectorises a filter of fewer taps than this along the signal.
SHORT_FILTER_TAPS = 32
# XLA makes a matrix product of a one-tap layer. With fewer rows, packing the weights does not pay.
POINTWISE_PIXELS = 4
POINTWISE_WEIGHTS = 16

_TINY = "it is so small that XLA is faster"


def _below(limit: int, *factors: Any) -> bool:
    """A symbolic size counts as large."""
    return not any(map(jax.export.is_symbolic_dim, factors)) and math.prod(factors) < limit


def of_conv(
    options: ConvOptions, problems: int, examples: int, inputs: int, filters: int
) -> str | None:
    """`inputs` and `filters` are those of one group."""
    window, groups = options.window, options.groups * problems
    pixels = examples * math.prod(window.output_size)
    if groups > 1:
        tiny = _below(GROUPED_PRODUCTS, groups, pixels, window.taps, inputs, filters)
        return _TINY if tiny else None
    if _below(DENSE_PRODUCTS, pixels, window.taps, inputs, filters):
        return _TINY
    if window.taps == 1 and (
        _below(POINTWISE_PIXELS, pixels) or _below(POINTWISE_WEIGHTS, inputs, filters)
    ):
        return "XLA is faster on so thin a matrix product"
    if options.channels_first and window.taps < SHORT_FILTER_TAPS and _below(3, inputs, filters):
        return "XLA can be faster on a short filter of one channel"
    return None


def of_cumulative(window: Window) -> str | None:
    for axis in window.axes:
        if axis.stride == 1 and 1 < axis.size <= axis.taps == max(axis.low, axis.high) + 1:
            return "XLA has a faster method for a cumulative reduction"
    return None


def of_pool(window: Window, examples: int, channels: int) -> str | None:
    if _below(POOL_VISITS, examples, *window.output_size, window.taps, channels):
        return _TINY
    if channels == 1 and window.rank == 1:
        return "XLA is faster along the last axis"
    return None


def of_min_pool(window: Window, examples: int, channels: int) -> str | None:
    # Ours is a max pool between two negations, which only overlapping windows pay for.
    if window.taps < 2 * math.prod(window.stride):
        return "XLA is faster on a min pool whose windows hardly overlap"
    return of_pool(window, examples, channels)


def of_sum_derivative(window: Window, examples: int, channels: int) -> str | None:
    if channels == 1 and window.rank == 1:
        return "XLA is faster along the last axis"
    return of_choice_derivative(window, examples, channels)


def of_choice_derivative(window: Window, examples: int, channels: int) -> str | None:
    tiny = _below(DERIVATIVE_VISITS, examples, *window.output_size, window.taps, channels)
    return _TINY if tiny else None
