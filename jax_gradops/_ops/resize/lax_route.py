"""Resizing, built from `lax` operations."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gradops._core.dtypes import widen
from jax_gradops._core.layout import resized
from jax_gradops._ops.resize.taps import TapOptions, Taps


def _along(x: jax.Array, axis: int, taps: Taps) -> jax.Array:
    """Short runs are padded, with taps that must not spread a NaN."""
    starts, counts = (np.array(own)[:, None] for own in (taps.starts, taps.counts))
    places = np.arange(max(*taps.counts, 1))
    is_real, weights = places < counts, np.zeros((len(counts), len(places)))
    weights[is_real] = taps.weights
    others = [own for own in range(x.ndim + 1) if own not in (axis, axis + 1)]
    terms = jnp.take(x, starts + places, axis, mode="clip")
    terms *= lax.expand_dims(weights.astype(x.dtype), others)
    kept = jnp.where(lax.expand_dims(is_real, others), terms, jnp.zeros_like(terms))
    return kept.sum(axis + 1, dtype=x.dtype)


def resize(options: TapOptions, x: jax.Array) -> jax.Array:
    if 0 in (*x.shape[2:-1], *options.output_size):
        return jnp.zeros_like(x, shape=resized(x, options.output_size))
    y = widen(x)
    for axis, taps in enumerate(options.axes, start=2):
        y = _along(y, axis, taps)
    return y.astype(x.dtype)
