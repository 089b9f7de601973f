"""The adaptive pools. The average is a linear pair; the maximum's derivative is unpooling."""

import jax
import numpy as np

from jax_gradops._lowering import ffi, lax_adaptive
from jax_gradops._options import ResizeOptions
from jax_gradops._primitives.definition import define, like_input, like_output
from jax_gradops._primitives.derivatives import define_linear_pair, define_maximum
from jax_gradops._primitives.unpool import unpool_grad

_max_p = define(
    "adaptive_max_pool", like_output, ffi.ADAPTIVE_MAX_POOL, lax_adaptive.max_pool, per_example=1
)
_indices_p = define(
    "adaptive_max_pool_winners",
    like_output,
    ffi.ADAPTIVE_MAX_POOL,
    lax_adaptive.max_pool_indices,
    per_example=1,
    second_dtype=lambda _: np.dtype(np.int32),
)
_avg_p = define(
    "adaptive_avg_pool", like_output, ffi.ADAPTIVE_AVG_POOL, lax_adaptive.avg_pool, per_example=1
)
_avg_grad_p = define(
    "adaptive_avg_pool_grad",
    like_input,
    ffi.ADAPTIVE_AVG_POOL_GRAD,
    lax_adaptive.avg_pool_grad,
    per_example=1,
)
define_maximum(_max_p, _indices_p, unpool_grad)
define_linear_pair(_avg_p, _avg_grad_p)


def max_pool(options: ResizeOptions, x: jax.Array) -> jax.Array:
    return _max_p.bind(x, options=options)


def max_pool_indices(options: ResizeOptions, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    y, indices = _indices_p.bind(x, options=options)
    return y, indices


def avg_pool(options: ResizeOptions, x: jax.Array) -> jax.Array:
    return _avg_p.bind(x, options=options)


def avg_pool_grad(options: ResizeOptions, dy: jax.Array) -> jax.Array:
    return _avg_grad_p.bind(dy, options=options)
