"""The pools. An average pool is a linear pair, and so is a max pool once it has its winners."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_gradops._lowering import ffi, lax_pool
from jax_gradops._options import AvgPoolOptions, WindowOptions
from jax_gradops._primitives.definition import define
from jax_gradops._primitives.problems import sum_if_shared
from jax_gradops._winners import no_winner


def _like_y(options: WindowOptions, x: Any, *winners: Any) -> tuple[int, ...]:
    return (x.shape[1], *options.window.output_size, x.shape[-1])


def _like_x(options: WindowOptions, dy: Any, *winners: Any) -> tuple[int, ...]:
    return (dy.shape[1], *options.window.input_size, dy.shape[-1])


_max_p = define("max_pool", _like_y, ffi.MAX_POOL, lax_pool.max_pool, per_example=1)
_winners_p = define(
    "max_pool_winners",
    _like_y,
    ffi.MAX_POOL,
    lax_pool.max_pool_winners,
    per_example=1,
    second_dtype=lambda options: no_winner(options.window).dtype,
)
_gather_p = define(
    "max_pool_gather", _like_y, ffi.MAX_POOL_GATHER, lax_pool.max_pool_gather, per_example=2
)
_scatter_p = define(
    "max_pool_scatter", _like_x, ffi.MAX_POOL_SCATTER, lax_pool.max_pool_scatter, per_example=2
)
_avg_p = define("avg_pool", _like_y, ffi.AVG_POOL, lax_pool.avg_pool, per_example=1)
_avg_grad_p = define(
    "avg_pool_grad", _like_x, ffi.AVG_POOL_GRAD, lax_pool.avg_pool_grad, per_example=1
)


def max_pool(options: WindowOptions, x: jax.Array) -> jax.Array:
    return _max_p.bind(x, options=options)


def max_pool_winners(options: WindowOptions, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    y, winners = _winners_p.bind(x, options=options)
    return y, winners


def max_pool_scatter(options: WindowOptions, dy: jax.Array, winners: jax.Array) -> jax.Array:
    return _scatter_p.bind(dy, winners, options=options)


def avg_pool(options: AvgPoolOptions, x: jax.Array) -> jax.Array:
    return _avg_p.bind(x, options=options)


def avg_pool_grad(options: AvgPoolOptions, dy: jax.Array) -> jax.Array:
    return _avg_grad_p.bind(dy, options=options)


def _winners_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, options: WindowOptions) -> Any:
    y, winners = max_pool_winners(options, *primals)
    tangent = _gather_p.bind(ad.instantiate_zeros(tangents[0]), winners, options=options)
    return (y, winners), (tangent, ad.Zero(jax.typeof(winners).to_tangent_aval()))


def _max_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, options: WindowOptions) -> Any:
    (y, _), (tangent, _) = _winners_jvp(primals, tangents, options=options)
    return y, tangent


def _define_linear(primitive: Primitive, transposed: Primitive) -> None:
    """Rules for a primitive that is linear in its first operand; any other is the winners."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, options: WindowOptions) -> Any:
        result = primitive.bind(*primals, options=options)
        tangent = ad.instantiate_zeros(tangents[0])
        return result, primitive.bind(tangent, *primals[1:], options=options)

    def transpose(cotangent: Any, operand: Any, *winners: Any, options: WindowOptions) -> Any:
        result = None
        if not isinstance(cotangent, ad.Zero):
            result = sum_if_shared(transposed.bind(cotangent, *winners, options=options), operand)
        return [result] + [None] * len(winners)

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose


ad.primitive_jvps[_max_p] = _max_jvp
ad.primitive_jvps[_winners_p] = _winners_jvp
_define_linear(_gather_p, _scatter_p)
_define_linear(_scatter_p, _gather_p)
_define_linear(_avg_p, _avg_grad_p)
_define_linear(_avg_grad_p, _avg_p)
