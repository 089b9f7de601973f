"""Convolution, transposed convolution and their backward pass."""

from collections.abc import Sequence
from typing import SupportsIndex

import jax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jax_gradops._core import arguments
from jax_gradops._core.arguments import Padding, Sizes
from jax_gradops._core.layout import Layout, Parts, Shape
from jax_gradops._ops.conv import calls
from jax_gradops._ops.conv.calls import Gradients
from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._ops.conv.primitives import CONV, CONV_TRANSPOSE


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "VALID",
    padding_mode: str = "constant",
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    layout: str = "channels_last",
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """Convolves `x` with `w` over 1 to 6 spatial axes. As in `lax`, `w` is not flipped.

    Args:
        x: `(*batch, *spatial, C_in)`, or `(*batch, C_in, *spatial)` channels-first, with zero or
            more batch axes.
        w: `(*window, C_in/groups, C_out)`, or `(C_out, C_in/groups, *window)` channels-first.
        bias: `(C_out,)`, or None.
        stride: An int, or one per spatial axis.
        padding: "VALID", "SAME", "SAME_LOWER" or "CAUSAL"; an int; or an int or a `(low, high)`
            pair per spatial axis. Negative padding crops.
        padding_mode: What the padding holds: zeros, or cells of `x` as in the modes of `pad`.
        dilation: The distance between taps: an int, or one per spatial axis.
        groups: The number of independent groups of channels; `C_in` makes it depthwise.
        layout: "channels_last" or "channels_first", or a spelling such as "NHWC" or "NCHW".
        precision: As in `lax`. HIGHEST rules out Winograd's method, which is faster but rounds
            more.
        implementation: None for the best route, "native" for our kernels or an error that says
            why not, "xla" for `lax` operations.

    Returns:
        The output, in the layout of `x` and the promoted type of the arrays.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> x = jnp.array([1.0, 2.0, 3.0, 4.0]).reshape(1, 4, 1)
    >>> w = jnp.array([1.0, 10.0]).reshape(2, 1, 1)
    >>> jg.conv(x, w).ravel().tolist()
    [21.0, 32.0, 43.0]
    """
    x, w = arguments.parse_array("x", x), arguments.parse_array("w", w)
    shared = stride, padding, dilation, groups, layout, precision, implementation
    form, options, output = _parse(x, w, *shared, padding_mode=padding_mode)
    b = calls.parse_bias(bias, output.channels)
    return calls.forward(calls.CONV_RULE.chosen_for(x, w, b), form, options, x, w, b)


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "VALID",
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    layout: str = "channels_last",
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """The input gradient of the `conv` with the same weights and options, plus `bias`.

    An axis of `n` cells becomes one of `(n-1)*stride + dilation*(k-1) + 1 - low - high +
    output_padding` cells. The arguments not listed here are those of `conv`.

    Args:
        w: `(*window, C_out/groups, C_in)`, or `(C_in, C_out/groups, *window)` channels-first.
        padding: That of the `conv`, so positive padding crops the result. "SAME" and
            "SAME_LOWER" give `n*stride` cells.
        output_padding: Cells added at the end of each axis: an int, or one per spatial axis.
            It must be 0 with "SAME" and "SAME_LOWER".

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> x = jnp.array([1.0, 2.0]).reshape(1, 2, 1)
    >>> w = jnp.array([1.0, 10.0, 100.0]).reshape(3, 1, 1)
    >>> jg.conv_transpose(x, w, stride=2).ravel().tolist()
    [1.0, 10.0, 102.0, 20.0, 200.0]
    """
    x, w = arguments.parse_array("x", x), arguments.parse_array("w", w)
    shared = stride, padding, dilation, groups, layout, precision, implementation
    form, options, output = _parse(x, w, *shared, transposed=True, output_padding=output_padding)
    b = calls.parse_bias(bias, output.channels)
    return calls.forward(calls.CONV_TRANSPOSE_RULE.chosen_for(x, w, b), form, options, x, w, b)


def conv_backward(
    dy: ArrayLike,
    x: ArrayLike,
    w: ArrayLike,
    *,
    transposed: bool = False,
    output_mask: Sequence[bool] = (True, True, True),
    stride: Sizes = 1,
    padding: Padding = "VALID",
    padding_mode: str = "constant",
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    layout: str = "channels_last",
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> Gradients:
    """The gradients of `conv(x, w, bias, ...)`, given the gradient `dy` of its output.

    Takes the keyword arguments of `conv`, and is itself differentiable in either mode.

    Args:
        transposed: Differentiate `conv_transpose` instead, which also takes `output_padding`.
        output_mask: Which of `dx`, `dw` and `dbias` to compute.

    Returns:
        `(dx, dw, dbias)`, with None where masked. `dx` and `dw` have the types of `x` and `w`;
        `dbias`, and the gradient of an integer array, have the promoted floating type.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> x = jnp.array([1.0, 2.0, 3.0, 4.0]).reshape(1, 4, 1)
    >>> w = jnp.array([1.0, 10.0]).reshape(2, 1, 1)
    >>> [g.ravel().tolist() for g in jg.conv_backward(jnp.ones((1, 3, 1)), x, w)]
    [[1.0, 11.0, 11.0, 10.0], [6.0, 9.0], [3.0]]
    """
    dy = arguments.parse_array("dy", dy)
    x, w = arguments.parse_array("x", x), arguments.parse_array("w", w)
    transposed = arguments.parse_flag("transposed", transposed)
    shared = stride, padding, dilation, groups, layout, precision, implementation
    form, options, output = _parse(x, w, *shared, transposed, output_padding, padding_mode)
    form.check_dy(dy.shape, output)
    if not arguments.is_sequence(output_mask) or len(output_mask) != 3:
        raise ValueError(
            f"output_mask must be three flags, for dx, dw and dbias; got {output_mask!r}"
        )
    flags = arguments.on_host(output_mask)
    mask = tuple(arguments.parse_flag("each entry of output_mask", flag) for flag in flags)
    return calls.backward(CONV_TRANSPOSE if transposed else CONV, form, options, mask, dy, x, w)


def _parse(
    x: jax.Array,
    w: jax.Array,
    stride: object,
    padding: object,
    dilation: object,
    groups: object,
    layout: object,
    precision: object,
    implementation: object,
    transposed: bool = False,
    output_padding: object = 0,
    padding_mode: object = "constant",
) -> tuple[Layout, ConvOptions, Parts]:
    """The layout, the options and the result's shape."""
    form = arguments.parse_layout(
        layout, max(0, w.ndim - 2), f"w of shape {w.shape}", arguments.MOST_CONV_AXES
    )
    batch, size, _ = form.split(f"for w of shape {w.shape}, x", x.shape)
    count = arguments.parse_count("groups", groups)
    window_shape, filters = _check_weights(form, x, w, count, transposed)
    steps = stride, padding, dilation
    if transposed:
        window = arguments.parse_transposed_window(size, window_shape, *steps, output_padding)
    elif any(arguments.parse_sizes("output_padding", output_padding, form.rank, least=0)):
        raise ValueError(f"output_padding must be 0 unless transposed=True; got {output_padding!r}")
    else:
        window = arguments.parse_window(size, window_shape, *steps)
    options = calls.parse_options(form, window, count, precision, implementation, padding_mode)
    if transposed and options.padding_mode != "constant":
        raise ValueError(
            f"padding_mode must be 'constant' with transposed=True; got {padding_mode!r}"
        )
    result_size = window.input_size if transposed else window.output_size
    return form, options, Parts(batch, result_size, filters)


def _check_weights(
    form: Layout, x: jax.Array, w: jax.Array, groups: int, transposed: bool
) -> tuple[Shape, int]:
    """The window and the result's channels."""
    channels = form.split("x", x.shape).channels
    window_shape, per_group, whole = form.split_weights(w.shape)
    inputs, outputs = (whole, per_group * groups) if transposed else (per_group * groups, whole)
    if channels != inputs or whole % groups or 0 in window_shape:
        split, entire = ("C_out/groups", "C_in") if transposed else ("C_in/groups", "C_out")
        wanted = (
            f"({entire}, {split}, *window) channels-first"
            if form.channels_first
            else f"(*window, {split}, {entire}) channels-last"
        )
        raise ValueError(
            f"w must be {wanted}, with a window that is not empty and groups dividing C_in and "
            f"C_out; got w of shape {w.shape} and groups={groups} for x of shape {x.shape}, "
            f"which has C_in={channels}"
        )
    return window_shape, outputs
