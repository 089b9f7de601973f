"""A linear pair, given flat indices: adding values at their cells, and picking those cells."""

import math

import jax
from jax.extend.core import Primitive

from jax_gradops._layout import flatten_spatial, resized
from jax_gradops._lowering import ffi, lax_unpool
from jax_gradops._options import ResizeOptions
from jax_gradops._primitives.definition import define, like_input, like_output
from jax_gradops._primitives.derivatives import define_linear_pair

# Both take one spatial axis. As in the pool that they undo, the indices have the output's size.
_unpool_p = define("unpool", like_input, ffi.UNPOOL, lax_unpool.unpool, per_example=2)
_grad_p = define("unpool_grad", like_output, ffi.UNPOOL_GRAD, lax_unpool.unpool_grad, per_example=2)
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
