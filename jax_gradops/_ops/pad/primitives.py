"""Padding, which is linear in the array (P, *shape) and the value (P,) taken together."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_gradops._core.geometry import padded_shape
from jax_gradops._core.meshes import vary_together
from jax_gradops._ops.pad import specs
from jax_gradops._ops.pad.options import PadOptions
from jax_gradops._primitives.definition import as_function, define
from jax_gradops._primitives.problems import sum_if_shared

_pad_p, _value_grad_p = define(specs.PAD), define(specs.VALUE_GRAD)
value_grad = as_function(_value_grad_p)


def pad(options: PadOptions, x: jax.Array, value: jax.Array) -> jax.Array:
    return _pad_p.bind(*vary_together(x, value), options=options)


def unpad(options: PadOptions, dy: jax.Array) -> jax.Array:
    return pad(options.negated, dy, jnp.zeros(1, dy.dtype))


def _shared_value_grad(options: PadOptions, dy: jax.Array) -> jax.Array:
    """Sees all problems as one, so that the sum is rounded once."""
    return value_grad(replace(options, low=(0, *options.low), high=(0, *options.high)), dy[None])


def _pad_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, options: PadOptions) -> Any:
    return pad(options, *primals), pad(options, *map(ad.instantiate_zeros, tangents))


def _transpose_pad(dy: Any, x: Any, value: Any, *, options: PadOptions) -> list[jax.Array | None]:
    dx = dvalue = None
    if not isinstance(dy, ad.Zero):
        if ad.is_undefined_primal(x):
            dx = sum_if_shared(unpad(options, dy), x)
        if ad.is_undefined_primal(value):
            shared = value.aval.shape[0] != dy.shape[0]
            dvalue = (_shared_value_grad if shared else value_grad)(options, dy)
    return [dx, dvalue]


def _transpose_value_grad(value: jax.Array, dy: Any, *, options: PadOptions) -> list[jax.Array]:
    shape = padded_shape(dy.aval.shape[1:], options.negated.low, options.negated.high)
    return [pad(options, jnp.zeros((1, *shape), value.dtype), value)]


ad.primitive_jvps[_pad_p] = _pad_jvp
ad.primitive_transposes[_pad_p] = _transpose_pad
ad.deflinear2(_value_grad_p, _transpose_value_grad)
