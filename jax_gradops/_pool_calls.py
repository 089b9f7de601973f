"""Runs a pool's primitives in the caller's layout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from jax_gradops._dtypes import inexact_dtype
from jax_gradops._layout import Layout
from jax_gradops._options import Options, WindowOptions
from jax_gradops._winners import flat_indices


# The jits make an eager call one dispatch, and trace a repeated layer once.
@partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def maximum(
    pool: Callable[..., Any], form: Layout, options: Options, with_indices: bool, x: jax.Array
) -> jax.Array | tuple[jax.Array, jax.Array]:
    y, winners = pool(options, with_indices, form.to_images(x))
    y = form.from_images(y, x)
    if winners is None:
        return y
    # An adaptive pool's winners are flat indices already.
    if isinstance(options, WindowOptions):
        winners = flat_indices(winners, options.window)
    return y, form.from_images(winners, x)


@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def average(
    pool: Callable[..., jax.Array], form: Layout, options: Options, array: jax.Array
) -> jax.Array:
    """`pool` is an average pool or its transpose."""
    array = array.astype(inexact_dtype(array))
    return form.from_images(pool(options, form.to_images(array)), array)
