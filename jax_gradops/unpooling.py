"""Puts a max pool's values back where they came from."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_gradops._core import arguments
from jax_gradops._core.arguments import Sizes
from jax_gradops._core.dtypes import strong
from jax_gradops._core.layout import Layout, flatten_spatial
from jax_gradops._core.meshes import operator_body
from jax_gradops._core.options import ResizeOptions
from jax_gradops._ops.unpool.lax_route import last_of_duplicates
from jax_gradops._ops.unpool.primitives import unpool, unpool_grad
from jax_gradops._primitives.custom_vjp import linear_rule

_UNPOOL = linear_rule(unpool, unpool_grad)


def max_unpool(
    y: ArrayLike,
    indices: ArrayLike,
    output_size: Sizes,
    *,
    repeats: str = "add",
    layout: str = "channels_last",
    implementation: str | None = None,
) -> jax.Array:
    """Zeros of spatial size `output_size`, with each value of `y` added at its index.

    An index out of range, negative ones included, is ignored.

    Args:
        y: `(*batch, *spatial, C)`, or `(*batch, C, *spatial)` channels-first.
        indices: Integers of the shape of `y`, flat over the result's spatial axes, as
            `return_indices=True` gives them.
        output_size: One int per spatial axis, which allows any number of batch axes; or an int,
            which means exactly one batch axis.
        repeats: "add" sums the values of equal indices, which makes this a max pool's gradient.
            With "last", the last in row-major order stays, as in PyTorch, and alone has a gradient.
        layout: As in `conv`.
        implementation: As in `conv`.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> x = jnp.array([1.0, 5.0, 4.0, 2.0]).reshape(1, 4, 1)
    >>> jg.max_unpool(*jg.max_pool(x, 2, return_indices=True), 4).ravel().tolist()
    [0.0, 5.0, 4.0, 0.0]
    """
    y, places = arguments.parse_addends("y", y), _parse_indices(indices)
    if places.shape != y.shape:
        raise ValueError(f"indices must have the shape of y, {y.shape}; got {places.shape}")
    form = arguments.parse_layout_by_sizes(layout, "y", y.shape, output_size=output_size)
    size = arguments.parse_sizes("output_size", output_size, form.rank, least=0)
    arguments.check_indexable("output_size", size)
    route = arguments.parse_implementation(implementation)
    options = ResizeOptions(route, size, form.split("y", y.shape).spatial)
    keeps_last = arguments.parse_choice("repeats", repeats, ("add", "last")) == "last"
    return _run(_UNPOOL.chosen_for(y, places), form, options, keeps_last, y, places)


def _parse_indices(indices: Any) -> jax.Array:
    """As int32, without letting an index that is out of range wrap round into it."""
    # On the host if they are there: JAX would wrap 64-bit integers as it takes them in.
    traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(indices))
    array: Any = arguments.parse_array("indices", indices) if traced else np.asarray(indices)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"indices must be an array of integers; got dtype {array.dtype}")
    limits = jnp.iinfo(array.dtype)
    if limits.max > arguments.INDEX_LIMIT:
        array = array.clip(*np.array([max(limits.min, -1), arguments.INDEX_LIMIT], array.dtype))
    return jnp.asarray(array, jnp.int32)


@operator_body(static=4)
def _run(
    scatter: Callable[..., jax.Array],
    form: Layout,
    options: ResizeOptions,
    keeps_last: bool,
    y: jax.Array,
    indices: jax.Array,
) -> jax.Array:
    places = form.to_images(indices)
    if keeps_last:
        last = last_of_duplicates(flatten_spatial(places), math.prod(options.input_size))
        places = last.reshape(places.shape)
    result = scatter(options, form.to_images(strong(y)), places)
    return form.from_images(result, y)
