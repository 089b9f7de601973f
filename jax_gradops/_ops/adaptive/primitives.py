"""The adaptive pools. The average is a linear pair; the maximum's derivative is unpooling.

The handlers read both spatial sizes from the arrays.
"""

from dataclasses import replace

from jax_gradops._core.images import DX, DY, X, Y, image_spec, output_shape
from jax_gradops._core.spec import Result, Role, int32
from jax_gradops._ops.adaptive import lax_route
from jax_gradops._ops.unpool.primitives import unpool_grad
from jax_gradops._primitives.definition import as_function, define
from jax_gradops._primitives.derivatives import define_linear_pair, define_maximum

_MAX = image_spec("adaptive_max_pool", [X], Y, lax_route.max_pool)
# The same handler, which finds the indices if it is given a result for them.
_MAX_AND_INDICES = replace(
    _MAX,
    name="adaptive_max_pool_winners",
    results=(Y, Result("indices", Role.PER_EXAMPLE, output_shape, int32)),
    lax_route=lax_route.max_pool_indices,
)
_AVG = image_spec("adaptive_avg_pool", [X], Y, lax_route.avg_pool)
_AVG_GRAD = image_spec("adaptive_avg_pool_grad", [DY], DX, lax_route.avg_pool_grad)

_max_p, _indices_p = define(_MAX), define(_MAX_AND_INDICES)
_avg_p, _avg_grad_p = define(_AVG), define(_AVG_GRAD)
define_maximum(_max_p, _indices_p, unpool_grad)
define_linear_pair(_avg_p, _avg_grad_p)

max_pool, max_pool_indices = as_function(_max_p), as_function(_indices_p)
avg_pool, avg_pool_grad = as_function(_avg_p), as_function(_avg_grad_p)
