"""Padding, with a constant or with the array's own cells, or cropping; and its backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import ArrayLike

from jax_gradops._core import arguments
from jax_gradops._core.arguments import Sizes
from jax_gradops._core.dtypes import strong
from jax_gradops._core.geometry import padded_shape
from jax_gradops._core.layout import Shape
from jax_gradops._core.meshes import operator_body
from jax_gradops._ops.pad import copies, primitives
from jax_gradops._ops.pad.options import PadOptions
from jax_gradops._primitives.custom_vjp import linear_rule, make_rule, saved_if

PadWidth = Sizes | Sequence[Sizes]


def pad(
    x: ArrayLike,
    pad_width: PadWidth,
    value: ArrayLike = 0,
    *,
    mode: str = "constant",
    implementation: str | None = None,
) -> jax.Array:
    """Surrounds `x`, of any rank, with `value`. Differentiable in both.

    Args:
        pad_width: As in `jnp.pad`: an int or a `(low, high)` pair for all axes, or a pair for
            each. A negative width crops.
        value: A scalar. The result has the promoted type of `x` and `value`.
        mode: "reflect", "symmetric", "edge" or "wrap" copy cells of `x` as in `jnp.pad`, and take
            no `value`. PyTorch's "zeros", "replicate" and "circular" are accepted too.
        implementation: As in `conv`.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> jg.pad(jnp.array([1.0, 2.0, 3.0]), (2, -1), 9).tolist()
    [9.0, 9.0, 1.0, 2.0]
    >>> jg.pad(jnp.array([1.0, 2.0, 3.0]), (2, 0), mode="reflect").tolist()
    [3.0, 2.0, 1.0, 2.0, 3.0]
    """
    x = arguments.parse_array("x", x)
    options = _parse(x, pad_width, implementation)
    _check_result("x", x.shape, options, pad_width)
    if copying := _parse_mode(mode, options, x.shape):
        if isinstance(value, jax.core.Tracer) or np.ndim(value) or value != 0:
            raise ValueError(f"value has no meaning with mode {mode!r}; got {value!r}")
        return _apply_copying(_WITH_COPIES.chosen_for(x), copying, x)
    fill = _parse_value(value, x)
    return _pad(_PAD.chosen_for(x, fill), options, x, fill)


def pad_backward(
    dy: ArrayLike, pad_width: PadWidth, *, mode: str = "constant", implementation: str | None = None
) -> jax.Array:
    """The gradient in `x` of `pad(x, pad_width)`: `dy` without its border, and 0 where cropped.

    With another `mode`, each cell of the border is added to the one that it copies.
    It is itself differentiable in either mode.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> jg.pad_backward(jnp.array([1.0, 2.0, 3.0, 4.0]), (2, -1)).tolist()
    [3.0, 4.0, 0.0]
    """
    dy = arguments.parse_array("dy", dy)
    forward = _parse(dy, pad_width, implementation)
    options = forward.negated
    _check_result("dy", dy.shape, options, pad_width)
    if copying := _parse_mode(mode, forward, padded_shape(dy.shape, options.low, options.high)):
        return _apply_copying(copies.sum_copies, copying, arguments.parse_addends("dy", dy))
    return _pad(primitives.pad, options, dy, np.zeros((), dy.dtype))


def _parse(array: jax.Array, pad_width: object, implementation: object) -> PadOptions:
    route = arguments.parse_implementation(implementation)
    return PadOptions(route, *arguments.parse_pad_width(pad_width, array.ndim))


def _parse_mode(mode: object, options: PadOptions, x_shape: Shape) -> copies.CopyPadOptions | None:
    """None for a constant."""
    name = arguments.parse_padding_mode("mode", mode)
    if name == "constant":
        return None
    arguments.check_cells_to_copy("mode", name, x_shape, options.low, options.high)
    return copies.CopyPadOptions(options.implementation, options.low, options.high, name)


def _check_result(name: str, shape: Shape, options: PadOptions, pad_width: object) -> None:
    if any(size < 0 for size in padded_shape(shape, options.low, options.high)):
        raise ValueError(
            f"pad_width must not remove more cells than {name} of shape {shape} has; "
            f"got {pad_width!r}"
        )


def _parse_value(value: Any, x: jax.Array) -> jax.Array | np.ndarray:
    if isinstance(value, str):
        raise TypeError(f"value must be a number; got {value!r}. Give a mode as mode={value!r}")
    if type(value) not in (bool, int, float, complex):
        array = arguments.parse_array("value", value)
        if array.ndim:
            raise ValueError(f"value must be a scalar; got shape {array.shape}")
        return array
    # The default of 0 must not turn a mask into integers.
    fits_a_mask = x.dtype == bool and isinstance(value, int) and value in (0, 1)
    dtype = x.dtype if fits_a_mask else jnp.result_type(x, type(value)(0))
    try:
        return np.asarray(value, dtype)
    except OverflowError:
        raise ValueError(f"value must lie in the range of {dtype}; got {value!r}") from None


@operator_body(static=2)
def _pad(
    rule: Callable[..., jax.Array], options: PadOptions, x: jax.Array, value: jax.Array
) -> jax.Array:
    dtype = jnp.result_type(x, value)
    y = rule(options, jnp.reshape(x, (1, *x.shape)).astype(dtype), jnp.full(1, value, dtype))
    return y.reshape(y.shape[1:])


@operator_body(static=2)
def _apply_copying(rule: Callable[..., jax.Array], options: PadOptions, x: jax.Array) -> jax.Array:
    y = rule(options, strong(x).reshape(1, *x.shape))
    return y.reshape(y.shape[1:])


def _save(options: PadOptions, x: CustomVJPPrimal, value: CustomVJPPrimal) -> tuple[jax.Array, Any]:
    marks = [saved_if(operand.perturbed, jnp.zeros(0)) for operand in (x, value)]
    return primitives.pad(options, x.value, value.value), marks


def _backward(options: PadOptions, marks: Sequence[jax.Array], dy: Any) -> tuple[Any, ...]:
    return tuple(
        gradient(options, dy) if len(mark) and not isinstance(dy, SymbolicZero) else None
        for gradient, mark in zip((primitives.unpad, primitives.value_grad), marks, strict=True)
    )


_PAD = make_rule(primitives.pad, _save, _backward)
_WITH_COPIES = linear_rule(copies.pad_with_copies, copies.sum_copies)
