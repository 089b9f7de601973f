"""The passes of an adaptive pooling layer in each library.

Stock JAX has no such operator, so it gets the faster of two compositions, an axis at a time.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jax_gradops as jg
from benchmarks.case import Case, Role, random_arrays, spatial_axes
from benchmarks.layers import Layer
from benchmarks.passes import Operator

# Takes x, an axis, and the start and end of each window on it.
AxisPool = Callable[[jax.Array, int, np.ndarray, np.ndarray], jax.Array]


def adaptive_cases(layer: Layer) -> list[Case]:
    x, dy = random_arrays(layer.dtype, layer.x_shape, layer.y_shape)
    axis_pools: list[AxisPool] = (
        [partial(_reduce_slices, jnp.max), _max_of_gathered]
        if layer.op == "adaptive_max_pool"
        else [partial(_reduce_slices, jnp.mean), _mean_by_matrix]
    )
    pool = Operator(
        partial(_our_pool, layer),
        [partial(_stock_pool, axis_pool, layer) for axis_pool in axis_pools],
        [partial(_torch_pool, layer)],
    )
    inputs, least_bytes = [(Role.ACTIVATION, x)], x.nbytes + dy.nbytes
    return [
        pool.case(inputs, x.size, least_bytes),
        pool.training_case(inputs, dy, x.size + dy.size, 2 * least_bytes),
    ]


def _our_pool(layer: Layer, layout: str, x: jax.Array) -> jax.Array:
    return getattr(jg, layer.op)(x, layer.out_size, layout=layout, implementation="native")


def _torch_pool(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    return getattr(torch.nn.functional, f"{layer.op}{layer.rank}d")(x, layer.out_size)


def _stock_pool(axis_pool: AxisPool, layer: Layer, layout: str, x: jax.Array) -> jax.Array:
    for axis in spatial_axes(layout, layer.rank):
        edges = np.arange(layer.adaptive_size + 1) * x.shape[axis]
        starts, ends = edges[:-1] // layer.adaptive_size, -(-edges[1:] // layer.adaptive_size)
        x = axis_pool(x, axis, starts, ends)
    return x


def _reduce_slices(
    reduce: Callable[..., jax.Array], x: jax.Array, axis: int, starts: np.ndarray, ends: np.ndarray
) -> jax.Array:
    windows = (jax.lax.slice_in_dim(x, *span, axis=axis) for span in zip(starts, ends, strict=True))
    return jnp.stack([reduce(window, axis) for window in windows], axis)


def _max_of_gathered(x: jax.Array, axis: int, starts: np.ndarray, ends: np.ndarray) -> jax.Array:
    # A short window repeats its last cell.
    cells = np.minimum(starts[:, None] + np.arange(max(ends - starts)), ends[:, None] - 1)
    return jnp.take(x, cells, axis, mode="clip").max(axis + 1)


def _mean_by_matrix(x: jax.Array, axis: int, starts: np.ndarray, ends: np.ndarray) -> jax.Array:
    cells = np.arange(x.shape[axis])[:, None]
    weights = ((starts <= cells) & (cells < ends)) / (ends - starts)
    axes = list(range(x.ndim))
    pooled = [x.ndim if other == axis else other for other in axes]
    return jnp.einsum(x, axes, jnp.asarray(weights, x.dtype), [axis, x.ndim], pooled)
