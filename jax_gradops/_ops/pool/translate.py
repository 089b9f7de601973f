"""Reads `lax`'s window reductions, and the derivatives of its max and min, as our pools."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax import lax
from jax.extend.core import primitives

from jax_gradops._core.dtypes import cast
from jax_gradops._core.geometry import Axis, Window
from jax_gradops._core.layout import Shape
from jax_gradops._core.options import WindowOptions
from jax_gradops._dropin.equation import (
    NOT_BY_BATCH,
    Equation,
    Replacement,
    Translation,
    beyond_limits,
    sharded_axes,
)
from jax_gradops._ops.pool import primitives as pool
from jax_gradops._ops.pool.options import AvgPoolOptions


def _sum(window: Window, x: jax.Array) -> jax.Array:
    return pool.avg_pool(AvgPoolOptions(None, window, count_include_pad=True, divisor=1.0), x)


def _max(window: Window, x: jax.Array) -> jax.Array:
    return pool.max_pool(WindowOptions(None, window), x)


def _min(window: Window, x: jax.Array) -> jax.Array:
    return -_max(window, -x)


def _tangent(choose: Replacement, window: Window, tangent: jax.Array, x: jax.Array) -> jax.Array:
    return jax.jvp(partial(choose, window), [x], [tangent])[1]


def _gradient(choose: Replacement, window: Window, dy: jax.Array, x: jax.Array) -> jax.Array:
    return jax.vjp(partial(choose, window), x)[1](dy)[0]


REDUCTIONS = {
    primitives.reduce_window_sum_p: _sum,
    primitives.reduce_window_max_p: _max,
    primitives.reduce_window_min_p: _min,
}
# What JAX binds for the gradient and the tangent of a max or min.
SELECTIONS = {
    primitives.select_and_scatter_add_p: _gradient,
    primitives.select_and_gather_add_p: _tangent,
}


@dataclass(frozen=True)
class _Grouping:
    """An array's axes as our N, spatial axes and C."""

    batch: list[int]
    spatial: list[int]
    channels: list[int]

    @staticmethod
    def around(pooled: list[int], rank: int) -> "_Grouping":
        span = list(range(pooled[0], pooled[-1] + 1))
        # The axes between pooled ones stay in place, with windows of 1, if the kernels have room.
        spatial = span if len(span) <= 3 else pooled
        batch = [axis for axis in range(pooled[-1]) if axis not in spatial]
        return _Grouping(batch, spatial, list(range(pooled[-1] + 1, rank)))

    @property
    def order(self) -> list[int]:
        return self.batch + self.spatial + self.channels

    def merged(self, shape: Shape) -> Shape:
        parts = [[], self.batch, *([axis] for axis in self.spatial), self.channels]
        return tuple(math.prod(shape[axis] for axis in part) for part in parts)

    def merge(self, array: jax.Array) -> jax.Array:
        return lax.reshape(lax.transpose(array, self.order), self.merged(array.shape))

    def split(self, array: jax.Array, shape: Shape) -> jax.Array:
        array = lax.reshape(array, [shape[axis] for axis in self.order])
        return lax.transpose(array, np.argsort(self.order).tolist())


def translate(equation: Equation) -> Translation | str:
    params, x = equation.params, equation.operands[-1]
    ones = (1,) * x.ndim
    if tuple(params.get("base_dilation", ones)) != ones:
        return "the kernels take no base_dilation"
    steps = params["window_strides"], params.get("window_dilation", ones)
    numbers = [
        (taps, stride, dilation, *padding)
        for taps, stride, dilation, padding in zip(
            params["window_dimensions"], *steps, params["padding"], strict=True
        )
    ]
    pooled = [axis for axis, own in enumerate(numbers) if (*own[:2], *own[3:]) != (1, 1, 0, 0)]
    if not 1 <= len(pooled) <= 3:
        return f"the kernels pool 1 to 3 axes, not {len(pooled)}"
    grouping = _Grouping.around(pooled, x.ndim)
    axes = [(x.shape[axis], *numbers[axis]) for axis in grouping.spatial]
    if any(jax.export.is_symbolic_dim(number) for axis in axes for number in axis):
        return "a spatial size is symbolic"
    window = Window(tuple(Axis(*map(int, axis)) for axis in axes))
    if reason := beyond_limits(window):
        return reason

    operation: Replacement
    if equation.primitive in REDUCTIONS:
        operation = REDUCTIONS[equation.primitive]
    else:
        choose = _max if params["select_prim"] is primitives.ge_p else _min
        operation = partial(SELECTIONS[equation.primitive], choose)

    def run(*operands: jax.Array) -> jax.Array:
        result = operation(window, *map(grouping.merge, operands))
        return grouping.split(result, equation.result.shape)

    if any(sharded_axes(array) - set(grouping.batch[:1]) for array in equation.operands):
        return Translation(run, gathers=NOT_BY_BATCH)
    is_sum = equation.primitive is primitives.reduce_window_sum_p
    is_choice_derivative = not is_sum and (
        equation.differentiated or equation.primitive in SELECTIONS
    )
    # XLA rounds a half type after every step of a sum.
    widened = partial(_in_float32, equation) if x.dtype.itemsize < 4 else None
    # A pool's route is also its gradient's.
    timed = partial(_with_gradient, run) if equation.differentiated else None
    if is_choice_derivative:
        # JAX has no gradient of a max or min that is dilated or cropped.
        irregular = any(axis.dilation > 1 or min(axis.low, axis.high) < 0 for axis in window.axes)
        overlaps = any(axis.taps > axis.stride for axis in window.axes)
        adds = overlaps and equation.primitive is primitives.select_and_scatter_add_p
        return Translation(run, required=irregular, with_xla=widened if adds else None, timed=timed)
    slower = _if_cumulative(window)
    return Translation(run, slower=slower, with_xla=widened if is_sum else None, timed=timed)


def _with_gradient(run: Replacement, x: jax.Array) -> jax.Array:
    y, pull_back = jax.vjp(run, x)
    return pull_back(y)[0]


def _if_cumulative(window: Window) -> str | None:
    for axis in window.axes:
        if axis.stride == 1 and 1 < axis.size <= axis.taps == max(axis.low, axis.high) + 1:
            return "XLA has a faster method for a cumulative reduction"
    return None


def _in_float32(equation: Equation, *operands: jax.Array) -> jax.Array:
    wide = (cast(operand, np.dtype("float32")) for operand in operands)
    return cast(equation.primitive.bind(*wide, **equation.params), equation.result.dtype)
