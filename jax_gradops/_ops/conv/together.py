"""A layer's gradients as one primitive, for the CUDA kernels that make them in one pass over `dy`.

It is bound only where the program is expected to get such a kernel. It lowers to the separate
passes on any other platform, and sheds the results that turn out to be unused.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, compress
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, partial_eval

from jax_gradops._backend import route
from jax_gradops._core.spec import Spec
from jax_gradops._ops.conv import bias, many_axes, specs
from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._ops.conv.primitives import (
    conv_forward,
    conv_input_grad,
    conv_weight_grad,
    forward_p,
)
from jax_gradops._primitives.definition import define
from jax_gradops._primitives.derivatives import define_by_parts
from jax_gradops._primitives.problems import broadcast_problems, count_problems, sum_if_shared

Names = tuple[str, ...]

_DY, _W, _ = specs.INPUT_GRAD.operands
_X, _ = specs.WEIGHT_GRAD.operands
(_DX,), (_DW,), (_DBIAS,) = (s.results for s in (specs.INPUT_GRAD, specs.WEIGHT_GRAD, bias.GRAD))
# Each gradient, with a shape rule for the operands dy, w and x, of which it may lack the others'.
_RESULTS = {
    "dx": _DX,
    "dw": replace(_DW, shape=lambda options, dy, *rest: _DW.shape(options, rest[-1], dy)),
    "dbias": replace(_DBIAS, shape=lambda options, dy, *rest: _DBIAS.shape(options, dy)),
}


def _apart(names: Names, options: ConvOptions, dy: jax.Array, *rest: jax.Array) -> list[jax.Array]:
    passes = {
        "dx": lambda: conv_input_grad(options, dy, rest[0]),
        "dw": lambda: conv_weight_grad(options, rest[-1], dy),
        "dbias": lambda: bias.bias_grad(options, dy),
    }
    problems = count_problems(array.shape for array in (dy, *rest))
    return [broadcast_problems(passes[name](), problems) for name in names]


def _shed(names: Names, used: Sequence[bool], equation: JaxprEqn) -> tuple[list[bool], Any]:
    """The rule for dead code: the operands that are still needed, and what is left."""
    kept = tuple(compress(names, used))
    needed = [bool(kept), *(name in kept for name in names if name != "dbias")]
    if not kept:
        return needed, None
    # The results have as many problems as any operand, even one that only a shed result needed.
    operands: list[Any] = list(compress(equation.invars, needed))
    results: list[Any] = list(compress(equation.outvars, used))
    if count_problems(atom.aval.shape for atom in operands) != results[0].aval.shape[0]:
        return [True] * len(needed), equation
    return needed, equation.replace(operands, results, GRADIENTS[kept])


def _define(names: Names) -> Primitive:
    is_whole = names[:2] == ("dx", "dw")
    spec = Spec(
        "conv_backward",
        operands=(_DY, *compress((_W, _X), ("dx" in names, "dw" in names))),
        results=tuple(_RESULTS[name] for name in names),
        target=specs.target("gradops_conv_backward_v1") if is_whole else None,
        lax_route=partial(_apart, names),
        has_parts=True,
    )
    primitive = define(spec)
    define_by_parts(primitive, spec)
    partial_eval.dce_rules[primitive] = partial(_shed, names)
    return primitive


# By the names of its results.
GRADIENTS = {own: _define(own) for count in (1, 2, 3) for own in combinations(_RESULTS, count)}
BOTH, WITH_BIAS = GRADIENTS["dx", "dw"], GRADIENTS["dx", "dw", "dbias"]


def has_one_kernel(platform: str, options: ConvOptions, dy: Any, w: Any, x: Any) -> bool:
    """For the types of the arrays."""
    is_plain = options.padding_mode == "constant" and options.window.rank <= many_axes.KERNEL_AXES
    if not (route.is_cuda(platform) and is_plain and options.groups > 1):
        return False
    # JAX removes no dead code from a program with symbolic sizes.
    if any(map(jax.export.is_symbolic_dim, (*dy.shape, *w.shape, *x.shape))):
        return False
    return route.takes_whole(platform, route.call_for(BOTH, options, dy, w, x))


def gradients(
    options: ConvOptions, dy: jax.Array, w: jax.Array, x: jax.Array, with_bias: bool
) -> Sequence[jax.Array] | None:
    """`dx`, `dw` and perhaps the bias gradient; or None if they are better made one by one."""
    if not has_one_kernel(route.expected_platform(), options, *map(jax.typeof, (dy, w, x))):
        return None
    return (WITH_BIAS if with_bias else BOTH).bind(dy, w, x, options=options)


def _sum_of_terms(options: ConvOptions, *operands: jax.Array) -> jax.Array:
    x, w, x_tangent, w_tangent, *bias_tangent = operands
    return conv_forward(options, x_tangent, w, *bias_tangent) + conv_forward(options, x, w_tangent)


# A layer's whole tangent, for where the primitives are bound without their `custom_vjp`. JAX would
# transpose its terms one by one.
_TANGENT = replace(
    specs.FORWARD,
    name="conv_tangent",
    operands=(_X, _W, *specs.FORWARD.operands),
    target=None,
    lax_route=_sum_of_terms,
    has_parts=True,
)
_tangent_p = define(_TANGENT)
define_by_parts(_tangent_p, _TANGENT)
_jvp_by_terms = ad.primitive_jvps[forward_p]
_transpose_by_terms = ad.primitive_transposes[_tangent_p]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, options: ConvOptions) -> Any:
    given = [tangent for tangent in tangents if not isinstance(tangent, ad.Zero)]
    platform, (x, w, *_) = route.expected_platform(), map(jax.typeof, primals)
    # A shared bias would otherwise be alone in giving the result its problems.
    has_all = count_problems((x.shape, w.shape)) == count_problems(a.shape for a in primals)
    if route.is_cuda(platform) and has_all and not any(type(t) is ad.Zero for t in tangents[:2]):
        (y,) = route.call_for(forward_p, options, x, w).results
        if has_one_kernel(platform, options, y, w, x):
            tangent = _tangent_p.bind(*primals[:2], *given, options=options)
            return forward_p.bind(*primals, options=options), tangent
    return _jvp_by_terms(primals, tangents, options=options)


def _transpose(dy: Any, *operands: Any, options: ConvOptions) -> Sequence[Any]:
    x, w, *tangents = operands
    if isinstance(dy, ad.Zero) or not all(map(ad.is_undefined_primal, tangents)):
        return _transpose_by_terms(dy, *operands, options=options)
    results = (WITH_BIAS if len(tangents) == 3 else BOTH).bind(dy, w, x, options=options)
    return [None, None, *map(sum_if_shared, results, tangents)]


ad.primitive_jvps[forward_p] = _jvp
ad.primitive_transposes[_tangent_p] = _transpose
