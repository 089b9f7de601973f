"""Convolutions and windows unlike a network's, which `enable()` must not slow down."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import signal

from benchmarks.case import random_arrays
from benchmarks.contenders import STOCK
from benchmarks.costs.comparison import ENABLED, Comparison, jax_program

Function = Callable[..., Any]


def _conv(x: jax.Array, w: jax.Array) -> jax.Array:
    axes, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // w.shape[-2]
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, axes, groups)


def _window(
    operation: Function, start: float, window: tuple[int, ...], step: bool = False
) -> Function:
    strides = window if step else (1,) * len(window)
    return lambda x: lax.reduce_window(x, start, operation, window, strides, "VALID")


def _gradients(function: Function) -> Function:
    return lambda *arrays: jax.grad(lambda arrays: (function(*arrays) ** 2).sum())(arrays)


def _looped(function: Function) -> Function:
    """Shows the cost of a call within a program, which Python's would hide."""
    return lambda x, *others: lax.map(lambda row: function(row, *others), x)


_max = partial(_window, lax.max, -jnp.inf)
_sum = partial(_window, lax.add, 0.0)
_pool = _max((1, 2, 2, 1), step=True)
_convolve2d = partial(signal.convolve2d, mode="same")
_patches = partial(
    lax.conv_general_dilated_patches, filter_shape=(3, 3), window_strides=(1, 1), padding="SAME"
)

# Name -> the function, then the shapes of its arguments.
PROGRAMS: dict[str, tuple[Any, ...]] = {
    "conv 1x4x4x1": (_conv, (1, 4, 4, 1), (3, 3, 1, 1)),
    "conv 1x8x8x4": (_conv, (1, 8, 8, 4), (3, 3, 4, 4)),
    "conv 1x8x8x4, gradients": (_gradients(_conv), (1, 8, 8, 4), (3, 3, 4, 4)),
    "conv 1x2x2x4 1x1, 100 times": (_looped(_conv), (100, 1, 2, 2, 4), (1, 1, 4, 4)),
    "conv 1x4x4x2, 100 times": (_looped(_conv), (100, 1, 4, 4, 2), (3, 3, 2, 2)),
    "conv 1x1x1x512 1x1": (_conv, (1, 1, 1, 512), (1, 1, 512, 512)),
    "depthwise 1x8x8x4": (_conv, (1, 8, 8, 4), (3, 3, 1, 4)),
    "max pool 1x8x8x4": (_pool, (1, 8, 8, 4)),
    "max pool 1x8x8x4, gradient": (_gradients(_pool), (1, 8, 8, 4)),
    "max pool 1x4x4x2, 100 times": (_looped(_pool), (100, 1, 4, 4, 2)),
    "jnp.convolve 100 by 5": (jnp.convolve, (100,), (5,)),
    "jnp.convolve 100000 by 31": (jnp.convolve, (100_000,), (31,)),
    "jnp.convolve 100000 by 31, gradients": (_gradients(jnp.convolve), (100_000,), (31,)),
    "jnp.correlate 4000 by 2000": (jnp.correlate, (4000,), (2000,)),
    "convolve2d 32x32 by 3x3": (_convolve2d, (32, 32), (3, 3)),
    "convolve2d 512x512 by 5x5": (_convolve2d, (512, 512), (5, 5)),
    "convolve2d 128x128 by 31x31": (_convolve2d, (128, 128), (31, 31)),
    "signal.convolve 32^3 by 3^3": (partial(signal.convolve, method="direct"), (32,) * 3, (3,) * 3),
    "patches 4x8x32x32": (_patches, (4, 8, 32, 32)),
    "cumsum 1000x1000": (partial(jnp.cumsum, axis=1), (1000, 1000)),
    "cummax 100000": (lax.cummax, (100_000,)),
    "moving sum 100000 by 50": (_sum((50,)), (100_000,)),
    "moving max 1000x1000 by 1x5": (_max((1, 5)), (1000, 1000)),
    "moving sum 1000x1000 by 5x1": (_sum((5, 1)), (1000, 1000)),
    "erosion 512x512 by 3x3": (_window(lax.min, jnp.inf, (3, 3)), (512, 512)),
    "block sums 1024x1024 by 2x2": (_sum((2, 2), step=True), (1024, 1024)),
    "row sums 1000x1000": (_sum((1, 1000)), (1000, 1000)),
    "channel sums 8x28x28x96 by 5": (_sum((1, 1, 1, 5)), (8, 28, 28, 96)),
    "moving sum, then tanh": (lambda x: jnp.tanh(_sum((2,))(x * x)), (1_000_000,)),
}


def small_programs() -> Iterator[Comparison]:
    for name, (function, *shapes) in PROGRAMS.items():
        arrays = random_arrays("float32", *shapes)
        enabled, stock = (jax_program(label, function, *arrays) for label in (ENABLED, STOCK))
        yield Comparison(name, [enabled], [stock])
