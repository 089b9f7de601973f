"""What the convolutions share once their arguments are known: promotion, layout and gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jax_gradops._core import arguments
from jax_gradops._core.dtypes import as_gradient_of, inexact_dtype
from jax_gradops._core.geometry import Window
from jax_gradops._core.layout import Layout
from jax_gradops._core.meshes import operator_body
from jax_gradops._ops.conv import together
from jax_gradops._ops.conv.bias import bias_grad
from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._ops.conv.primitives import CONV, CONV_TRANSPOSE, Passes
from jax_gradops._primitives.custom_vjp import Rule, make_rule, saved_if

Gradients = tuple[jax.Array | None, jax.Array | None, jax.Array | None]
Saved = tuple[jax.Array, jax.Array, jax.Array | None]


def parse_bias(bias: Any, channels: int) -> jax.Array | None:
    if bias is None:
        return None
    array = arguments.parse_array("bias", bias)
    if array.shape != (channels,):
        raise ValueError(
            f"bias must have shape ({channels},), one value per output channel; got {array.shape}"
        )
    return array


def parse_options(
    form: Layout,
    window: Window,
    groups: int,
    precision: object,
    implementation: object,
    padding_mode: object,
) -> ConvOptions:
    wanted = arguments.parse_implementation(implementation)
    first = form.channels_first
    mode = arguments.parse_padding_mode("padding_mode", padding_mode)
    arguments.check_cells_to_copy(
        "padding_mode", mode, window.input_size, window.padding_low, window.padding_high
    )
    level = arguments.parse_precision(precision)
    return ConvOptions(wanted, window, groups, level, first, first, padding_mode=mode)


def promoted_dtype(*arrays: jax.Array | None) -> np.dtype:
    dtype = jnp.result_type(*(array for array in arrays if array is not None))
    if dtype == jnp.bool_:
        raise TypeError("x and the weights must not all have dtype bool: give one a number type")
    return dtype


def to_problem(array: jax.Array | None, dtype: np.dtype) -> Any:
    """Weights or a bias, with the axis of problems. None stays None."""
    return None if array is None else array.astype(dtype).reshape(1, *array.shape)


@operator_body(static=3)
def forward(
    convolve: Callable[..., jax.Array],
    form: Layout,
    options: ConvOptions,
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
) -> jax.Array:
    dtype = promoted_dtype(x, w, bias)
    operands = form.merge_batch(x.astype(dtype)), to_problem(w, dtype)
    y = convolve(options, *operands, to_problem(bias, dtype))
    return form.split_batch(y, form.batch_shape(x))


@operator_body(static=4, sharded_like=(1, 2, None))
def backward(
    passes: Passes,
    form: Layout,
    options: ConvOptions,
    mask: tuple[bool, ...],
    dy: jax.Array,
    x: jax.Array,
    w: jax.Array,
) -> Gradients:
    dtype = inexact_dtype(dy, x, w)
    dy = form.merge_batch(dy.astype(dtype))
    weights = to_problem(w, dtype) if mask[0] else None
    inputs = form.merge_batch(x.astype(dtype)) if mask[1] else None
    dx, dw, dbias = _gradients(passes, options, dy, weights, inputs, mask[2])
    if dx is not None:
        dx = as_gradient_of(form.split_batch(dx, form.batch_shape(x)), x.dtype)
    if dw is not None:
        dw = as_gradient_of(dw.reshape(w.shape), w.dtype)
    return dx, dw, None if dbias is None else dbias[0]


def _gradients(
    passes: Passes,
    options: ConvOptions,
    dy: jax.Array,
    w: jax.Array | None,
    x: jax.Array | None,
    with_bias: bool,
) -> Gradients:
    """`dx` if `w` is given, and `dw` if `x` is."""
    if passes is CONV and w is not None and x is not None:
        joined = together.gradients(options, dy, w, x, with_bias)
        if joined is not None:
            return joined[0], joined[1], joined[2] if with_bias else None
    return (
        None if w is None else passes.x_grad(options, dy, w),
        None if x is None else passes.w_grad(options, dy, x),
        bias_grad(options, dy) if with_bias else None,
    )


def _rule(passes: Passes) -> Rule:
    def save(
        options: ConvOptions, x: CustomVJPPrimal, w: CustomVJPPrimal, bias: CustomVJPPrimal | None
    ) -> tuple[jax.Array, Saved]:
        y = passes.forward(options, x.value, w.value, None if bias is None else bias.value)
        for_dbias = None if bias is None else saved_if(bias.perturbed, bias.value)
        return y, (saved_if(x.perturbed, w.value), saved_if(w.perturbed, x.value), for_dbias)

    def gradients(options: ConvOptions, saved: Saved, dy: Any) -> Gradients:
        if isinstance(dy, SymbolicZero):
            return None, None, None
        w, x = (stack[0] if len(stack) else None for stack in saved[:2])
        return _gradients(passes, options, dy, w, x, saved[2] is not None and len(saved[2]) > 0)

    return make_rule(passes.forward, save, gradients)


CONV_RULE = _rule(CONV)
CONV_TRANSPOSE_RULE = _rule(CONV_TRANSPOSE)
