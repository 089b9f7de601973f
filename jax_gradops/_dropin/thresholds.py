"""When XLA is faster than our kernels, so that `enable()` leaves an operation to it.

Each function returns the reason, or None. The limits were measured on a CPU, inside `lax.scan` and
outside it. A lowering cannot tell the two apart, so ours must keep up in both.
"""

import math
from typing import Any, NamedTuple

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
# From this length, its matrix-vector product keeps up with our kernel.
LONG_FILTER_TAPS = 1024
# With fewer pixels, packing the weights does not pay; with fewer weights, the lanes stay empty.
FEW_PIXELS = 4
FEW_WEIGHTS = 16
# XLA transposes a weight in the time that it applies one to this many pixels.
PIXELS_TO_REPAY_A_COPY = 256
CHEAP_COPY_WEIGHTS = 2**16

_TINY = "it is so small that XLA is faster"


def _below(limit: int, *factors: Any) -> bool:
    """A symbolic size counts as large."""
    return not any(map(jax.export.is_symbolic_dim, factors)) and math.prod(factors) < limit


class Layer(NamedTuple):
    """`inputs` and `filters` are those of one group."""

    options: ConvOptions
    problems: int
    examples: int
    inputs: int
    filters: int

    @property
    def groups(self) -> int:
        return self.options.groups * self.problems

    @property
    def weights(self) -> int:
        return self.groups * self.options.window.taps * self.inputs * self.filters


def of_conv(layer: Layer) -> str | None:
    window = layer.options.window
    pixels = layer.examples * math.prod(window.output_size)
    if _below(DENSE_PRODUCTS if layer.groups == 1 else GROUPED_PRODUCTS, pixels, layer.weights):
        return _TINY
    if layer.groups > 1:
        return None
    if _below(FEW_PIXELS, pixels) or (window.taps == 1 and _below(FEW_WEIGHTS, layer.weights)):
        return "XLA is faster on so thin a matrix product"
    if layer.options.channels_first and _below(3, layer.inputs, layer.filters):
        if window.taps < SHORT_FILTER_TAPS:
            return "XLA can be faster on a short filter of one channel"
        padded = any(window.padding_low + window.padding_high)
        if window.rank == 1 and window.taps >= LONG_FILTER_TAPS and not padded:
            return "XLA is faster on a long filter of one channel without padding"
    return None


def of_transposed_conv(layer: Layer) -> str | None:
    """For one whose weights must first be flipped and transposed."""
    few_pixels = _below(PIXELS_TO_REPAY_A_COPY, layer.examples, *layer.options.input_size)
    if layer.groups == 1 and few_pixels and not _below(CHEAP_COPY_WEIGHTS, layer.weights):
        return "transposing the weights would cost more than the kernel saves"
    return of_conv(layer)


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
