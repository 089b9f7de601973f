"""Pools that are given the size of their result instead of a window."""

from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex, overload

import jax
from jax.typing import ArrayLike

from jax_gradops._core import arguments
from jax_gradops._core.arguments import Sizes
from jax_gradops._core.layout import Layout
from jax_gradops._core.options import ResizeOptions
from jax_gradops._ops.adaptive import primitives
from jax_gradops._ops.pool.calls import average, maximum
from jax_gradops._ops.unpool.primitives import unpool
from jax_gradops._primitives.custom_vjp import linear_rule, maximum_rule

OutputSize = Sizes | Sequence[SupportsIndex | None]

_MAX_POOL = maximum_rule(primitives.max_pool, primitives.max_pool_indices, unpool)
_AVG_POOL = linear_rule(primitives.avg_pool, primitives.avg_pool_grad)


@overload
def adaptive_max_pool(
    x: ArrayLike, output_size: OutputSize, *, return_indices: Literal[False] = False, **options: Any
) -> jax.Array: ...
@overload
def adaptive_max_pool(
    x: ArrayLike, output_size: OutputSize, *, return_indices: Literal[True], **options: Any
) -> tuple[jax.Array, jax.Array]: ...
@overload
def adaptive_max_pool(
    x: ArrayLike, output_size: OutputSize, *, return_indices: bool, **options: Any
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
def adaptive_max_pool(  # type: ignore[misc]  # the overloads abbreviate the options
    x: ArrayLike,
    output_size: OutputSize,
    *,
    return_indices: bool = False,
    layout: str = "channels_last",
    implementation: str | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The largest element of each of `adaptive_avg_pool`'s windows.

    Ties, NaN and `return_indices` are as in `max_pool`.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> x = jnp.array([1.0, 5.0, 4.0, 2.0, 3.0]).reshape(1, 5, 1)
    >>> [a.ravel().tolist() for a in jg.adaptive_max_pool(x, 2, return_indices=True)]
    [[5.0, 4.0], [1, 2]]
    """
    x = arguments.parse_ordered("x", x)
    form, options = _parse(x, output_size, layout, implementation)
    arguments.check_indexable("x's spatial axes", options.input_size)
    with_indices = arguments.parse_flag("return_indices", return_indices)
    return maximum(_MAX_POOL.chosen_for(x), None, form, options, with_indices, x)


def adaptive_avg_pool(
    x: ArrayLike,
    output_size: OutputSize,
    *,
    layout: str = "channels_last",
    implementation: str | None = None,
) -> jax.Array:
    """Averages `x` down, or repeats it up, to `output_size`. Integers are averaged as floats.

    Along an axis that goes from `n` cells to `m`, output `i` covers the cells from `floor(i*n/m)`
    up to, but not including, `ceil((i+1)*n/m)`.

    Args:
        x: `(*batch, *spatial, C)`, or `(*batch, C, *spatial)` channels-first.
        output_size: One int per spatial axis, or None for an axis that keeps its size, which
            allows any number of batch axes; or an int, which means exactly one batch axis.
        layout: As in `conv`.
        implementation: As in `conv`.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> jg.adaptive_avg_pool(jnp.arange(5.0).reshape(1, 5, 1), 3).ravel().tolist()
    [0.5, 2.0, 3.5]
    """
    x = arguments.parse_array("x", x)
    form, options = _parse(x, output_size, layout, implementation)
    return average(_AVG_POOL.chosen_for(x), form, options, x)


def _parse(
    x: jax.Array, output_size: Any, layout: object, implementation: object
) -> tuple[Layout, ResizeOptions]:
    form = arguments.parse_layout_by_sizes(layout, "x", x.shape, output_size=output_size)
    size = form.split("x", x.shape).spatial
    outputs = arguments.parse_output_size(output_size, size)
    return form, ResizeOptions(arguments.parse_implementation(implementation), size, outputs)
