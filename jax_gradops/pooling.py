"""Max and average pooling, and their backward passes."""

from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex, overload

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_gradops._core import arguments
from jax_gradops._core.arguments import Padding, Sizes
from jax_gradops._core.dtypes import as_gradient_of, inexact_dtype
from jax_gradops._core.geometry import Window
from jax_gradops._core.layout import Layout, Parts, Shape
from jax_gradops._core.meshes import operator_body
from jax_gradops._core.options import WindowOptions
from jax_gradops._ops.pool import primitives
from jax_gradops._ops.pool.calls import average, maximum
from jax_gradops._ops.pool.options import AvgPoolOptions
from jax_gradops._ops.pool.winners import flat_indices
from jax_gradops._primitives.custom_vjp import linear_rule, maximum_rule

_MAX_POOL = maximum_rule(
    primitives.max_pool, primitives.max_pool_winners, primitives.max_pool_scatter
)
_AVG_POOL = linear_rule(primitives.avg_pool, primitives.avg_pool_grad)


@overload
def max_pool(
    x: ArrayLike, window: Sizes, *, return_indices: Literal[False] = False, **options: Any
) -> jax.Array: ...
@overload
def max_pool(
    x: ArrayLike, window: Sizes, *, return_indices: Literal[True], **options: Any
) -> tuple[jax.Array, jax.Array]: ...
@overload
def max_pool(
    x: ArrayLike, window: Sizes, *, return_indices: bool, **options: Any
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
def max_pool(  # type: ignore[misc]  # the overloads abbreviate the options
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "VALID",
    dilation: Sizes = 1,
    rounding: str = "floor",
    return_indices: bool = False,
    layout: str = "channels_last",
    implementation: str | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The largest element of each window, over 1, 2 or 3 spatial axes.

    Of equal elements the first in row-major order wins, and padding never does. A window with a
    NaN gives NaN, and its last NaN takes the gradient. A window with no real element gives `-inf`
    (for integers, the least value), index -1 and no gradient.

    Args:
        x: `(*batch, *spatial, C)`, or `(*batch, C, *spatial)` channels-first.
        window: One int per spatial axis, which allows any number of batch axes; or an int, which
            means exactly one batch axis.
        stride: An int, or one per spatial axis. None means the window.
        padding: As in `conv`. Negative padding crops.
        dilation: The distance between taps: an int, or one per spatial axis.
        rounding: "floor", "ceil" or "round" (half up) of the output size. With "ceil", a last
            window that would start past the input and its low padding is dropped.
        return_indices: Also return each winner's int32 index, flat over the spatial axes.
        layout: As in `conv`.
        implementation: As in `conv`.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> x = jnp.array([1.0, 5.0, 4.0, 2.0]).reshape(1, 4, 1)
    >>> [a.ravel().tolist() for a in jg.max_pool(x, 2, return_indices=True)]
    [[5.0, 4.0], [1, 2]]
    """
    x = arguments.parse_ordered("x", x)
    form, geometry, _ = _parse("x", x.shape, window, stride, padding, dilation, rounding, layout)
    options = WindowOptions(arguments.parse_implementation(implementation), geometry)
    with_indices = arguments.parse_flag("return_indices", return_indices)
    if with_indices:
        arguments.check_indexable("with return_indices, x's spatial axes", geometry.input_size)
    return maximum(_MAX_POOL.chosen_for(x), flat_indices, form, options, with_indices, x)


def max_pool_backward(
    dy: ArrayLike,
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "VALID",
    dilation: Sizes = 1,
    rounding: str = "floor",
    return_indices: bool = False,
    layout: str = "channels_last",
    implementation: str | None = None,
) -> jax.Array:
    """The gradient in `x` of `max_pool(x, window, ...)`, given the gradient `dy` of its values.

    Takes the keyword arguments of `max_pool`, of which `return_indices` changes nothing, and is
    itself differentiable in either mode.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> x = jnp.array([1.0, 5.0, 4.0, 2.0]).reshape(1, 4, 1)
    >>> dy = jnp.array([10.0, 20.0]).reshape(1, 2, 1)
    >>> jg.max_pool_backward(dy, x, 2).ravel().tolist()
    [0.0, 10.0, 20.0, 0.0]
    """
    dy, x = arguments.parse_array("dy", dy), arguments.parse_ordered("x", x)
    form, geometry, output = _parse(
        "x", x.shape, window, stride, padding, dilation, rounding, layout
    )
    form.check_dy(dy.shape, output)
    arguments.parse_flag("return_indices", return_indices)
    options = WindowOptions(arguments.parse_implementation(implementation), geometry)
    return _max_pool_backward(form, options, dy, x)


def avg_pool(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "VALID",
    dilation: Sizes = 1,
    rounding: str = "floor",
    count_include_pad: bool = True,
    divisor: float | None = None,
    layout: str = "channels_last",
    implementation: str | None = None,
) -> jax.Array:
    """The average of each window, over 1, 2 or 3 spatial axes.

    A window with no real element gives 0. Integers are averaged as floats.
    The arguments not listed here are those of `max_pool`.

    Args:
        count_include_pad: Divide by the window's cells in the input or its padding, rather than
            by those in the input alone. Cells that `rounding` adds never count.
        divisor: Divide by this instead.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> x = jnp.array([1.0, 2.0, 3.0, 4.0, 5.0]).reshape(1, 5, 1)
    >>> jg.avg_pool(x, 2, rounding="ceil").ravel().tolist()
    [1.5, 3.5, 5.0]
    """
    x = arguments.parse_array("x", x)
    form, geometry, _ = _parse("x", x.shape, window, stride, padding, dilation, rounding, layout)
    options = _avg_options(geometry, count_include_pad, divisor, implementation)
    return average(_AVG_POOL.chosen_for(x), form, options, x)


def avg_pool_backward(
    dy: ArrayLike,
    x_shape: Sequence[SupportsIndex] | np.ndarray,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "VALID",
    dilation: Sizes = 1,
    rounding: str = "floor",
    count_include_pad: bool = True,
    divisor: float | None = None,
    layout: str = "channels_last",
    implementation: str | None = None,
) -> jax.Array:
    """The gradient in `x` of `avg_pool(x, window, ...)`, given the gradient `dy` of its output.

    Takes the keyword arguments of `avg_pool`, and is itself differentiable in either mode.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> dy = jnp.array([10.0, 20.0]).reshape(1, 2, 1)
    >>> jg.avg_pool_backward(dy, (1, 4, 1), 2).ravel().tolist()
    [5.0, 5.0, 10.0, 10.0]
    """
    dy, shape = arguments.parse_array("dy", dy), arguments.parse_shape("x_shape", x_shape)
    form, geometry, output = _parse(
        "x_shape", shape, window, stride, padding, dilation, rounding, layout
    )
    form.check_dy(dy.shape, output)
    options = _avg_options(geometry, count_include_pad, divisor, implementation)
    return average(primitives.avg_pool_grad, form, options, dy)


def _parse(
    name: str,
    shape: Shape,
    window: Any,
    stride: object,
    padding: object,
    dilation: object,
    rounding: object,
    layout: object,
) -> tuple[Layout, Window, Parts]:
    """The layout, the geometry and the output's shape."""
    form = arguments.parse_layout_by_sizes(layout, name, shape, window=window)
    batch, input_size, channels = form.split(name, shape)
    taps = arguments.parse_sizes("window", window, form.rank)
    arguments.check_indexable("window", taps)
    steps = taps if stride is None else stride
    geometry = arguments.parse_window(input_size, taps, steps, padding, dilation, rounding)
    return form, geometry, Parts(batch, geometry.output_size, channels)


def _avg_options(
    geometry: Window, count_include_pad: object, divisor: object, implementation: object
) -> AvgPoolOptions:
    return AvgPoolOptions(
        arguments.parse_implementation(implementation),
        geometry,
        arguments.parse_flag("count_include_pad", count_include_pad),
        arguments.parse_divisor(divisor),
    )


@operator_body(static=2)
def _max_pool_backward(
    form: Layout, options: WindowOptions, dy: jax.Array, x: jax.Array
) -> jax.Array:
    _, winners = primitives.max_pool_winners(options, form.to_images(lax.stop_gradient(x)))
    dy = form.to_images(dy.astype(inexact_dtype(dy, x)))
    dx = primitives.max_pool_scatter(options, dy, winners)
    return as_gradient_of(form.from_images(dx, x), x.dtype)
