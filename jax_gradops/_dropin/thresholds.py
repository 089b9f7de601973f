"""When XLA is faster than our kernels, so that `enable()` leaves an operation to it.

Each function returns the reason, or None. The limits were measured on a CPU, inside `lax.scan` and
outside it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_gradops._geometry import Window
from jax_gradops._options import ConvOptions

# A handler call costs some 2 microseconds, and keeps XLA from making one kernel of a small loop.
# In that time XLA does about this many multiply-adds, or visits this many cells of windows.
DENSE_PRODUCTS = 10_000
GROUPED_PRODUCTS = 512
POOL_VISITS = 4096
# Lower, since a derivative is taken before `vmap` shows how many examples there are.
DERIVATIVE_VISITS = 512

# In control flow XLA generates a loop, which is fast only if it can unroll all the weights.
UNROLLED_WEIGHTS = 40
# From this length of a lone filter, its matrix-vector product keeps up with our kernel.
LONG_FILTER_TAPS = 1024
# With fewer pixels, packing the weights does not pay; with fewer weights, the lanes stay empty.
FEW_PIXELS = 4
FEW_WEIGHTS = 16
# XLA transposes a weight in the time that it applies one to this many pixels.
PIXELS_TO_REPAY_A_COPY = 256
CHEAP_COPY_WEIGHTS = 2**16
# A convolution with both a stride and inserted zeros stores those: this many cells for each input.
STUFFED_CELLS = 4
# What a pool needs to fill enough lanes.
POOL_CHANNELS = 4
POOL_IMAGES = 8

_TINY = "it is so small that XLA is faster"
_FEW_CHANNELS = "XLA is faster on these windows, with so few channels"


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
    in_control_flow: bool

    @property
    def groups(self) -> int:
        return self.options.groups * self.problems

    @property
    def weights(self) -> int:
        return self.groups * self.options.window.taps * self.inputs * self.filters


def of_conv(layer: Layer) -> str | None:
    window, channels_first = layer.options.window, layer.options.channels_first
    pixels = layer.examples * math.prod(window.output_size)
    if _below(DENSE_PRODUCTS if layer.groups == 1 else GROUPED_PRODUCTS, pixels, layer.weights):
        return _TINY
    if layer.in_control_flow and channels_first and _below(UNROLLED_WEIGHTS, layer.weights):
        return "in a loop or a branch, XLA is faster on so few weights"
    if layer.groups > 1:
        return None
    if _below(FEW_PIXELS, pixels) or (window.taps == 1 and _below(FEW_WEIGHTS, layer.weights)):
        return "XLA is faster on so thin a matrix product"
    few_results = _below(window.taps, pixels)
    long_filter = (window.rank == 1 or few_results) and window.taps >= LONG_FILTER_TAPS
    if long_filter and layer.weights == window.taps and not any(window.padding_low):
        return "XLA is faster on a long filter of one channel without padding"
    return None


def of_transposed_conv(layer: Layer) -> str | None:
    """For one whose weights must first be flipped and transposed."""
    few_pixels = _below(PIXELS_TO_REPAY_A_COPY, layer.examples, *layer.options.input_size)
    if layer.groups == 1 and few_pixels and not _below(CHEAP_COPY_WEIGHTS, layer.weights):
        return "transposing the weights would cost more than the kernel saves"
    return of_conv(layer)


def of_inserted_zeros(holes: Sequence[int]) -> str | None:
    if math.prod(count + 1 for count in holes) > STUFFED_CELLS:
        return "the kernels would store the zeros of lhs_dilation, which XLA does not"
    return None


def of_cumulative(window: Window) -> str | None:
    for axis in window.axes:
        if axis.stride == 1 and 1 < axis.size <= axis.taps == max(axis.low, axis.high) + 1:
            return "XLA has a faster method for a cumulative reduction"
    return None


class Pool(NamedTuple):
    window: Window
    examples: int
    channels: int

    def visits_under(self, limit: int) -> bool:
        window = self.window
        return _below(limit, self.examples, *window.output_size, window.taps, self.channels)

    @property
    def leaves_lanes_empty(self) -> bool:
        """The kernels put channels in the lanes, or images if there is one channel."""
        return self.channels == 1 and _below(POOL_IMAGES, self.examples)


def _vectorises_better(pool: Pool) -> bool:
    """Whether XLA, which puts neighbouring cells in the lanes, makes better use of them."""
    last = pool.window.axes[-1]
    if pool.channels != 1:
        return _below(POOL_CHANNELS, pool.channels) and last.stride == 1
    overlapping_rows = pool.window.rank == 1 and last.taps > last.stride
    return pool.leaves_lanes_empty or overlapping_rows or max(pool.window.output_size) == 1


def of_pool(pool: Pool, differentiated: bool = False) -> str | None:
    if pool.visits_under(DERIVATIVE_VISITS if differentiated else POOL_VISITS):
        return _TINY
    return _FEW_CHANNELS if _vectorises_better(pool) else None


def of_sum(pool: Pool) -> str | None:
    # JAX writes the gradient of a sum that we left to XLA, being tiny before `vmap` or over whole
    # images, as a sum like this over added zeros. XLA never stores those.
    window = pool.window
    bare = all((axis.stride, axis.low, axis.high) == (1, 0, 0) for axis in window.axes)
    if bare and max(window.output_size) > 1:
        tiny = _below(DERIVATIVE_VISITS, *window.output_size, pool.channels)
        if tiny or window.output_size == window.shape:
            return of_pool(pool) or "XLA is faster on sums at stride 1 with so few results"
    return of_pool(pool)


def of_min_pool(pool: Pool) -> str | None:
    # Ours is a max pool between two negations, which only overlapping windows pay for.
    if pool.window.taps < 2 * math.prod(pool.window.stride):
        return "XLA is faster on a min pool whose windows hardly overlap"
    return of_pool(pool)


def of_choice_derivative(pool: Pool) -> str | None:
    """For the derivative of a max or min, at which XLA is slow."""
    if pool.visits_under(DERIVATIVE_VISITS):
        return _TINY
    return _FEW_CHANNELS if pool.leaves_lanes_empty else None
