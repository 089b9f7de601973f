"""Estimates how long XLA's CPU backend takes over a window reduction, in nanoseconds.

See `_dropin/costs.py`.
"""

import math

from jax.extend.core import primitives

from jax_gradops._dropin.costs import XLA_MOVE
from jax_gradops._dropin.equation import Equation

# For each cell of a window: where neighbouring results fill a vector, in half types, one by one.
VECTOR_CELL, HALF_CELL, SCALAR_CELL = 0.13, 0.45, 0.7
VECTOR_LENGTH = 8
# The same in a short window that slides along the last axis without padding, which XLA unrolls.
UNROLLED_CELL, UNROLLED_TAPS = 0.03, 8
# The same in a gradient: of a max or min at stride 1 along one axis, of any other max or min,
# and of a strided sum.
SLIDING_CHOICE, CHOICE, SPREAD = 2.5, 6.0, 0.42
# For a sum in a half type, which we have XLA convert to float32 and back: each element, and once.
CONVERT, CONVERT_CALLS = 0.5, 5000
# Up to this many taps, such a sum is one of slices, and needs no float32 copy.
MOST_SLICES = 9


def estimate(equation: Equation) -> float:
    """With the gradient, if it is differentiated."""
    params, x = equation.params, equation.operands[-1]
    window, strides, padding = (
        params[k] for k in ("window_dimensions", "window_strides", "padding")
    )
    is_gradient = equation.primitive is primitives.select_and_scatter_add_p
    results = (equation.operands[0] if is_gradient else equation.result).size
    taps = math.prod(window)
    pooled = [axis for axis in range(x.ndim) if window[axis] * strides[axis] > 1] or [0]
    slides, is_sum = strides[pooled[-1]] == 1, equation.primitive is primitives.reduce_window_sum_p

    channels, padded = math.prod(x.shape[pooled[-1] + 1 :]), any(map(any, padding))
    row = x.shape[pooled[-1]] - window[pooled[-1]] * (not padded)
    if slides and x.dtype.itemsize == 2 and not is_sum:
        rate = HALF_CELL
    elif channels == 1 and not padded and slides and taps <= UNROLLED_TAPS <= row:
        rate = UNROLLED_CELL
    elif channels == 1 and not padded and all(window[axis] == x.shape[axis] for axis in pooled):
        # One window over the last axes is an ordinary reduction.
        rate = VECTOR_CELL / 2
    elif channels >= VECTOR_LENGTH or (slides and channels == 1 and row >= VECTOR_LENGTH):
        rate = VECTOR_CELL * (2 if padded and len(pooled) > 1 else 1)
        rate *= 2 if channels == 1 and not is_sum else 1
    elif is_sum and not padded:
        rate = VECTOR_CELL * (1 if window == strides else 2)
    else:
        rate = SCALAR_CELL
    work = results * taps
    time = rate * work + XLA_MOVE * (x.size + results) / 2
    if is_sum and x.dtype.itemsize == 2 and taps > MOST_SLICES:
        time += CONVERT_CALLS + CONVERT * (x.size + results)
    if equation.primitive is primitives.select_and_gather_add_p:
        return time + CHOICE * work
    if not (is_gradient or equation.differentiated):
        return time
    if is_sum:
        return time + x.size * taps * (VECTOR_CELL * len(pooled) if max(strides) == 1 else SPREAD)
    return time + work * (SLIDING_CHOICE if slides and len(pooled) == 1 else CHOICE)
