"""A case: the inputs of one pass, a function per library, and the least work that it takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import jax.numpy as jnp
import numpy as np

CHANNELS_LAST = "channels_last"
CHANNELS_FIRST = "channels_first"
LAYOUTS = (CHANNELS_LAST, CHANNELS_FIRST)

# Larger arrays, which only a GPU gets, repeat. A prime, so that no two images or rows are alike.
MOST_DRAWN = 17_305_667

Function = Callable[..., Sequence[Any]]


class Role(Enum):
    """What an array holds, which decides where its axes go in the other layout."""

    ACTIVATION = auto()
    WEIGHT = auto()
    COLUMNS = auto()  # (N, *out, taps, C), or (N, C, taps, *out).

    def channels_first_axes(self, ndim: int) -> tuple[int, ...]:
        """The permutation from channels-last to channels-first."""
        if self is Role.ACTIVATION:
            return (0, ndim - 1, *range(1, ndim - 1))
        if self is Role.COLUMNS:
            return (0, ndim - 1, ndim - 2, *range(1, ndim - 2))
        return (ndim - 1, ndim - 2, *range(ndim - 2))


@dataclass(frozen=True)
class Case:
    """`ours` and `stock` take a layout, then the inputs in that layout.

    `torch` takes the inputs with channels-first axes, in either memory order. Each peer lists the
    ways of writing the pass that are worth trying, and its fastest counts.
    """

    pass_name: str
    inputs: Sequence[tuple[Role, np.ndarray]]  # Channels-last.
    output_roles: Sequence[Role]
    ours: Function
    stock: Sequence[Function]
    torch: Sequence[Function]
    flops: float
    least_bytes: float
    # Like `ours`, with a call for each gradient.
    apart: Function | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.inputs[0][1].dtype

    def widened(self, dtype: type[np.floating]) -> "Case":
        """The same pass on the same values."""
        inputs = [(role, array.astype(dtype, copy=False)) for role, array in self.inputs]
        growth = np.dtype(dtype).itemsize / self.dtype.itemsize
        return replace(self, inputs=inputs, least_bytes=self.least_bytes * growth)


def random_arrays(dtype: str, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    # Values that float32 holds exactly would hide a float64 kernel that narrows its inputs.
    drawn = np.float64 if dtype == "float64" else np.float32

    def draw(shape: tuple[int, ...]) -> np.ndarray:
        values = rng.standard_normal(min(math.prod(shape), MOST_DRAWN), dtype=drawn)
        return np.resize(values.astype(jnp.dtype(dtype), copy=False), shape)

    return list(map(draw, shapes))


def spatial_axes(layout: str, rank: int) -> range:
    first = 1 if layout == CHANNELS_LAST else 2
    return range(first, first + rank)


def activation_shape(
    layout: str, batch: int, size: Sequence[int], channels: int
) -> tuple[int, ...]:
    return (batch, *on_all_axes(layout, size, channels)[1:])


def on_all_axes(layout: str, spatial: Sequence[Any], other: Any) -> tuple[Any, ...]:
    """A value per axis of an activation, with `other` for its batch and its channels."""
    return (other, *spatial, other) if layout == CHANNELS_LAST else (other, other, *spatial)
