"""Layers whose padding repeats cells, against the same layers padded with zeros."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jax_gradops as jg
from benchmarks.case import CHANNELS_LAST, random_arrays
from benchmarks.conv_cases import stock_conv, weight_shape
from benchmarks.costs.comparison import ENABLED, JG, Comparison, jax_program
from benchmarks.layers import Layer


def _training(conv: Callable[..., jax.Array], x: jax.Array, w: jax.Array, dy: jax.Array) -> Any:
    y, pullback = jax.vjp(conv, x, w)
    return y, *pullback(dy)


def _as_flax_writes_it(layer: Layer, mode: str, x: jax.Array, w: jax.Array) -> jax.Array:
    widths = [(0, 0), *[(layer.padding, layer.padding)] * layer.rank, (0, 0)]
    return stock_conv(replace(layer, padding=0), CHANNELS_LAST, jnp.pad(x, widths, mode), w)


def with_modes(layer: Layer) -> Iterator[Comparison]:
    arrays = random_arrays(layer.dtype, layer.x_shape, weight_shape(layer), layer.y_shape)
    conv = partial(jg.conv, **layer.window_options, groups=layer.groups)
    # Only the results in the middle are the baseline's.
    middle = (slice(None), *(n // 2 for n in layer.out_size))
    for mode in ("reflect", "wrap"):
        subjects = {
            JG: partial(conv, padding_mode=mode),
            ENABLED: partial(_as_flax_writes_it, layer, mode),
        }
        yield Comparison(
            f"{layer.name} forward+backward, {mode}",
            [jax_program(name, partial(_training, f), *arrays) for name, f in subjects.items()],
            [jax_program("zero padding", partial(_training, conv), *arrays)],
            align=lambda ours, zeros: ([ours[0][middle]], [zeros[0][middle]]),
        )
