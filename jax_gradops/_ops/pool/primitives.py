"""The pools. An average pool is a linear pair, and so is a max pool once it has its winners."""

from dataclasses import replace
from functools import partial

import numpy as np

from jax_gradops._core.images import (
    DX,
    DY,
    X,
    Y,
    image_spec,
    output_shape,
    window_attributes,
)
from jax_gradops._core.options import WindowOptions
from jax_gradops._core.spec import Attributes, Operand, Result, Role
from jax_gradops._ops.pool import lax_route
from jax_gradops._ops.pool.options import AvgPoolOptions
from jax_gradops._ops.pool.winners import no_winner
from jax_gradops._primitives.definition import as_function, define
from jax_gradops._primitives.derivatives import define_linear_pair, define_maximum


def _winners_dtype(options: WindowOptions, dtype: np.dtype) -> np.dtype:
    return no_winner(options.window).dtype


def _avg_attributes(options: AvgPoolOptions) -> Attributes:
    # A divisor of 0 tells the handler to count cells.
    rule = {"count_include_pad": options.count_include_pad, "divisor": float(options.divisor or 0)}
    return {**window_attributes(options), **rule}


_WINNERS = Operand("winners", Role.PER_EXAMPLE, _winners_dtype)
_max_spec = partial(image_spec, attributes=window_attributes)
_avg_spec = partial(image_spec, attributes=_avg_attributes)

_MAX = _max_spec("max_pool", [X], Y, lax_route.max_pool)
# The same handler, which finds the winners if it is given a result for them.
_MAX_AND_WINNERS = replace(
    _MAX,
    name="max_pool_winners",
    results=(Y, Result("winners", Role.PER_EXAMPLE, output_shape, _winners_dtype)),
    lax_route=lax_route.max_pool_winners,
)
_GATHER = _max_spec("max_pool_gather", [X, _WINNERS], Y, lax_route.max_pool_gather)
_SCATTER = _max_spec("max_pool_scatter", [DY, _WINNERS], DX, lax_route.max_pool_scatter)
_AVG = _avg_spec("avg_pool", [X], Y, lax_route.avg_pool)
_AVG_GRAD = _avg_spec("avg_pool_grad", [DY], DX, lax_route.avg_pool_grad)

_max_p, _winners_p = define(_MAX), define(_MAX_AND_WINNERS)
_gather_p, _scatter_p = define(_GATHER), define(_SCATTER)
_avg_p, _avg_grad_p = define(_AVG), define(_AVG_GRAD)
define_maximum(_max_p, _winners_p, as_function(_gather_p))
define_linear_pair(_gather_p, _scatter_p)
define_linear_pair(_avg_p, _avg_grad_p)

max_pool, max_pool_winners = as_function(_max_p), as_function(_winners_p)
max_pool_scatter = as_function(_scatter_p)
avg_pool, avg_pool_grad = as_function(_avg_p), as_function(_avg_grad_p)
