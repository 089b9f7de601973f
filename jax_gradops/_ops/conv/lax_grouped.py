"""Grouped convolutions as a matrix product for each tap, which XLA's partitioner can split.

For `lax`'s own convolution, it gathers the batch if groups have more than one input channel.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jax_gradops._core.dtypes import widen
from jax_gradops._core.lax_taps import Taps, add_up_taps
from jax_gradops._core.layout import resized
from jax_gradops._core.spec import Call
from jax_gradops._ops.conv.options import ConvOptions


def forward(call: Call[ConvOptions]) -> Callable[..., jax.Array] | None:
    return partial(_convolve, call, is_forward=True) if xla_would_gather(call) else None


def input_grad(call: Call[ConvOptions]) -> Callable[..., jax.Array] | None:
    return partial(_convolve, call, is_forward=False) if xla_would_gather(call) else None


def xla_would_gather(call: Call[ConvOptions]) -> bool:
    options = call.options
    source, w, *_ = call.operands
    # Problems become groups too, unless they share an operand.
    grouped = options.groups > 1 or (source.shape[0] > 1 and w.shape[0] > 1)
    channels = source.shape[2 if options.channels_first else -1]
    return grouped and channels > options.groups and options.window.covers_input


def _convolve(
    call: Call[ConvOptions],
    source: jax.Array,
    w: jax.Array,
    bias: jax.Array | None = None,
    *,
    is_forward: bool,
) -> jax.Array:
    """The forward pass or the input gradient."""
    options, (result,) = call.options, call.results
    window, groups = options.window, options.groups
    by_tap = widen(w).reshape(w.shape[0], window.taps, w.shape[-2], groups, -1)
    zeros = jnp.zeros_like(widen(source), shape=result.shape)

    def times_tap(formula: str, array: jax.Array, place: jax.Array) -> jax.Array:
        by_group = array.reshape(*array.shape[:-1], groups, -1)
        product = jnp.einsum(formula, by_group, by_tap[:, place], precision=options.precision)
        return jnp.broadcast_to(lax.collapse(product, -2), resized(zeros, window.output_size))

    if is_forward:
        taps = Taps(window)
        cells = taps.split(widen(source), 0)

        def add(place: jax.Array, sums: jax.Array) -> jax.Array:
            return sums + times_tap("p...gi,pigo->p...go", taps.read(cells, place), place)

        sums = lax.fori_loop(0, window.taps, add, zeros)
    else:
        dy = widen(source)
        sums = add_up_taps(window, lambda tap: times_tap("p...go,pigo->p...gi", dy, tap), zeros)
    if bias is not None:
        sums += lax.expand_dims(widen(bias), range(1, sums.ndim - 1))
    return sums.astype(result.dtype)
