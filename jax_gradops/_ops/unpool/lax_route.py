"""Unpooling and its transpose on (P, N, cells, C) arrays, built from `lax` operations."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_gradops._core.dtypes import widen
from jax_gradops._core.layout import resized
from jax_gradops._core.options import ResizeOptions

# An index and the sum so far of the values at it: the state of a segmented scan.
_Segment = tuple[jax.Array, jax.Array]
# Unlike `put_along_axis`, this tells the partitioner that the other axes are independent.
_ALONG_CELLS = lax.ScatterDimensionNumbers((), (2,), (2,), (0, 1, 3), (0, 1, 3))


def pick(x: jax.Array, indices: jax.Array) -> jax.Array:
    """The cells of `x` at `indices`, and 0 for an index out of range."""
    if not (x.shape[2] and indices.shape[2]):
        problems = jnp.broadcast_shapes(x.shape[:1], indices.shape[:1])
        return jnp.zeros_like(x, shape=(*problems, *indices.shape[1:]))
    picked = jnp.take_along_axis(x, indices, axis=2, mode="clip")
    return jnp.where((indices >= 0) & (indices < x.shape[2]), picked, jnp.zeros_like(picked))


def last_of_duplicates(indices: jax.Array, cells: int) -> jax.Array:
    """With -1 in place of each index that comes again later."""
    if not (cells and indices.shape[2]):
        return indices
    places = jnp.zeros_like(indices) + lax.broadcasted_iota(indices.dtype, indices.shape, 2)
    nothing = jnp.zeros_like(indices, shape=resized(indices, (cells,)))
    last = lax.scatter_max(nothing, indices[..., None], places, _ALONG_CELLS, mode="drop")
    return jnp.where(pick(last, indices) == places, indices, -1)


def _join_segments(left: _Segment, right: _Segment) -> _Segment:
    return right[0], jnp.where(left[0] == right[0], left[1] + right[1], right[1])


def unpool(options: ResizeOptions, y: jax.Array, indices: jax.Array) -> jax.Array:
    """Sorts and sums duplicates first, as a scatter that adds would use float atomics on a GPU."""
    (cells,) = options.input_size
    values, indices = jnp.broadcast_arrays(widen(y), indices)
    result = jnp.zeros_like(y, shape=resized(values, (cells,)))
    if not (cells and y.shape[2]):
        return result
    indices, values = lax.sort((indices, values), dimension=2, is_stable=True, num_keys=1)
    _, sums = lax.associative_scan(_join_segments, (indices, values), axis=2)
    following = jnp.pad(indices[:, :, 1:], [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=cells)
    targets = jnp.where((indices != following) & (indices >= 0), indices, cells)
    return lax.scatter(result, targets[..., None], sums.astype(y.dtype), _ALONG_CELLS, mode="drop")


def unpool_grad(options: ResizeOptions, x: jax.Array, indices: jax.Array) -> jax.Array:
    return pick(x, indices)
