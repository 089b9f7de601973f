"""Twins of `jax.lax`'s convolution and window reduction, which run on our kernels.

They need no `enable()`, and support every transformation that `lax`'s do, forward mode included.
What the kernels cannot serve goes to `lax`, and `jax_gradops.explain` says why.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_gradops._dropin.twin import call_on_kernels

__all__ = ["conv_general_dilated", "reduce_window"]


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`. It fits the `conv_general_dilated=` of Flax's layers.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> x, w = jnp.array([[[1.0, 2.0, 3.0]]]), jnp.array([[[1.0, 10.0]]])
    >>> jg.lax.conv_general_dilated(x, w, (1,), "VALID").tolist()
    [[[21.0, 32.0]]]
    """
    convolve = partial(
        lax.conv_general_dilated,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    return call_on_kernels(convolve, lhs, rhs)


def reduce_window(
    operand: Any,
    init_value: Any,
    computation: Callable[..., Any],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: str | Sequence[tuple[int, int]] = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Any:
    """`jax.lax.reduce_window`. The kernels serve max, min and add, with any initial value.

    >>> import jax, jax.numpy as jnp, jax_gradops as jg
    >>> x = jnp.array([1.0, 5.0, 4.0, 2.0])
    >>> jg.lax.reduce_window(x, -jnp.inf, jax.lax.max, (2,), (2,)).tolist()
    [5.0, 4.0]
    """
    window = window_dimensions, window_strides, padding, base_dilation, window_dilation
    start = jax.tree.map(_on_host, init_value)
    return call_on_kernels(lambda x: lax.reduce_window(x, start, computation, *window), operand)


def _on_host(value: Any) -> Any:
    """`lax` compares it with the reduction's identity, which it cannot do while we trace that."""
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return np.asarray(value) if is_concrete else value
