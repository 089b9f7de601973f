"""A linear pair: a bias repeated over every pixel, and the sum over every pixel."""

from typing import Any

import jax
from jax.interpreters import ad

from jax_gradops._dtypes import widen
from jax_gradops._layout import Shape
from jax_gradops._lowering import ffi, lax_conv
from jax_gradops._options import BiasOptions, BroadcastOptions, ConvOptions
from jax_gradops._primitives.definition import define
from jax_gradops._primitives.problems import share

# It has no kernel because XLA fuses it into the sum of tangents that it joins.
_broadcast_p = define(
    "bias_broadcast",
    lambda options, bias: options.shape(bias.shape[1]),
    None,
    lax_conv.bias_broadcast,
    per_example=0,
)
_grad_p = define(
    "bias_grad",
    lambda options, dy: (dy.shape[2 if options.channels_first else -1],),
    ffi.BIAS_GRAD,
    lax_conv.bias_grad,
    per_example=0,
)


def bias_broadcast(options: ConvOptions | BiasOptions, bias: jax.Array, shape: Shape) -> jax.Array:
    dtype = bias.dtype
    if bias.shape[0] != shape[0]:
        # Widened so that the gradient of a shared bias is rounded once.
        bias = share(widen(bias), shape[0])
    spatial = shape[3:] if options.channels_first else shape[2:-1]
    own = BroadcastOptions(options.implementation, options.channels_first, (shape[1], *spatial))
    return _broadcast_p.bind(bias, options=own).astype(dtype)


def bias_grad(options: ConvOptions | BiasOptions, dy: jax.Array) -> jax.Array:
    return _grad_p.bind(dy, options=BiasOptions(options.implementation, options.channels_first))


def _transpose_broadcast(dy: jax.Array, bias: Any, *, options: BiasOptions) -> list[jax.Array]:
    return [bias_grad(options, dy)]


def _transpose_grad(cotangent: jax.Array, dy: Any, *, options: BiasOptions) -> list[jax.Array]:
    return [bias_broadcast(options, cotangent, dy.aval.shape)]


ad.deflinear2(_broadcast_p, _transpose_broadcast)
ad.deflinear2(_grad_p, _transpose_grad)
