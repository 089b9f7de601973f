"""Estimates how long our CPU pools take, in nanoseconds. See `_dropin/costs.py`."""

import math
from collections.abc import Sequence

from jax.extend.core import primitives

from jax_gradops._core.options import WindowOptions
from jax_gradops._core.spec import Call
from jax_gradops._dropin.costs import count_lanes, count_vectors, memory_time
from jax_gradops._dropin.equation import Equation
from jax_gradops._ops.pool import specs

# Entering the handler and planning.
CALL = 2200
# For each vector of a window's cells, as (in a sum, in a max or min): where a vector holds
# channels or images, and where it holds neighbours along the width.
CELL, CELL_ALONG_WIDTH = (0.2, 1.1), (0.5, 0.8)
# With few vectors, latency sets the time for each cell of a window that is strided or this long.
CHAINED_CELL, LONG_CHAIN = 0.6, 128
# For each vector of results, and for planning each place along the width.
RESULT, SPAN = 4.0, 7.0
# Transposing images of one channel so that a vector holds several: for each element when they fill
# less than half a vector, for each element otherwise, and the least for an image.
SCALAR_MOVE, VECTOR_MOVE, SMALL_IMAGE = 0.95, 0.12, 5.0
# Staging an element for a pool that goes one axis at a time, and writing its result.
SEPARABLE_CELL = 0.4
# The most taps with which vectors can lie along the width, and the most channels with which the
# average of whole images has a kernel of its own.
MOST_TAPS_ALONG_WIDTH, GLOBAL_AVERAGE_CHANNELS = 256, 7


def estimate(equation: Equation, calls: Sequence[Call]) -> float:
    """For the calls that take the equation's place, with its gradient if it is differentiated."""
    moves = sum(map(memory_time, calls))
    time = moves + sum(_pool(call, backward=call.spec is specs.SCATTER) for call in calls)
    if equation.differentiated:
        time += moves + _pool(calls[0], backward=True)
    if equation.primitive is primitives.reduce_window_min_p:
        time += 4 * moves  # It is a maximum between two negations.
    return time


def _pool(call: Call, backward: bool) -> float:
    """The handler chooses between the two methods much as this does."""
    assert isinstance(call.options, WindowOptions)
    axes, time = call.options.window.axes, _by_window(call, backward)
    if not any(axis.taps > axis.stride and axis.outputs > 1 for axis in axes):
        return time
    _, images, *_, channels = call.operands[0].shape
    cells = images * channels * math.prod(axis.padded for axis in axes)
    moves = sum(3 * math.log2(axis.taps) for axis in axes)
    per_cell = SEPARABLE_CELL + CELL_ALONG_WIDTH[call.spec is not specs.AVG] * moves / count_lanes(
        call
    )
    return min(time, CALL + cells * per_cell)


def _by_window(call: Call, backward: bool) -> float:
    assert isinstance(call.options, WindowOptions)
    window, lanes, is_extreme = call.options.window, count_lanes(call), call.spec is not specs.AVG
    _, images, *_, channels = call.operands[0].shape
    size, outputs = window.input_size if backward else window.output_size, window.output_size
    cells, last = window.taps * math.prod(outputs), window.axes[-1]
    time: float = CALL
    if not is_extreme and channels <= GLOBAL_AVERAGE_CHANNELS and max(outputs) == 1:
        return time
    time += SPAN * size[-1]

    chained = CHAINED_CELL * (window.taps >= LONG_CHAIN or last.stride > 1)

    def by_pixel(vectors: int) -> float:
        return cells * max(CELL[is_extreme] * vectors, chained) + RESULT * math.prod(size) * vectors

    padded = bool(last.low or last.high)
    disjoint = last.taps <= last.stride <= 2 and not padded and window.rank > 1
    if channels == 1 < images and not (disjoint and min(outputs[-2:]) >= lanes):
        areas = math.prod(window.input_size), math.prod(outputs)
        if 2 * images < lanes:
            time += SCALAR_MOVE * images * sum(areas)
        else:
            time += images * sum(max(SMALL_IMAGE, VECTOR_MOVE * area) for area in areas)
        return time + by_pixel(count_vectors(images, lanes))
    whole = images * by_pixel(count_vectors(channels, lanes))
    steps_evenly = last.stride == 1 or (last.stride, channels) == (2, 1)
    fills_a_vector = (size[-1] - last.taps) * channels >= lanes
    if (
        channels % lanes
        and window.taps <= MOST_TAPS_ALONG_WIDTH
        and steps_evenly
        and fills_a_vector
    ):
        edges = (last.taps - 1) / size[-1] * (backward or padded)
        return (
            time + CELL_ALONG_WIDTH[is_extreme] * images * cells * channels / lanes + edges * whole
        )
    return time + whole
