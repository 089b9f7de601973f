"""A linear pair: padding with copies of an array's own cells, and summing those copies up."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_gradops._core.dtypes import widen
from jax_gradops._core.geometry import PADDING_MODES, padded_shape
from jax_gradops._core.lax_window import transpose
from jax_gradops._core.layout import Shape
from jax_gradops._core.spec import Attributes, Operand, Result, Role, Spec, Target
from jax_gradops._ops.pad import specs
from jax_gradops._ops.pad.options import PadOptions
from jax_gradops._primitives.definition import as_function, define
from jax_gradops._primitives.derivatives import define_linear_pair


@dataclass(frozen=True)
class CopyPadOptions(PadOptions):
    """Cells are cropped after the others have been copied."""

    mode: str


def _lax_pad(options: CopyPadOptions, x: jax.Array) -> jax.Array:
    widths = list(zip((0, *options.low), (0, *options.high), strict=True))
    shape = padded_shape(x.shape, (0, *options.low), (0, *options.high))
    if 0 in shape:
        return jnp.zeros_like(x, shape=shape)
    y = jnp.pad(x, [(max(low, 0), max(high, 0)) for low, high in widths], options.mode)
    starts = [max(-low, 0) for low, _ in widths]
    return lax.slice(y, starts, [start + size for start, size in zip(starts, shape, strict=True)])


def _lax_sum_copies(options: CopyPadOptions, dy: jax.Array) -> jax.Array:
    negated = options.negated
    shape = padded_shape(dy.shape, (0, *negated.low), (0, *negated.high))
    return transpose(partial(_lax_pad, options), shape, widen(dy)).astype(dy.dtype)


def _spec(name: str, lax_route: Any, is_gradient: bool) -> Spec:
    def widths(options: CopyPadOptions) -> PadOptions:
        return options.negated if is_gradient else options

    def shape(options: CopyPadOptions, array: Any) -> Shape:
        return specs.result_shape(widths(options), array)

    def attributes(options: CopyPadOptions) -> Attributes:
        return specs.attributes(options) | {"mode": PADDING_MODES.index(options.mode)}

    return Spec(
        name,
        operands=(Operand("dy" if is_gradient else "x", Role.PER_EXAMPLE),),
        results=(Result("dx" if is_gradient else "y", Role.PER_EXAMPLE, shape),),
        target=Target(f"gradops_{name}_v1", attributes, specs.stand_in),
        lax_route=lax_route,
        has_batch=specs.has_batch,
    )


pad_with_copies_p = define(_spec("pad_repeat", _lax_pad, is_gradient=False))
sum_copies_p = define(_spec("pad_repeat_grad", _lax_sum_copies, is_gradient=True))
define_linear_pair(pad_with_copies_p, sum_copies_p)

pad_with_copies, sum_copies = as_function(pad_with_copies_p), as_function(sum_copies_p)
