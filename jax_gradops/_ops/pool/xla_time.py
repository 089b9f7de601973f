"""Counts the work that XLA's CPU backend does for a window reduction. See `_dropin/costs.py`."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from jax.extend.core import Primitive, primitives

from jax_gradops._dropin.costs import Work, count_bytes, count_loop_vectors
from jax_gradops._dropin.equation import Equation

# The fewest neighbouring cells that XLA puts in a vector.
VECTOR_LENGTH = 8
# We have XLA sum a half type in float32. Up to this many taps, that needs no float32 copy.
MOST_SLICES = 9


def is_in_library(primitive: Primitive, dtype: Any, params: Mapping[str, Any]) -> bool:
    """Whether YNNPACK takes it, which needs windows that lie side by side."""
    if dtype.itemsize < 4 and primitive is primitives.reduce_window_sum_p:
        return False
    steps = zip(params["window_dimensions"], params["window_strides"], strict=True)
    dilations = (*params.get("base_dilation", ()), *params.get("window_dilation", ()))
    return all(taps in (1, stride) for taps, stride in steps) and set(dilations) <= {1}


def count_work(equation: Equation) -> Work:
    """With the gradient, if it is differentiated."""
    params, x = equation.params, equation.operands[-1]
    window, strides = params["window_dimensions"], params["window_strides"]
    is_sum = equation.primitive is primitives.reduce_window_sum_p
    is_gradient = equation.primitive is primitives.select_and_scatter_add_p
    y = equation.operands[0] if is_gradient else equation.result
    taps, is_half = math.prod(window), x.dtype.itemsize == 2
    pooled = [axis for axis in range(x.ndim) if window[axis] * strides[axis] > 1] or [0]
    last, is_padded = pooled[-1], any(map(any, params["padding"]))
    # A vector holds channels, results along a row at stride 1, or the cells of a plain reduction.
    has_corners = is_padded and len(pooled) > 1
    in_row = strides[last] == 1 and not has_corners
    neighbours = math.prod(y.shape[last + (not in_row) :])
    if not is_padded and (is_sum or window[last] == x.shape[last]):
        neighbours = max(neighbours, window[last])
    is_run = window[-1] == taps <= VECTOR_LENGTH and not is_padded

    work: dict[str, float] = defaultdict(float, bytes=count_bytes(x, y))
    # A maximum also looks for NaN, and a sum over several padded axes checks each one's bounds.
    steps = y.size * taps * (2 if has_corners or not is_sum else 1)
    if (is_sum and in_row and taps <= MOST_SLICES) if is_half else is_run:
        work["short_run_steps"] += count_loop_vectors(steps)
    elif neighbours >= VECTOR_LENGTH and (is_sum or not is_half or strides[last] > 1):
        work["vector_steps"] += count_loop_vectors(steps)
    else:
        work["scalar_steps"] += steps
    if is_sum and is_half and taps > MOST_SLICES:
        work["bytes"] *= 5  # The float32 copies are written and read.

    if is_sum and equation.differentiated:
        work["bytes"] *= 2
        if max(strides) == 1:
            work["vector_steps"] += count_loop_vectors(x.size * taps)
        else:
            work["scalar_steps"] += x.size * taps
    elif equation.differentiated or len(equation.operands) > 1:
        moving = sum(y.shape[axis] > 1 for axis in pooled)
        work["choices"] += y.size * taps * max(moving, 1)
    return work
