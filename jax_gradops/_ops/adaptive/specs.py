"""The specs of the adaptive pools, whose handlers read both spatial sizes from the arrays."""

from dataclasses import replace

from jax_gradops._core.images import input_shape, output_shape
from jax_gradops._core.spec import Operand, Result, Role, Spec, Target, int32
from jax_gradops._ops.adaptive import lax_route

_X = Operand("x", Role.PER_EXAMPLE)
_Y = Result("y", Role.PER_EXAMPLE, output_shape)

MAX = Spec(
    "adaptive_max_pool",
    operands=(_X,),
    results=(_Y,),
    target=Target("gradops_adaptive_max_pool_v1"),
    lax_route=lax_route.max_pool,
)
# The same handler, which finds the indices if it is given a result for them.
MAX_AND_INDICES = replace(
    MAX,
    name="adaptive_max_pool_winners",
    results=(_Y, Result("indices", Role.PER_EXAMPLE, output_shape, int32)),
    lax_route=lax_route.max_pool_indices,
)
AVG = Spec(
    "adaptive_avg_pool",
    operands=(_X,),
    results=(_Y,),
    target=Target("gradops_adaptive_avg_pool_v1"),
    lax_route=lax_route.avg_pool,
)
AVG_GRAD = Spec(
    "adaptive_avg_pool_grad",
    operands=(Operand("dy", Role.PER_EXAMPLE),),
    results=(Result("dx", Role.PER_EXAMPLE, input_shape),),
    target=Target("gradops_adaptive_avg_pool_grad_v1"),
    lax_route=lax_route.avg_pool_grad,
)
