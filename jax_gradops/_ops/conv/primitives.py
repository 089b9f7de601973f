"""Convolution's three passes. Each is bilinear, and they transpose into one another."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_gradops._backend import route
from jax_gradops._core.dtypes import widen
from jax_gradops._core.spec import Spec
from jax_gradops._ops.conv import ensembles, many_axes, padding_modes, specs
from jax_gradops._ops.conv.bias import bias_broadcast, bias_grad
from jax_gradops._ops.conv.checkpoint import save_like_lax
from jax_gradops._ops.conv.complex_numbers import in_real_parts
from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._primitives.definition import define
from jax_gradops._primitives.problems import broadcast_problems, sum_if_shared


def _define(
    spec: Spec, in_parts: Callable[..., jax.Array], padded: Callable[..., jax.Array]
) -> tuple[Primitive, Callable[..., jax.Array]]:
    """The primitive, and the pass for any number of axes."""

    def run(options: ConvOptions, *operands: jax.Array | None) -> jax.Array:
        arrays = [array for array in operands if array is not None]
        if jnp.iscomplexobj(arrays[0]) and options.implementation != "xla":
            return in_real_parts(run, options, *arrays)
        if options.window.rank <= many_axes.KERNEL_AXES:
            return primitive.bind(*arrays, options=options)
        if options.padding_mode != "constant":
            return padded(run, options, *arrays)
        # Widened, so that the sum of the parts is rounded once.
        return in_parts(run, options, *map(widen, arrays)).astype(arrays[0].dtype)

    def without_mode(options: ConvOptions) -> Callable[..., jax.Array] | None:
        return None if options.padding_mode == "constant" else partial(padded, run, options)

    primitive = define(spec)
    route.COMPOSITES[spec] = without_mode
    save_like_lax(primitive)
    return primitive, run


# Each takes the options and its primitive's operands. A bias may be None.
forward_p, conv_forward = _define(specs.FORWARD, many_axes.forward, padding_modes.of_padded)
input_grad_p, conv_input_grad = _define(
    specs.INPUT_GRAD, many_axes.input_grad, padding_modes.input_grad
)
weight_grad_p, conv_weight_grad = _define(
    specs.WEIGHT_GRAD, many_axes.weight_grad, padding_modes.of_padded
)

# From the options, the result's cotangent and the other operand, one operand's cotangent.
_Transpose = Callable[[ConvOptions, jax.Array, jax.Array], jax.Array]
# The same, given also that operand's type.
_Rule = Callable[[ConvOptions, jax.Array, jax.Array, Any], jax.Array]


class Passes(NamedTuple):
    """A function of `x`, `w` and a bias; the gradients of `x` (given `w`) and `w` (given `x`)."""

    forward: Callable[..., jax.Array]
    x_grad: _Transpose
    w_grad: _Transpose


CONV = Passes(
    conv_forward, conv_input_grad, lambda options, dy, x: conv_weight_grad(options, x, dy)
)
CONV_TRANSPOSE = Passes(conv_input_grad, conv_forward, conv_weight_grad)


def _for_ensembles(primitive: Primitive, passes: Passes) -> tuple[_Rule, _Rule]:
    """The gradients of `passes`, of which `primitive` is that of `x`."""

    def of_x(options: ConvOptions, dy: jax.Array, w: jax.Array, x: Any) -> jax.Array:
        if x.shape[0] == 1 and ensembles.is_left_to_cudnn(primitive, options, dy, w):
            return ensembles.summed(passes.x_grad, options, dy, w, primitive is forward_p)
        return passes.x_grad(options, dy, w)

    def of_w(options: ConvOptions, dy: jax.Array, x: jax.Array, w: Any) -> jax.Array:
        operands = (dy, x) if primitive is forward_p else (x, dy)
        if w.shape[0] != 1 and ensembles.is_left_to_cudnn(weight_grad_p, options, *operands):
            return ensembles.weight_grad(conv_weight_grad, options, *operands)
        return passes.w_grad(options, dy, x)

    return of_x, of_w


def _define_bilinear(primitive: Primitive, of_left: _Rule, of_right: _Rule) -> None:
    """Like `ad.defbilinear`, with shared operands and an optional third one that is a bias."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, options: ConvOptions) -> Any:
        result = primitive.bind(*primals, options=options)
        terms = []
        for factors in ((tangents[0], primals[1]), (primals[0], tangents[1])):
            if not any(isinstance(factor, ad.Zero) for factor in factors):
                term = primitive.bind(*factors, options=options)
                terms.append(broadcast_problems(term, result.shape[0]))
        for bias in tangents[2:]:
            if not isinstance(bias, ad.Zero):
                terms.append(bias_broadcast(options, bias, result.shape))
        if not terms:
            return result, ad.Zero(jax.typeof(result).to_tangent_aval())
        return result, reduce(operator.add, terms)

    def transpose(cotangent: Any, *operands: Any, options: ConvOptions) -> list[jax.Array | None]:
        if isinstance(cotangent, ad.Zero):
            return [None] * len(operands)
        rules = (
            lambda: of_left(options, cotangent, operands[1], operands[0].aval),
            lambda: of_right(options, cotangent, operands[0], operands[1].aval),
            lambda: bias_grad(options, cotangent),
        )
        return [
            sum_if_shared(rule(), operand) if ad.is_undefined_primal(operand) else None
            for operand, rule in zip(operands, rules, strict=False)
        ]

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose


_define_bilinear(forward_p, *_for_ensembles(input_grad_p, CONV))
_define_bilinear(input_grad_p, *_for_ensembles(forward_p, CONV_TRANSPOSE))
_define_bilinear(
    weight_grad_p,
    of_left=lambda options, w, dy, _: conv_input_grad(options, dy, w),
    of_right=lambda options, w, x, _: conv_forward(options, x, w),
)
