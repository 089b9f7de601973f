"""The specs of unpooling and its transpose.

Both take one spatial axis. Their options are those of the pool that unpooling undoes, so `y` and
the indices have its output size.
"""

from jax_gradops._core.images import input_shape, output_shape
from jax_gradops._core.spec import Operand, Result, Role, Spec, Target, int32
from jax_gradops._ops.unpool import lax_route
from jax_gradops._ops.unpool.cuda import with_images_as_channels

_INDICES = Operand("indices", Role.PER_EXAMPLE, int32)

UNPOOL = Spec(
    "unpool",
    operands=(Operand("y", Role.PER_EXAMPLE), _INDICES),
    results=(Result("unpooled", Role.PER_EXAMPLE, input_shape),),
    target=Target("gradops_unpool_v1", cuda_adapter=with_images_as_channels),
    lax_route=lax_route.unpool,
)
GRAD = Spec(
    "unpool_grad",
    operands=(Operand("unpooled", Role.PER_EXAMPLE), _INDICES),
    results=(Result("y", Role.PER_EXAMPLE, output_shape),),
    target=Target("gradops_unpool_grad_v1"),
    lax_route=lax_route.unpool_grad,
)
