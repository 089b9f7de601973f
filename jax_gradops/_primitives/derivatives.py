"""Derivative rules that several families of primitives share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_gradops._core.options import Options
from jax_gradops._core.spec import Spec
from jax_gradops._primitives.problems import sum_if_shared


def _define_linear(primitive: Primitive, transposed: Primitive) -> None:
    def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, options: Options) -> Any:
        result = primitive.bind(*primals, options=options)
        tangent = ad.instantiate_zeros(tangents[0])
        return result, primitive.bind(tangent, *primals[1:], options=options)

    def transpose(cotangent: Any, operand: Any, *winners: Any, options: Options) -> Any:
        result = None
        if not isinstance(cotangent, ad.Zero):
            result = sum_if_shared(transposed.bind(cotangent, *winners, options=options), operand)
        return [result] + [None] * len(winners)

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose


def define_linear_pair(first: Primitive, second: Primitive) -> None:
    """Each is the other's transpose in its first operand; any other operand is the winners."""
    _define_linear(first, second)
    _define_linear(second, first)


def define_maximum(
    values: Primitive, values_and_winners: Primitive, gather: Callable[..., jax.Array]
) -> None:
    """A max pool, whose tangent is `gather(options, x's tangent, winners)`."""

    def both_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, options: Options) -> Any:
        y, winners = values_and_winners.bind(*primals, options=options)
        tangent = gather(options, ad.instantiate_zeros(tangents[0]), winners)
        return (y, winners), (tangent, ad.Zero(jax.typeof(winners).to_tangent_aval()))

    def values_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, options: Options) -> Any:
        (y, _), (tangent, _) = both_jvp(primals, tangents, options=options)
        return y, tangent

    ad.primitive_jvps[values] = values_jvp
    ad.primitive_jvps[values_and_winners] = both_jvp


def define_by_parts(primitive: Primitive, spec: Spec) -> None:
    """For a primitive that has parts: its derivatives are theirs."""

    def of_some(options: Options, operands: Sequence[Any], values: dict[int, Any]) -> Any:
        arrays = (values.get(place, operand) for place, operand in enumerate(operands))
        results = jax.tree.leaves(spec.lax_route(options, *arrays))
        return results if primitive.multiple_results else results[0]

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, options: Options) -> Any:
        given = {place: t for place, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
        varied = {place: primals[place] for place in given}
        return jax.jvp(partial(of_some, options, primals), [varied], [given])

    def transpose(cotangents: Any, *operands: Any, options: Options) -> Any:
        linear = {place: a.aval for place, a in enumerate(operands) if ad.is_undefined_primal(a)}
        if primitive.multiple_results:
            arrays = list(map(ad.instantiate_zeros, cotangents))
        else:
            arrays = ad.instantiate_zeros(cotangents)
        (results,) = jax.linear_transpose(partial(of_some, options, operands), linear)(arrays)
        return [results.get(place) for place in range(len(operands))]

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
