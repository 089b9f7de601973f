"""Converts between the caller's arrays and the primitives' (P, N, *spatial, C).

P counts independent problems. It is 1 here; only `vmap` makes it larger.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

Shape = tuple[int, ...]


class Parts(NamedTuple):
    batch: Shape
    spatial: Shape
    channels: int


@dataclass(frozen=True)
class Layout:
    channels_first: bool
    rank: int

    def split(self, name: str, shape: Shape) -> Parts:
        batch_rank = len(shape) - self.rank - 1
        if batch_rank < 0:
            form = "(*batch, C, *spatial)" if self.channels_first else "(*batch, *spatial, C)"
            raise ValueError(
                f"{name} must be {form} with {self.rank} spatial axes, so of rank "
                f"{self.rank + 1} or more; got shape {shape}"
            )
        batch, rest = shape[:batch_rank], shape[batch_rank:]
        if self.channels_first:
            return Parts(batch, rest[1:], rest[0])
        return Parts(batch, rest[:-1], rest[-1])

    def check_dy(self, shape: Shape, output: Parts) -> None:
        batch, spatial, channels = output
        wanted = (
            (*batch, channels, *spatial) if self.channels_first else (*batch, *spatial, channels)
        )
        if shape != wanted:
            raise ValueError(f"dy must have the shape of the output, {wanted}; got {shape}")

    def split_weights(self, shape: Shape) -> tuple[Shape, int, int]:
        """The window, the input channels per group and the output channels."""
        if self.channels_first:
            return shape[2:], shape[1], shape[0]
        return shape[:-2], shape[-2], shape[-1]

    def batch_shape(self, array: jax.Array) -> Shape:
        return array.shape[: -self.rank - 1]

    def to_problem(self, array: jax.Array) -> jax.Array:
        batch = self.batch_shape(array)
        array = array.reshape(1, math.prod(batch), *array.shape[len(batch) :])
        return jnp.moveaxis(array, 2, -1) if self.channels_first else array

    def from_problem(self, array: jax.Array, batch: Shape) -> jax.Array:
        if self.channels_first:
            array = jnp.moveaxis(array, -1, 2)
        return array.reshape(*batch, *array.shape[2:])

    def weights_to_problem(self, w: jax.Array) -> jax.Array:
        if self.channels_first:
            w = jnp.moveaxis(w, (0, 1), (-1, -2))
        return w.reshape(1, *w.shape)

    def weights_from_problem(self, w: jax.Array) -> jax.Array:
        w = w.reshape(w.shape[1:])
        return jnp.moveaxis(w, (-1, -2), (0, 1)) if self.channels_first else w
