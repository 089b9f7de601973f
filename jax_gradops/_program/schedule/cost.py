"""The one measure of cost by which the pass decides: time, in nanoseconds.

Our loops are taken to be bound by memory, so the rates are multiples of the time to move one
float32. They come from `python -m benchmarks.programs`.
"""

import math
from functools import lru_cache

from jax_gradops._ops.loop.code import COLUMNS, PLANES, ROWS
from jax_gradops._program.codegen.box import Sizes, fit
from jax_gradops._program.ir.views import Coverage

# For each element: to read or write it, and to apply a function such as `exp`.
MOVE = FUNCTION = 0.125
# XLA seldom works in place.
XLA_MOVE = 1.25 * MOVE
# For each element that XLA would stream: to store it for a kernel, and to read it back from one.
EDGE_IN, EDGE_OUT = 3 * MOVE, 2 * MOVE
CALL, XLA_CALL = 16_000 * MOVE, 8_000 * MOVE
# To start an array on a plane of a loop's box, and on a row if it has no columns.
_PLANE, _ROW = 400 * MOVE, 12 * MOVE
# So many rows share the cost of an array that has no rows.
_TASK_ROWS = 64
# What our microkernel gains over XLA's in each multiplication.
_MULTIPLICATION_GAIN = EDGE_IN / 64
# A guess at how often a `scan`, a `while_loop` or a branch runs.
CONTROL_FLOW_RUNS = 16

# An array beyond this size does not stay in the caches from one kernel to the next. A band does.
CACHE_BYTES, BAND_BYTES = 2**23, 2**20
# A chain saves moves of each element of its largest array. It loses a little in each product, since
# a band prepares the weights again: so it suits layers that memory holds back.
_CHAIN_SAVES, _CHAIN_LOSES, _CALLS_IN_A_BAND = 3 * MOVE, MOVE / 24, 4

# Whatever it gains, a kernel may add no more to a program's memory than this many bytes, and this
# share of XLA's own.
FREE_BYTES, FREE_SHARE = 2**22, 0.5
# The exception: a layer or a pool that is this many times faster than XLA's.
WORTH_ANY_BYTES = 8


def floats_in(size_in_bytes: float) -> float:
    return size_in_bytes / 4


def product_gain(multiplications: int, added_bytes: int) -> float:
    return _MULTIPLICATION_GAIN * multiplications - EDGE_IN * floats_in(added_bytes)


def chain_gain(image_bytes: int, multiplications: int) -> float:
    """For a layer with the loops round it, given the size of the larger of its input and output."""
    if image_bytes < CACHE_BYTES:
        return 0
    calls = _CALLS_IN_A_BAND * CALL * image_bytes / BAND_BYTES
    return _CHAIN_SAVES * floats_in(image_bytes) - _CHAIN_LOSES * multiplications - calls


def storing_gain(reads: int, private_reads: int, has_function: bool) -> float:
    """For each element of a value that two loops need, if the first stores it for the second.

    That costs a write and a read. To compute it again takes `reads` whole arrays; and if several of
    those are needed for nothing else, it also keeps one more array in memory.
    """
    again = MOVE * reads + FUNCTION * has_function + MOVE * (private_reads > 1)
    return again - 2 * MOVE


def in_box(coverage: Coverage, is_sum: bool, sizes: Sizes) -> float:
    """Of an array in a loop, beyond that of reading every element once."""
    (planes, rows, columns), own = sizes, fit(coverage, sizes, is_sum)
    time = _PLANE * planes + (0 if own.is_exact else XLA_CALL + EDGE_IN * math.prod(own.in_loop))
    if own.axes & ROWS and not own.axes & COLUMNS:
        return time + _ROW * planes * rows
    # Each task copies an array by column into a buffer, unless it simply has all of the elements.
    is_whole = not is_sum and rows == 1 and own.axes & PLANES
    if own.axes & COLUMNS and not own.axes & ROWS and not is_whole:
        return time + EDGE_IN * planes * columns * math.ceil(rows / _TASK_ROWS)
    return time


@lru_cache(maxsize=4096)
def cheapest_box(elements: int, arrays: tuple[tuple[Coverage, bool], ...]) -> Sizes:
    """For arrays with these coverages, each with whether it is a sum."""
    inner = (math.prod(size for size, _ in own[i:]) for own, _ in arrays for i in range(len(own)))
    edges = sorted({1, elements, *inner}, reverse=True)
    boxes = [(elements // a, a // b, b) for a in edges for b in edges if a % b == 0]
    return min(boxes, key=lambda sizes: sum(in_box(*array, sizes) for array in arrays))
