"""The pools. An average pool is a linear pair, and so is a max pool once it has its winners."""

import jax

from jax_gradops._lowering import ffi, lax_pool
from jax_gradops._options import AvgPoolOptions, WindowOptions
from jax_gradops._primitives.definition import define, like_input, like_output
from jax_gradops._primitives.derivatives import define_linear_pair, define_maximum
from jax_gradops._winners import no_winner

_max_p = define("max_pool", like_output, ffi.MAX_POOL, lax_pool.max_pool, per_example=1)
_winners_p = define(
    "max_pool_winners",
    like_output,
    ffi.MAX_POOL,
    lax_pool.max_pool_winners,
    per_example=1,
    second_dtype=lambda options: no_winner(options.window).dtype,
)
_gather_p = define(
    "max_pool_gather", like_output, ffi.MAX_POOL_GATHER, lax_pool.max_pool_gather, per_example=2
)
_scatter_p = define(
    "max_pool_scatter", like_input, ffi.MAX_POOL_SCATTER, lax_pool.max_pool_scatter, per_example=2
)
_avg_p = define("avg_pool", like_output, ffi.AVG_POOL, lax_pool.avg_pool, per_example=1)
_avg_grad_p = define(
    "avg_pool_grad", like_input, ffi.AVG_POOL_GRAD, lax_pool.avg_pool_grad, per_example=1
)


def max_pool(options: WindowOptions, x: jax.Array) -> jax.Array:
    return _max_p.bind(x, options=options)


def max_pool_winners(options: WindowOptions, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    y, winners = _winners_p.bind(x, options=options)
    return y, winners


def max_pool_scatter(options: WindowOptions, dy: jax.Array, winners: jax.Array) -> jax.Array:
    return _scatter_p.bind(dy, winners, options=options)


def _gather(options: WindowOptions, x: jax.Array, winners: jax.Array) -> jax.Array:
    return _gather_p.bind(x, winners, options=options)


def avg_pool(options: AvgPoolOptions, x: jax.Array) -> jax.Array:
    return _avg_p.bind(x, options=options)


def avg_pool_grad(options: AvgPoolOptions, dy: jax.Array) -> jax.Array:
    return _avg_grad_p.bind(dy, options=options)


define_maximum(_max_p, _winners_p, _gather)
define_linear_pair(_gather_p, _scatter_p)
define_linear_pair(_avg_p, _avg_grad_p)
