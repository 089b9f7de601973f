"""A max pool's winners: for each output, the row-major place of the winning tap in its window."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gradops._core.geometry import Window
from jax_gradops._core.options import WindowOptions


def no_winner(window: Window) -> np.uint8 | np.int32:
    """The mark of a window that has no real element; its type is that of all winners."""
    return np.uint8(255) if window.taps <= 255 else np.int32(-1)


def flat_indices(options: WindowOptions, winners: jax.Array) -> jax.Array:
    """Each winner's int32 index over the input's flattened spatial axes; -1 where none."""
    window = options.window
    taps = jnp.unravel_index(winners.astype(jnp.int32), window.shape)
    index = jnp.zeros_like(winners, jnp.int32)
    for dimension, (axis, tap) in enumerate(zip(window.axes, taps, strict=True), start=2):
        # A term may wrap round, but the total is in range and so comes out right.
        numbers = np.array([axis.size, axis.stride, axis.dilation, axis.low], np.int64)
        size, stride, dilation, low = numbers.astype(np.int32)
        output = lax.broadcasted_iota(jnp.int32, winners.shape, dimension)
        index = index * size + output * stride + tap.astype(jnp.int32) * dilation - low
    return jnp.where(winners == no_winner(window), -1, index)
