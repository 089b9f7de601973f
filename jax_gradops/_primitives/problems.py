"""The leading axis P of independent problems, and operands that all problems share."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_gradops._core.dtypes import cast, widen


def count_problems(shapes: Iterable[Sequence[int]]) -> int:
    return next((shape[0] for shape in shapes if shape[0] != 1), 1)


def broadcast(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`jnp.broadcast_to`, whose transpose sums half types in float32."""
    if array.shape == shape:
        return array
    return cast(jnp.broadcast_to(widen(array), shape), array.dtype)


def broadcast_problems(array: jax.Array, problems: int) -> jax.Array:
    """`array` with `problems` problems, broadcast if it has one."""
    return broadcast(array, (problems, *array.shape[1:]))


def sum_if_shared(cotangent: jax.Array, operand: Any) -> jax.Array:
    """The cotangent of an undefined primal, from the cotangents of the problems that use it."""
    if cotangent.shape[0] == operand.aval.shape[0]:
        return cotangent
    return widen(cotangent).sum(0, keepdims=True).astype(cotangent.dtype)
