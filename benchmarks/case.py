"""A case: the inputs of one pass, a function per library, and the least work that it takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

CHANNELS_LAST = "channels_last"
CHANNELS_FIRST = "channels_first"


class Role(Enum):
    """What an array holds, which decides where its axes go in the other layout."""

    ACTIVATION = auto()
    WEIGHT = auto()

    def channels_first_axes(self, ndim: int) -> tuple[int, ...]:
        """The permutation from channels-last to channels-first."""
        if self is Role.ACTIVATION:
            return (0, ndim - 1, *range(1, ndim - 1))
        return (ndim - 1, ndim - 2, *range(ndim - 2))


@dataclass(frozen=True)
class Case:
    """`ours` and `stock` take a layout, then the inputs in that layout.

    `torch` takes the inputs with channels-first axes, in either memory order.
    """

    pass_name: str
    inputs: Sequence[tuple[Role, np.ndarray]]  # Channels-last.
    output_roles: Sequence[Role]
    ours: Callable[..., Sequence[Any]]
    stock: Callable[..., Sequence[Any]]
    torch: Callable[..., Sequence[Any]]
    flops: float
    least_bytes: float
    tolerance: float = 1e-4  # Largest error over largest value.


def random_arrays(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, dtype=np.float32) for shape in shapes]
