"""The pools and their transposes, built from `lax` operations, under the kernels' rules."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_gradops._dtypes import widen
from jax_gradops._geometry import Window
from jax_gradops._lowering.lax_window import crop_and_pad, fit, transpose
from jax_gradops._options import AvgPoolOptions, WindowOptions
from jax_gradops._winners import flat_indices, no_winner


def _resized(array: jax.Array, spatial: tuple[int, ...]) -> tuple[int, ...]:
    return (*array.shape[:2], *spatial, array.shape[-1])


def _lowest(array: jax.Array) -> Any:
    if jnp.issubdtype(array.dtype, jnp.floating):
        return -math.inf
    return False if array.dtype == bool else jnp.iinfo(array.dtype).min


def _reduce(
    window: Window, operation: Callable[..., Any], identity: Any, x: jax.Array
) -> jax.Array:
    if not window.covers_input:
        return jnp.full_like(x, identity, shape=_resized(x, window.output_size))
    x, padding = fit(x, window, identity)
    return lax.reduce_window(
        x,
        x.dtype.type(identity),
        operation,
        (1, 1, *window.shape, 1),
        (1, 1, *window.stride, 1),
        [(0, 0), (0, 0), *padding, (0, 0)],
        window_dilation=(1, 1, *window.dilation, 1),
    )


class _Taps:
    """Reaches one tap of every window at once, so that a loop can visit the taps in order.

    Each padded axis is split into (rows, stride), which makes a tap's cells one dynamic slice.
    A loop keeps the program small for any window, and needs none of the float atomics that a
    scatter would use on a GPU.
    """

    def __init__(self, window: Window) -> None:
        self.window = window
        self.strides = [min(axis.stride, axis.span) for axis in window.axes]
        self.rows = [-(-a.span // s) for a, s in zip(window.axes, self.strides, strict=True)]

    def split(self, x: jax.Array, fill: Any) -> jax.Array:
        widths, sizes = [], []
        for axis, rows, stride in zip(self.window.axes, self.rows, self.strides, strict=True):
            before, after = axis.margins
            widths.append((before, after + rows * stride - axis.span))
            sizes += [rows, stride]
        return crop_and_pad(x, self.window, widths, fill).reshape(_resized(x, tuple(sizes)))

    def _corner(self, place: jax.Array) -> list[jax.Array]:
        taps = jnp.unravel_index(place, self.window.shape)
        zero = jnp.zeros_like(taps[0])
        corner = [zero, zero]
        for axis, tap, stride in zip(self.window.axes, taps, self.strides, strict=True):
            corner += divmod(tap * min(axis.dilation, axis.extent), stride)
        return [*corner, zero]

    def read(self, split: jax.Array, place: jax.Array) -> jax.Array:
        sizes = tuple(size for outputs in self.window.output_size for size in (outputs, 1))
        cells = lax.dynamic_slice(split, self._corner(place), _resized(split, sizes))
        return cells.reshape(_resized(split, self.window.output_size))

    def add(self, split: jax.Array, place: jax.Array, values: jax.Array) -> jax.Array:
        stride_axes = range(3, 3 + 2 * self.window.rank, 2)
        cells = lax.expand_dims(self.read(split, place) + values, stride_axes)
        return lax.dynamic_update_slice(split, cells, self._corner(place))


def max_pool(options: WindowOptions, x: jax.Array) -> jax.Array:
    return _reduce(options.window, lax.max, _lowest(x), x)


def max_pool_winners(options: WindowOptions, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    window, none = options.window, no_winner(options.window)
    y = jnp.full_like(x, _lowest(x), shape=_resized(x, window.output_size))
    winners = jnp.full_like(y, none, none.dtype)
    if not window.covers_input:
        return y, winners
    taps = _Taps(window)
    values = taps.split(x, _lowest(x))
    real = taps.split(jnp.ones((1, 1, *window.input_size, 1), bool), False)

    def visit(place: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        y, winners = best
        value = taps.read(values, place)
        wins = taps.read(real, place) & ((value > y) | jnp.isnan(value) | (winners == none))
        return jnp.where(wins, value, y), jnp.where(wins, jnp.asarray(place, none.dtype), winners)

    return lax.fori_loop(0, window.taps, visit, (y, winners))


def max_pool_scatter(options: WindowOptions, dy: jax.Array, winners: jax.Array) -> jax.Array:
    window = options.window
    wide = jnp.broadcast_to(widen(dy), jnp.broadcast_shapes(dy.shape, winners.shape))
    dx = jnp.zeros_like(wide, shape=_resized(wide, window.input_size))
    if not window.covers_input:
        return dx.astype(dy.dtype)
    taps = _Taps(window)

    def visit(place: jax.Array, sums: jax.Array) -> jax.Array:
        won = winners == jnp.asarray(place, winners.dtype)
        return taps.add(sums, place, jnp.where(won, wide, jnp.zeros_like(wide)))

    sums = lax.fori_loop(0, window.taps, visit, taps.split(dx, 0))
    return transpose(partial(taps.split, fill=0), dx.shape, sums).astype(dy.dtype)


def max_pool_gather(options: WindowOptions, x: jax.Array, winners: jax.Array) -> jax.Array:
    window = options.window
    (problems,) = jnp.broadcast_shapes(x.shape[:1], winners.shape[:1])
    shape = (problems, *winners.shape[1:])
    if not window.covers_input:
        return jnp.zeros_like(x, shape=shape)
    cells = x.reshape(_resized(x, (math.prod(window.input_size),)))
    indices = flat_indices(winners, window)
    indices = indices.reshape(_resized(indices, (math.prod(window.output_size),)))
    picked = jnp.take_along_axis(cells, indices, axis=2, mode="clip")
    return jnp.where(indices >= 0, picked, jnp.zeros_like(picked)).reshape(shape)


def _divide(options: AvgPoolOptions, sums: jax.Array) -> jax.Array:
    divisors = jnp.full((1,) * sums.ndim, options.divisor or 1, sums.dtype)
    if options.divisor is None:
        for dimension, axis in enumerate(options.window.axes, start=2):
            counts = axis.cell_counts(options.count_include_pad).clip(min=1).astype(sums.dtype)
            divisors *= lax.expand_dims(counts, [d for d in range(sums.ndim) if d != dimension])
    # Unhindered, XLA multiplies by the reciprocal, and the average of 49 ones is no longer 1.
    return sums / lax.optimization_barrier(jnp.broadcast_to(divisors, sums.shape))


def avg_pool(options: AvgPoolOptions, x: jax.Array) -> jax.Array:
    return _divide(options, _reduce(options.window, lax.add, 0, widen(x))).astype(x.dtype)


def avg_pool_grad(options: AvgPoolOptions, dy: jax.Array) -> jax.Array:
    window_sums = partial(_reduce, options.window, lax.add, 0)
    shape = _resized(dy, options.window.input_size)
    return transpose(window_sums, shape, _divide(options, widen(dy))).astype(dy.dtype)
