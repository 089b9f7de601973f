"""The pools. An average pool is a linear pair, and so is a max pool once it has its winners."""

import jax

from jax_gradops._core.options import WindowOptions
from jax_gradops._ops.pool import specs
from jax_gradops._ops.pool.options import AvgPoolOptions
from jax_gradops._primitives.definition import define
from jax_gradops._primitives.derivatives import define_linear_pair, define_maximum

_max_p, _winners_p = define(specs.MAX), define(specs.MAX_AND_WINNERS)
_gather_p, _scatter_p = define(specs.GATHER), define(specs.SCATTER)
avg_p, avg_grad_p = define(specs.AVG), define(specs.AVG_GRAD)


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
    return avg_p.bind(x, options=options)


def avg_pool_grad(options: AvgPoolOptions, dy: jax.Array) -> jax.Array:
    return avg_grad_p.bind(dy, options=options)


define_maximum(_max_p, _winners_p, _gather)
define_linear_pair(_gather_p, _scatter_p)
define_linear_pair(avg_p, avg_grad_p)
