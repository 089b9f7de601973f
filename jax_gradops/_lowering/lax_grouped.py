"""Grouped convolutions as a matrix product for each tap, which XLA's partitioner can split.

It gathers the batch of a convolution whose groups have more than one input channel.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_gradops._dtypes import widen
from jax_gradops._layout import resized
from jax_gradops._lowering import ffi
from jax_gradops._lowering.lax_taps import Taps, add_up_taps
from jax_gradops._options import ConvOptions


def xla_would_gather(call: ffi.Call) -> bool:
    """For a channels-last call."""
    options = call.options
    if not isinstance(options, ConvOptions) or call.target == ffi.CONV_WEIGHT_GRAD:
        return False
    source, w, *_ = call.operands
    # Problems become groups too, unless they share an operand.
    grouped = options.groups > 1 or (source.shape[0] > 1 and w.shape[0] > 1)
    return grouped and source.shape[-1] > options.groups and options.window.covers_input


def convolve(
    call: ffi.Call, source: jax.Array, w: jax.Array, bias: jax.Array | None = None
) -> jax.Array:
    """The forward pass or the input gradient."""
    options, (result,) = call.options, call.results
    assert isinstance(options, ConvOptions)
    window, groups = options.window, options.groups
    by_tap = widen(w).reshape(w.shape[0], window.taps, w.shape[-2], groups, -1)
    zeros = jnp.zeros_like(widen(source), shape=result.shape)

    def times_tap(formula: str, array: jax.Array, place: jax.Array) -> jax.Array:
        by_group = array.reshape(*array.shape[:-1], groups, -1)
        product = jnp.einsum(formula, by_group, by_tap[:, place], precision=options.precision)
        return jnp.broadcast_to(lax.collapse(product, -2), resized(zeros, window.output_size))

    if call.target == ffi.CONV_FORWARD:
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
