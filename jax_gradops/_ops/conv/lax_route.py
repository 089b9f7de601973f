"""Convolution's three passes and its bias, channels-last, built from `lax` operations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_gradops._core.dtypes import widen
from jax_gradops._core.lax_window import fit, transpose, transposed_padding
from jax_gradops._core.options import Options
from jax_gradops._ops.conv.options import BroadcastOptions, ConvOptions


def lax_conv(options: ConvOptions, x: jax.Array, w: jax.Array, **steps: Any) -> jax.Array:
    """For one problem. `steps` are its strides, its padding and any dilation of `x`."""
    spatial = "DHW"[-options.window.rank :]
    activations = f"NC{spatial}" if options.channels_first else f"N{spatial}C"
    weights = f"OI{spatial}" if options.filters_first else f"{spatial}IO"
    return lax.conv_general_dilated(
        x,
        w,
        **steps,
        rhs_dilation=options.window.dilation,
        dimension_numbers=(activations, weights, activations),
        feature_group_count=options.groups,
        precision=options.precision,
    )


def _convolve(options: ConvOptions, x: jax.Array, w: jax.Array) -> jax.Array:
    """One problem: `x` is (N, *spatial, C)."""
    window = options.window
    if not (window.covers_input and x.size and w.size):
        return jnp.zeros_like(x, shape=(x.shape[0], *window.output_size, w.shape[-1]))
    x, padding = fit(x, window, 0)
    return lax_conv(options, x, w, window_strides=window.stride, padding=padding)


def _convolve_transposed(options: ConvOptions, dy: jax.Array, w: jax.Array) -> jax.Array:
    """Written out because JAX does not transpose a convolution of integers."""
    window, groups = options.window, options.groups
    *taps, inputs, outputs = w.shape
    if not (window.covers_input and dy.size and w.size):
        return jnp.zeros_like(dy, shape=(dy.shape[0], *window.input_size, inputs * groups))
    w = lax.rev(w, range(window.rank)).reshape(*taps, inputs, groups, outputs // groups)
    w = w.swapaxes(-1, -3).reshape(*taps, outputs // groups, groups * inputs)
    padding, widths = transposed_padding(window)
    steps = {"window_strides": (1,) * window.rank, "lhs_dilation": window.stride}
    dx = lax_conv(options, dy, w, padding=padding, **steps)
    return lax.pad(dx, dx.dtype.type(0), [(*pair, 0) for pair in [(0, 0), *widths, (0, 0)]])


def _each_problem(function: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    """Maps `function` over the problem axis, in the type in which sums are taken."""
    axes = [None if operand.shape[0] == 1 else 0 for operand in operands]
    arrays = [widen(a[0] if axis is None else a) for a, axis in zip(operands, axes, strict=True)]
    if 0 not in axes:
        result = function(*arrays)[None]
    elif all(operand.shape[0] != 0 for operand in operands):
        result = jax.vmap(function, axes)(*arrays)
    else:
        # With no problems, lax's batching rule would ask for a convolution of no groups.
        one = [jax.ShapeDtypeStruct(a.shape[1:], arrays[0].dtype) for a in operands]
        result = jnp.zeros((0, *jax.eval_shape(function, *one).shape))
    return result.astype(operands[0].dtype)


def _with_bias(
    convolve: Callable[..., jax.Array], options: ConvOptions, *operands: jax.Array
) -> jax.Array:
    def one(x: jax.Array, w: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        y = convolve(options, x, w)
        return y if bias is None else y + jnp.broadcast_to(bias, y.shape)

    return _each_problem(one, *operands)


forward = partial(_with_bias, _convolve)
input_grad = partial(_with_bias, _convolve_transposed)


def weight_grad(options: ConvOptions, x: jax.Array, dy: jax.Array) -> jax.Array:
    shape = (*options.window.shape, x.shape[-1] // options.groups, dy.shape[-1])
    return _each_problem(lambda x, dy: transpose(partial(_convolve, options, x), shape, dy), x, dy)


def bias_broadcast(options: BroadcastOptions, bias: jax.Array) -> jax.Array:
    shape = (bias.shape[0], *options.shape(bias.shape[1]))
    return lax.broadcast_in_dim(bias, shape, (0, 2 if options.channels_first else len(shape) - 1))


def bias_grad(options: Options, dy: jax.Array) -> jax.Array:
    return widen(dy).sum(tuple(range(1, dy.ndim - 1))).astype(dy.dtype)
