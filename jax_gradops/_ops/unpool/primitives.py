"""A linear pair, given flat indices: adding values at their cells, and picking those cells.

Both primitives take one spatial axis. Their options are those of the pool that unpooling undoes, so
`y` and the indices have its output size.
"""

import math

import jax
from jax.extend.core import Primitive

from jax_gradops._core.images import input_shape, output_shape
from jax_gradops._core.layout import flatten_spatial, resized
from jax_gradops._core.options import ResizeOptions
from jax_gradops._core.spec import Operand, Result, Role, Spec, Target, int32
from jax_gradops._ops.unpool import lax_route
from jax_gradops._ops.unpool.cuda import with_images_as_channels
from jax_gradops._primitives.definition import define
from jax_gradops._primitives.derivatives import define_linear_pair

_INDICES = Operand("indices", Role.PER_EXAMPLE, int32)

_UNPOOL = Spec(
    "unpool",
    operands=(Operand("y", Role.PER_EXAMPLE), _INDICES),
    results=(Result("unpooled", Role.PER_EXAMPLE, input_shape),),
    target=Target("gradops_unpool_v1", cuda_adapter=with_images_as_channels),
    lax_route=lax_route.unpool,
)
_GRAD = Spec(
    "unpool_grad",
    operands=(Operand("unpooled", Role.PER_EXAMPLE), _INDICES),
    results=(Result("y", Role.PER_EXAMPLE, output_shape),),
    target=Target("gradops_unpool_grad_v1"),
    lax_route=lax_route.unpool_grad,
)

_unpool_p, _grad_p = define(_UNPOOL), define(_GRAD)
define_linear_pair(_unpool_p, _grad_p)


def _bind_flat(primitive: Primitive, options: ResizeOptions, *operands: jax.Array) -> jax.Array:
    sizes = (math.prod(options.input_size),), (math.prod(options.output_size),)
    flat = ResizeOptions(options.implementation, *sizes)
    return primitive.bind(*map(flatten_spatial, operands), options=flat)


def unpool(options: ResizeOptions, y: jax.Array, indices: jax.Array) -> jax.Array:
    result = _bind_flat(_unpool_p, options, y, indices)
    return result.reshape(resized(result, options.input_size))


def unpool_grad(options: ResizeOptions, x: jax.Array, indices: jax.Array) -> jax.Array:
    result = _bind_flat(_grad_p, options, x, indices)
    return result.reshape(resized(result, options.output_size))
