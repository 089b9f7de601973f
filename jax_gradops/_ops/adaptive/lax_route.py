"""The adaptive pools, built from `lax` operations, under the kernels' rules."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gradops._core.dtypes import lowest, widen
from jax_gradops._core.geometry import adaptive_windows
from jax_gradops._core.layout import Shape, flatten_spatial, resized
from jax_gradops._core.options import ResizeOptions
from jax_gradops._ops.pool.lax_route import divide
from jax_gradops._ops.unpool.lax_route import pick


def _is_empty(options: ResizeOptions) -> bool:
    return 0 in options.input_size + options.output_size


def _take_windows(x: jax.Array, dimension: int, outputs: int) -> tuple[jax.Array, jax.Array]:
    """Replaces one axis by (outputs, taps), padding shorter windows with their last cell.

    Also returns which taps are not such padding.
    """
    starts, lengths = (a[:, None] for a in adaptive_windows(x.shape[dimension], outputs))
    taps = np.arange(lengths.max())
    windows = jnp.take(x, starts + np.minimum(taps, lengths - 1), dimension, mode="clip")
    others = [d for d in range(windows.ndim) if d not in (dimension, dimension + 1)]
    return windows, lax.expand_dims(taps < lengths, others)


def _window_sums(x: jax.Array, output_size: Shape) -> jax.Array:
    for dimension, outputs in enumerate(output_size, start=2):
        windows, real = _take_windows(x, dimension, outputs)
        x = jnp.where(real, windows, 0).sum(dimension + 1)
    return x


def _divide(options: ResizeOptions, sums: jax.Array) -> jax.Array:
    windows = map(adaptive_windows, options.input_size, options.output_size)
    return divide(sums, [lengths for _, lengths in windows])


def avg_pool(options: ResizeOptions, x: jax.Array) -> jax.Array:
    if _is_empty(options):
        return jnp.zeros_like(x, shape=resized(x, options.output_size))
    return _divide(options, _window_sums(widen(x), options.output_size)).astype(x.dtype)


def avg_pool_grad(options: ResizeOptions, dy: jax.Array) -> jax.Array:
    if _is_empty(options):
        return jnp.zeros_like(dy, shape=resized(dy, options.input_size))
    # The outputs that cover a cell are that cell's window in the pool of the opposite direction.
    return _window_sums(_divide(options, widen(dy)), options.input_size).astype(dy.dtype)


def max_pool_indices(options: ResizeOptions, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    shape, cells = resized(x, options.output_size), math.prod(options.input_size)
    if _is_empty(options):
        y = jnp.full_like(x, lowest(x.dtype), shape=shape)
        return y, jnp.full_like(y, -1, jnp.int32)
    values, places = x, jnp.arange(cells, dtype=jnp.int32).reshape(1, 1, *options.input_size, 1)
    tap_axes = tuple(range(3, 2 + 2 * len(options.input_size), 2))
    for tap_axis, outputs in zip(tap_axes, options.output_size, strict=True):
        values, places = (_take_windows(a, tap_axis - 1, outputs)[0] for a in (values, places))
    largest = values.max(tap_axes, keepdims=True)
    first_largest = jnp.where(values == largest, places, cells).min(tap_axes)
    last_nan = jnp.where(jnp.isnan(values), places, -1).max(tap_axes)
    indices = jnp.where(last_nan >= 0, last_nan, first_largest)
    return pick(flatten_spatial(x), flatten_spatial(indices)).reshape(shape), indices


def max_pool(options: ResizeOptions, x: jax.Array) -> jax.Array:
    return max_pool_indices(options, x)[0]
