"""Convolution and its backward pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jax_gradops import _arguments as arguments
from jax_gradops._arguments import Padding, Sizes
from jax_gradops._autodiff import uses_custom_vjp
from jax_gradops._dtypes import as_gradient_of, inexact_dtype
from jax_gradops._layout import Layout, Parts
from jax_gradops._options import ConvOptions
from jax_gradops._primitives.bias import bias_grad
from jax_gradops._primitives.conv import conv_forward, conv_input_grad, conv_weight_grad

Gradients = tuple[jax.Array | None, jax.Array | None, jax.Array | None]
Saved = tuple[jax.Array, jax.Array, jax.Array | None]


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "VALID",
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    layout: str = "channels_last",
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """Convolves `x` with `w` over 1, 2 or 3 spatial axes. As in `lax`, `w` is not flipped.

    Args:
        x: `(*batch, *spatial, C_in)`, or `(*batch, C_in, *spatial)` channels-first, with zero or
            more batch axes.
        w: `(*window, C_in/groups, C_out)`, or `(C_out, C_in/groups, *window)` channels-first.
        bias: `(C_out,)`, or None.
        stride: An int, or one per spatial axis.
        padding: "VALID", "SAME", "SAME_LOWER" or "CAUSAL"; an int; or an int or a `(low, high)`
            pair per spatial axis. Negative padding crops.
        dilation: The distance between taps: an int, or one per spatial axis.
        groups: The number of independent groups of channels; `C_in` makes it depthwise.
        layout: "channels_last" or "channels_first", or a spelling such as "NHWC" or "NCHW".
        precision: As in `lax`. The CPU kernels always use the full precision of the type.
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
    form, options, output = _parse(
        x, w, stride, padding, dilation, groups, layout, precision, implementation
    )
    b = None if bias is None else arguments.parse_array("bias", bias)
    if b is not None and b.shape != (output.channels,):
        raise ValueError(
            f"bias must have shape ({output.channels},), one value per output channel; "
            f"got {b.shape}"
        )
    return _conv(form, options, uses_custom_vjp(x, w, b), x, w, b)


def conv_backward(
    dy: ArrayLike,
    x: ArrayLike,
    w: ArrayLike,
    *,
    output_mask: Sequence[bool] = (True, True, True),
    stride: Sizes = 1,
    padding: Padding = "VALID",
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    layout: str = "channels_last",
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> Gradients:
    """The gradients of `conv(x, w, bias, ...)`, given the gradient `dy` of its output.

    Takes the keyword arguments of `conv`, and is itself differentiable in either mode.

    Args:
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
    form, options, output = _parse(
        x, w, stride, padding, dilation, groups, layout, precision, implementation
    )
    form.check_dy(dy.shape, output)
    if not arguments.is_sequence(output_mask) or len(output_mask) != 3:
        raise ValueError(
            f"output_mask must be three flags, for dx, dw and dbias; got {output_mask!r}"
        )
    mask = tuple(arguments.parse_flag("each entry of output_mask", flag) for flag in output_mask)
    return _conv_backward(form, options, mask, dy, x, w)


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
) -> tuple[Layout, ConvOptions, Parts]:
    """The layout, the options and the output's shape."""
    form = arguments.parse_layout(layout, max(0, w.ndim - 2), f"w of shape {w.shape}")
    batch, input_size, channels = form.split("x", x.shape)
    window_shape, group_channels, filters = form.split_weights(w.shape)
    count = arguments.parse_count("groups", groups)
    if channels != group_channels * count or filters % count or 0 in window_shape:
        wanted = (
            "(C_out, C_in/groups, *window)"
            if form.channels_first
            else "(*window, C_in/groups, C_out)"
        )
        raise ValueError(
            f"w must be {wanted} for layout {layout!r}, with a window that is not empty and "
            f"groups dividing C_in and C_out; got w of shape {w.shape} and groups={count} for x "
            f"of shape {x.shape}, which has C_in={channels}"
        )
    options = ConvOptions(
        arguments.parse_implementation(implementation),
        arguments.parse_window(input_size, window_shape, stride, padding, dilation),
        count,
        arguments.parse_precision(precision),
    )
    return form, options, Parts(batch, options.window.output_size, filters)


# The jits make an eager call one dispatch, and trace a repeated layer once.
@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _conv(
    form: Layout,
    options: ConvOptions,
    custom_vjp: bool,
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
) -> jax.Array:
    dtype = jnp.result_type(x, w) if bias is None else jnp.result_type(x, w, bias)
    if dtype == jnp.bool_:
        raise TypeError("x and w must not both have dtype bool: convert one to a number type")
    y = (_conv_with_vjp if custom_vjp else conv_forward)(
        options,
        form.to_problem(x.astype(dtype)),
        form.weights_to_problem(w.astype(dtype)),
        None if bias is None else bias.astype(dtype).reshape(1, bias.size),
    )
    return form.from_problem(y, form.batch_shape(x))


@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _conv_backward(
    form: Layout,
    options: ConvOptions,
    mask: tuple[bool, ...],
    dy: jax.Array,
    x: jax.Array,
    w: jax.Array,
) -> Gradients:
    dtype = inexact_dtype(dy, x, w)
    dy = form.to_problem(dy.astype(dtype))
    dx = dw = dbias = None
    if mask[0]:
        dx = conv_input_grad(options, dy, form.weights_to_problem(w.astype(dtype)))
        dx = as_gradient_of(form.from_problem(dx, form.batch_shape(x)), x.dtype)
    if mask[1]:
        dw = conv_weight_grad(options, form.to_problem(x.astype(dtype)), dy)
        dw = as_gradient_of(form.weights_from_problem(dw), w.dtype)
    if mask[2]:
        dbias = bias_grad(options, dy)[0]
    return dx, dw, dbias


def _save_for_backward(
    options: ConvOptions, x: CustomVJPPrimal, w: CustomVJPPrimal, bias: CustomVJPPrimal | None
) -> tuple[jax.Array, Saved]:
    """Saves for each gradient a stack of one array, or of none if nobody asked for it.

    None cannot mark those: JAX keeps one residual structure per traced call, and would mix them
    up when a cached trace is differentiated in different arguments.
    """

    def stack(array: jax.Array, wanted: bool) -> jax.Array:
        return array[None] if wanted else jnp.zeros(0)

    y = conv_forward(options, x.value, w.value, None if bias is None else bias.value)
    for_dbias = None if bias is None else stack(bias.value, bias.perturbed)
    return y, (stack(w.value, x.perturbed), stack(x.value, w.perturbed), for_dbias)


def _backward(options: ConvOptions, saved: Saved, dy: Any) -> Gradients:
    if isinstance(dy, SymbolicZero):
        return None, None, None
    w, x, bias = saved
    return (
        conv_input_grad(options, dy, w[0]) if len(w) else None,
        conv_weight_grad(options, x[0], dy) if len(x) else None,
        bias_grad(options, dy) if bias is not None and len(bias) else None,
    )


_conv_with_vjp = jax.custom_vjp(conv_forward, nondiff_argnums=(0,))
_conv_with_vjp.defvjp(_save_for_backward, _backward, symbolic_zeros=True)
