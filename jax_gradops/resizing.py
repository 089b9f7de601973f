"""Resizes images, as `jax.image.resize` does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, SupportsIndex

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_gradops._core import arguments
from jax_gradops._core.dtypes import inexact_dtype, strong
from jax_gradops._core.layout import Layout, Parts, Shape
from jax_gradops._core.meshes import operator_body
from jax_gradops._ops.resize import primitives
from jax_gradops._ops.resize.taps import TapOptions, interpolating
from jax_gradops._primitives.custom_vjp import linear_rule
from jax_gradops.adaptive import OutputSize

_RESIZE = linear_rule(primitives.resize, primitives.resize_grad)
_METHODS = {
    "nearest": "nearest",
    **dict.fromkeys(["linear", "bilinear", "trilinear", "triangle"], "linear"),
    **dict.fromkeys(["cubic", "bicubic", "tricubic"], "cubic"),
}
# The program holds a few weights for each cell of an axis.
_MOST_CELLS = 2**22


def resize(
    x: ArrayLike,
    output_size: OutputSize,
    *,
    method: str | jax.image.ResizeMethod = "linear",
    layout: str = "channels_last",
    implementation: str | None = None,
) -> jax.Array:
    """Resizes `x` to `output_size`, with pixels' centres at halves and antialiasing as it shrinks.

    Args:
        x: `(*batch, *spatial, C)`, or `(*batch, C, *spatial)` channels-first. Integers become
            floats, unless the method is "nearest".
        output_size: As in `adaptive_avg_pool`. An axis may have up to 4,194,304 cells.
        method: "nearest", "linear" or "cubic", or another of `jax.image.resize`'s names for those.
        layout: As in `conv`.
        implementation: As in `conv`.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> jg.resize(jnp.array([0.0, 4.0]).reshape(1, 2, 1), 4).ravel().tolist()
    [0.0, 1.0, 3.0, 4.0]
    """
    x, name = arguments.parse_array("x", x), _parse_method(method)
    form = arguments.parse_layout_by_sizes(layout, "x", x.shape, output_size=output_size)
    size = form.split("x", x.shape).spatial
    outputs = arguments.parse_output_size(output_size, size)
    options = _options(name, size, outputs, implementation)
    x = x if name == "nearest" else x.astype(inexact_dtype(x))
    return _run(_RESIZE.chosen_for(x), form, options, x)


def resize_backward(
    dy: ArrayLike,
    x_shape: Sequence[SupportsIndex] | np.ndarray,
    *,
    method: str | jax.image.ResizeMethod = "linear",
    layout: str = "channels_last",
    implementation: str | None = None,
) -> jax.Array:
    """The gradient in `x` of `resize(x, ...)`, given the gradient `dy` of its output.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> dy = jnp.array([4.0, 4.0, 0.0, 0.0]).reshape(1, 4, 1)
    >>> jg.resize_backward(dy, (1, 2, 1)).ravel().tolist()
    [7.0, 1.0]
    """
    dy, shape = arguments.parse_array("dy", dy), arguments.parse_shape("x_shape", x_shape)
    rank = arguments.spelled_rank(layout) or max(min(len(shape) - 2, 3), 1)
    form = arguments.parse_layout(layout, rank, f"x_shape {shape}")
    # One image has a spatial axis where a batch has its examples or its channels.
    if not arguments.spelled_rank(layout) and len(shape) == dy.ndim == rank + 2 <= 4:
        axis = int(form.channels_first)
        form = Layout(form.channels_first, rank + (shape[axis] != dy.shape[axis]))
    batch, size, channels = form.split("x_shape", shape)
    outputs = form.split("dy", dy.shape).spatial
    form.check_dy(dy.shape, Parts(batch, outputs, channels))
    options = _options(_parse_method(method), size, outputs, implementation)
    return _run(primitives.resize_grad, form, options, dy.astype(inexact_dtype(dy)))


def _parse_method(method: Any) -> str:
    name = method.name if isinstance(method, jax.image.ResizeMethod) else method
    return _METHODS[arguments.parse_choice("method", name, list(_METHODS))]


def _options(method: str, size: Shape, outputs: Shape, implementation: object) -> TapOptions:
    if any(jax.export.is_symbolic_dim(n) or n > _MOST_CELLS for n in (*size, *outputs)):
        raise ValueError(
            f"resize takes spatial sizes that are known while tracing, of up to {_MOST_CELLS}; "
            f"got {size} and output_size {outputs}"
        )
    if 0 in size and 0 not in outputs:
        raise ValueError(
            f"x has the spatial size {size}, so there is nothing to resize to {outputs}"
        )
    axes = tuple(map(partial(interpolating, method), size, outputs))
    return TapOptions(arguments.parse_implementation(implementation), axes)


@operator_body(static=3)
def _run(
    run: Callable[..., jax.Array], form: Layout, options: TapOptions, x: jax.Array
) -> jax.Array:
    return form.from_images(run(options, form.to_images(strong(x))), x)
