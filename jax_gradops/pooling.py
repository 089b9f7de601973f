"""Max and average pooling, and their backward passes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, SupportsIndex, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import ArrayLike

from jax_gradops import _arguments as arguments
from jax_gradops._arguments import Padding, Sizes
from jax_gradops._autodiff import uses_custom_vjp
from jax_gradops._dtypes import as_gradient_of, inexact_dtype
from jax_gradops._geometry import Window
from jax_gradops._layout import Layout, Parts, Shape
from jax_gradops._options import AvgPoolOptions, WindowOptions
from jax_gradops._primitives import pool as primitives
from jax_gradops._winners import flat_indices

_INT32_MAX = 2**31 - 1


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
    x = arguments.parse_array("x", x)
    form, geometry, _ = _parse("x", x.shape, window, stride, padding, dilation, rounding, layout)
    options = _max_options(x, geometry, implementation)
    with_indices = arguments.parse_flag("return_indices", return_indices)
    if with_indices and math.prod(geometry.input_size) > _INT32_MAX:
        raise ValueError(
            f"return_indices gives int32 indices, so x must have at most {_INT32_MAX} spatial "
            f"cells; got shape {x.shape}"
        )
    return _max_pool(form, options, uses_custom_vjp(x), with_indices, x)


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
    dy, x = arguments.parse_array("dy", dy), arguments.parse_array("x", x)
    form, geometry, output = _parse(
        "x", x.shape, window, stride, padding, dilation, rounding, layout
    )
    form.check_dy(dy.shape, output)
    arguments.parse_flag("return_indices", return_indices)
    return _max_pool_backward(form, _max_options(x, geometry, implementation), dy, x)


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
    rule = _avg_pool_with_vjp if uses_custom_vjp(x) else primitives.avg_pool
    return _average(rule, form, options, x)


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
    return _average(primitives.avg_pool_grad, form, options, dy)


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
    if arguments.is_sequence(window):
        form = arguments.parse_layout(layout, len(window), f"window {window!r}")
    else:
        source = f"window {window!r} (an int: one batch axis) with {name} of shape {shape}"
        form = arguments.parse_layout(layout, max(0, len(shape) - 2), source)
    batch, input_size, channels = form.split(name, shape)
    taps = arguments.parse_sizes("window", window, form.rank)
    steps = taps if stride is None else stride
    geometry = arguments.parse_window(input_size, taps, steps, padding, dilation, rounding)
    return form, geometry, Parts(batch, geometry.output_size, channels)


def _max_options(x: jax.Array, geometry: Window, implementation: object) -> WindowOptions:
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"x must be real, as complex numbers have no order; got dtype {x.dtype}")
    if geometry.taps > _INT32_MAX:
        raise ValueError(f"window must have at most {_INT32_MAX} cells; got {geometry.shape}")
    return WindowOptions(arguments.parse_implementation(implementation), geometry)


def _avg_options(
    geometry: Window, count_include_pad: object, divisor: object, implementation: object
) -> AvgPoolOptions:
    return AvgPoolOptions(
        arguments.parse_implementation(implementation),
        geometry,
        arguments.parse_flag("count_include_pad", count_include_pad),
        arguments.parse_divisor(divisor),
    )


# The jits make an eager call one dispatch, and trace a repeated layer once.
@partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _max_pool(
    form: Layout, options: WindowOptions, custom_vjp: bool, with_indices: bool, x: jax.Array
) -> jax.Array | tuple[jax.Array, jax.Array]:
    rule = _max_pool_with_vjp if custom_vjp else _bind_max_pool
    y, winners = rule(options, with_indices, form.to_problem(x))
    batch = form.batch_shape(x)
    y = form.from_problem(y, batch)
    if winners is None:
        return y
    return y, form.from_problem(flat_indices(winners, options.window), batch)


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _max_pool_backward(
    form: Layout, options: WindowOptions, dy: jax.Array, x: jax.Array
) -> jax.Array:
    _, winners = primitives.max_pool_winners(options, form.to_problem(lax.stop_gradient(x)))
    dy = form.to_problem(dy.astype(inexact_dtype(dy, x)))
    dx = primitives.max_pool_scatter(options, dy, winners)
    return as_gradient_of(form.from_problem(dx, form.batch_shape(x)), x.dtype)


@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _average(rule: Any, form: Layout, options: AvgPoolOptions, array: jax.Array) -> jax.Array:
    """Applies `rule`, the average pool or its transpose, in the caller's layout."""
    array = array.astype(inexact_dtype(array))
    return form.from_problem(rule(options, form.to_problem(array)), form.batch_shape(array))


def _bind_max_pool(
    options: WindowOptions, with_winners: bool, x: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    if with_winners:
        return primitives.max_pool_winners(options, x)
    return primitives.max_pool(options, x), None


def _save_winners(
    options: WindowOptions, with_winners: bool, x: CustomVJPPrimal
) -> tuple[tuple[jax.Array, jax.Array | None], jax.Array]:
    y, winners = primitives.max_pool_winners(options, x.value)
    return (y, winners if with_winners else None), winners


def _scatter_to_winners(
    options: WindowOptions, with_winners: bool, winners: jax.Array, cotangents: Any
) -> tuple[jax.Array | None]:
    dy, _ = cotangents
    if isinstance(dy, SymbolicZero):
        return (None,)
    return (primitives.max_pool_scatter(options, dy, winners),)


_max_pool_with_vjp = jax.custom_vjp(_bind_max_pool, nondiff_argnums=(0, 1))
_max_pool_with_vjp.defvjp(_save_winners, _scatter_to_winners, symbolic_zeros=True)

_avg_pool_with_vjp = jax.custom_vjp(primitives.avg_pool, nondiff_argnums=(0,))
_avg_pool_with_vjp.defvjp(
    lambda options, x: (primitives.avg_pool(options, x), None),
    lambda options, _, dy: (primitives.avg_pool_grad(options, dy),),
)
