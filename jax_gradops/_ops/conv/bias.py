"""A linear pair: a bias broadcast over every pixel, and the sum over every pixel."""

from typing import Any

import jax
from jax.interpreters import ad

from jax_gradops._core.dtypes import widen
from jax_gradops._core.images import CHANNELS_FIRST
from jax_gradops._core.layout import Shape
from jax_gradops._core.spec import Operand, Result, Role, Spec, Target
from jax_gradops._ops.conv import lax_route
from jax_gradops._ops.conv.options import BiasOptions, BroadcastOptions, ConvOptions
from jax_gradops._primitives.definition import define
from jax_gradops._primitives.problems import broadcast_problems

# The handler takes images of up to three spatial axes.
_MOST_AXES = 6


def _broadcast_shape(options: BroadcastOptions, bias: Any) -> Shape:
    return options.shape(bias.shape[1])


def _bias_shape(options: BiasOptions, dy: Any) -> Shape:
    return (dy.shape[2 if options.channels_first else -1],)


_BROADCAST = Spec(
    "bias_broadcast",
    operands=(Operand("bias", Role.PER_PROBLEM),),
    results=(Result("y", Role.PER_PROBLEM, _broadcast_shape),),
    # It needs no kernel, since XLA fuses it into the sum of tangents that it is a term of.
    target=None,
    lax_route=lax_route.bias_broadcast,
)
GRAD = Spec(
    "bias_grad",
    operands=(Operand("dy", Role.PER_EXAMPLE, layout=CHANNELS_FIRST),),
    results=(Result("dbias", Role.BATCH_SUM, _bias_shape),),
    target=Target(
        "gradops_bias_grad_v1", slower_on_cuda="XLA can fuse the sum with its neighbours"
    ),
    lax_route=lax_route.bias_grad,
)
_broadcast_p, _grad_p = define(_BROADCAST), define(GRAD)


def bias_broadcast(options: ConvOptions | BiasOptions, bias: jax.Array, shape: Shape) -> jax.Array:
    dtype = bias.dtype
    if bias.shape[0] != shape[0]:
        # Widened so that the gradient of a shared bias is rounded once.
        bias = broadcast_problems(widen(bias), shape[0])
    spatial = shape[3:] if options.channels_first else shape[2:-1]
    own = BroadcastOptions(options.implementation, options.channels_first, (shape[1], *spatial))
    return _broadcast_p.bind(bias, options=own).astype(dtype)


def bias_grad(options: ConvOptions | BiasOptions, dy: jax.Array) -> jax.Array:
    if dy.ndim > _MOST_AXES:
        first = 2 + options.channels_first
        dy = jax.lax.collapse(dy, first, first + dy.ndim - 3)
    return _grad_p.bind(dy, options=BiasOptions(options.implementation, options.channels_first))


def _transpose_broadcast(dy: jax.Array, bias: Any, *, options: BiasOptions) -> list[jax.Array]:
    return [bias_grad(options, dy)]


def _transpose_grad(cotangent: jax.Array, dy: Any, *, options: BiasOptions) -> list[jax.Array]:
    return [bias_broadcast(options, cotangent, dy.aval.shape)]


ad.deflinear2(_broadcast_p, _transpose_broadcast)
ad.deflinear2(_grad_p, _transpose_grad)
