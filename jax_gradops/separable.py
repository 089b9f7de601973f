"""Depthwise and depthwise-separable convolutions, with Keras' weights."""

from collections.abc import Callable
from dataclasses import replace

import jax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jax_gradops._core import arguments
from jax_gradops._core.arguments import Padding, Sizes
from jax_gradops._core.layout import Layout
from jax_gradops._core.meshes import operator_body
from jax_gradops._ops.conv import calls
from jax_gradops._ops.conv.activations import Activation, parse_activation
from jax_gradops._ops.conv.options import ConvOptions


def depthwise_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "VALID",
    padding_mode: str = "constant",
    dilation: Sizes = 1,
    layout: str = "channels_last",
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """Convolves each channel of `x` with filters of its own.

    The arguments not listed here are those of `conv`.

    Args:
        w: `(*window, C, multiplier)` in either layout. Filter `m` of channel `c` gives output
            channel `c*multiplier + m`.
        bias: `(C*multiplier,)`, or None.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> x = jnp.array([[1.0, 10.0], [2.0, 20.0]])
    >>> jg.depthwise_conv(x, jnp.ones((2, 2, 1))).tolist()
    [[3.0, 30.0]]
    """
    x, w = arguments.parse_array("x", x), arguments.parse_array("w", w)
    shared = stride, padding, dilation, layout, precision, implementation, padding_mode
    form, options = _parse(x, "w", w, *shared)
    b = calls.parse_bias(bias, w.shape[-2] * w.shape[-1])
    return _run(calls.CONV_RULE.chosen_for(x, w, b), form, options, x, w, None, b)


def separable_conv(
    x: ArrayLike,
    depthwise: ArrayLike,
    pointwise: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "VALID",
    padding_mode: str = "constant",
    dilation: Sizes = 1,
    activation: str | Activation | None = None,
    layout: str = "channels_last",
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """`depthwise_conv`, then a convolution with a window of one cell, a bias and an activation.

    The arguments not listed here are those of `conv`, and apply to the depthwise step.

    Args:
        depthwise: `(*window, C, multiplier)` in either layout.
        pointwise: `(1, ..., C*multiplier, filters)` in either layout, with a 1 per spatial axis.
        bias: `(filters,)`, or None.
        activation: None, a callable, or "linear", "relu", "elu", "selu", "sigmoid",
            "hard_sigmoid", "tanh", "softplus", "softsign", "softmax", "gelu" or "silu", defined
            as in Keras 3: "gelu" is exact, and "softmax" is over the last axis in either layout.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> x = jnp.array([[1.0, 10.0], [2.0, 20.0]])
    >>> pointwise = jnp.array([[[1.0, 1.0], [1.0, -1.0]]])
    >>> jg.separable_conv(x, jnp.ones((2, 2, 1)), pointwise, activation="relu").tolist()
    [[33.0, 0.0]]
    """
    x, w = arguments.parse_array("x", x), arguments.parse_array("depthwise", depthwise)
    mixer = arguments.parse_array("pointwise", pointwise)
    shared = stride, padding, dilation, layout, precision, implementation, padding_mode
    form, options = _parse(x, "depthwise", w, *shared)
    leading = (1,) * form.rank + (w.shape[-2] * w.shape[-1],)
    if mixer.shape[:-1] != leading:
        raise ValueError(
            f"pointwise must have shape ({', '.join(map(str, leading))}, filters) to follow "
            f"depthwise of shape {w.shape}; got {mixer.shape}"
        )
    b, activate = calls.parse_bias(bias, mixer.shape[-1]), parse_activation(activation)
    return activate(_run(calls.CONV_RULE.chosen_for(x, w, mixer, b), form, options, x, w, mixer, b))


def _parse(
    x: jax.Array,
    name: str,
    w: jax.Array,
    stride: object,
    padding: object,
    dilation: object,
    layout: object,
    precision: object,
    implementation: object,
    padding_mode: object,
) -> tuple[Layout, ConvOptions]:
    """The layout and the options of the depthwise step, whose weights `w` go by `name`."""
    form = arguments.parse_layout(layout, max(0, w.ndim - 2), f"{name} of shape {w.shape}")
    _, size, channels = form.split("x", x.shape)
    taps = w.shape[:-2]
    if w.shape[-2] != channels or 0 in taps:
        raise ValueError(
            f"{name} must be (*window, C, multiplier) in either layout, with a window that is not "
            f"empty; got shape {w.shape} for x of shape {x.shape}, which has C={channels}"
        )
    window = arguments.parse_window(size, taps, stride, padding, dilation)
    options = calls.parse_options(
        form, window, max(1, channels), precision, implementation, padding_mode
    )
    return form, replace(options, filters_first=False)


@operator_body(static=3)
def _run(
    convolve: Callable[..., jax.Array],
    form: Layout,
    options: ConvOptions,
    x: jax.Array,
    depthwise: jax.Array,
    pointwise: jax.Array | None,
    bias: jax.Array | None,
) -> jax.Array:
    dtype = calls.promoted_dtype(x, depthwise, pointwise, bias)
    *taps, channels, multiplier = depthwise.shape
    w = depthwise.astype(dtype).reshape(1, *taps, channels // options.groups, channels * multiplier)
    y = form.merge_batch(x.astype(dtype))
    if pointwise is not None:
        y = convolve(options, y, w, None)
        one_cell = arguments.parse_window(options.output_size, (1,) * form.rank, 1, 0, 1)
        options = replace(options, window=one_cell, groups=1, padding_mode="constant")
        w = pointwise.astype(dtype)[None]
    y = convolve(options, y, w, calls.to_problem(bias, dtype))
    return form.split_batch(y, form.batch_shape(x))
