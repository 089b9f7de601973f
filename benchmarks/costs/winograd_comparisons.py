"""Winograd's method against the direct one, on data for which it hands tiles over."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import jax_gradops as jg
from benchmarks.case import random_arrays
from benchmarks.conv_cases import weight_shape
from benchmarks.costs.comparison import JG, Comparison, jax_program
from benchmarks.layers import Layer

BLANK_SHARE = 0.8


def _blank_round_a_shape(x: np.ndarray) -> np.ndarray:
    size = x.shape[1:-1]
    share = (1 - BLANK_SHARE) ** (1 / len(size))
    shape = (slice(None), *(slice(n // 3, n // 3 + round(share * n)) for n in size))
    blank = np.zeros_like(x)
    blank[shape] = x[shape]
    return blank


def _blank_here_and_there(x: np.ndarray) -> np.ndarray:
    return x * (np.random.default_rng(0).random((*x.shape[:-1], 1)) >= BLANK_SHARE)


def _fading(x: np.ndarray) -> np.ndarray:
    """Each of four rows is so much fainter than the one before that no tile is even."""
    scales = np.float32(30.0) ** -(np.arange(x.shape[1]) % 4)
    return x * scales.reshape(-1, *(1,) * (x.ndim - 2)).astype(x.dtype)


def on_structured_data(layer: Layer) -> Iterator[Comparison]:
    x, w = random_arrays(layer.dtype, layer.x_shape, weight_shape(layer))
    conv = partial(jg.conv, **layer.window_options, groups=layer.groups)
    inputs = {
        "ordinary": (x, w),
        "blank round a shape": (_blank_round_a_shape(x), w),
        "blank here and there": (_blank_here_and_there(x), w),
        "every tile uneven": (_fading(x), w),
        "integer weights": (x, w.round()),
    }
    for name, arrays in inputs.items():
        yield Comparison(
            f"{layer.name} forward, {name}",
            [jax_program(JG, conv, *arrays)],
            [jax_program("direct method", partial(conv, precision="highest"), *arrays)],
        )
