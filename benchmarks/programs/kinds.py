"""Convolutions and windows as people write them outside networks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import signal

Shape = tuple[int, ...]
# Bytes per element -> how far two routes may differ, relatively. Stock JAX's long sums drift.
TOLERANCES = {2: 0.1, 4: 1e-3, 8: 1e-9}


@dataclass(frozen=True)
class Program:
    """`function` takes `jax.lax` or `jax_gradops.lax`, and then arrays of these shapes."""

    name: str
    function: Callable[..., Any]
    shapes: Sequence[Shape]
    work: int
    dtype: str = "float32"

    def differentiated(self) -> "Program":
        def gradients(ops: ModuleType, *arrays: jax.Array) -> Any:
            y, pull_back = jax.vjp(partial(self.function, ops), *arrays)
            return pull_back(y)

        return replace(self, name=f"{self.name}, gradient", function=gradients)


def _text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def laid_out(first: bool, batch: Any, spatial: Sequence[Any], channels: Any) -> tuple[Any, ...]:
    return (batch, channels, *spatial) if first else (batch, *spatial, channels)


def conv(
    kind: str,
    first: bool,
    x: tuple[int, Shape, int],
    window: Shape,
    filters: int,
    padding: str,
    stride: int = 1,
    groups: int = 1,
) -> Program:
    """`x` is the batch, the spatial size and the channels."""
    batch, size, channels = x
    axes, inputs = "DHW"[-len(size) :], channels // groups
    data = f"NC{axes}" if first else f"N{axes}C"
    numbers = (data, f"OI{axes}" if first else f"{axes}IO", data)

    def function(ops: ModuleType, x: jax.Array, w: jax.Array) -> jax.Array:
        strides = (stride,) * len(size)
        return ops.conv_general_dilated(x, w, strides, padding, None, None, numbers, groups)

    shapes = [
        laid_out(first, *x),
        (filters, inputs, *window) if first else (*window, inputs, filters),
    ]
    lost = [taps - 1 if padding == "VALID" else 0 for taps in window]
    outputs = math.prod(
        max(0, -((n - less) // -stride)) for n, less in zip(size, lost, strict=True)
    )
    name = f"{kind} {data} {_text(shapes[0])} by {_text(shapes[1])} {padding} s{stride}"
    return Program(name, function, shapes, batch * outputs * math.prod(shapes[1]))


def stencil(first: bool, size: Shape, fields: int, taps: int, wrap: bool, steps: int) -> Program:
    """A simulation, in which each field has a stencil of its own."""
    window, padding = (taps,) * len(size), "VALID" if wrap else "SAME"
    step = conv("stencil", first, (1, size, fields), window, fields, padding, groups=fields)
    halo = laid_out(first, (0, 0), [(taps // 2,) * 2] * len(size), (0, 0))

    def function(ops: ModuleType, u: jax.Array, w: jax.Array) -> jax.Array:
        def advance(u: jax.Array, _: None) -> tuple[jax.Array, None]:
            padded = jnp.pad(u, halo, mode="wrap") if wrap else u
            return u + 1e-3 * step.function(ops, padded, w), None

        return lax.scan(advance, u, length=steps)[0]

    work = steps * math.prod(size) * fields * math.prod(window)
    return Program(f"{step.name}, {steps} steps", function, step.shapes, work)


def signal_filter(size: Shape, window: Shape, mode: str) -> Program:
    """`jnp.convolve` or `jax.scipy.signal.convolve2d`."""
    library: Callable[..., jax.Array] = jnp.convolve if len(size) == 1 else signal.convolve2d
    sides = {"valid": lambda k: (0, 0), "full": lambda k: (k - 1, k - 1)}
    padding = [sides.get(mode, lambda k: (k // 2, (k - 1) // 2))(taps) for taps in window]

    def function(ops: ModuleType, x: jax.Array, w: jax.Array) -> jax.Array:
        if ops is lax:
            return library(x, w, mode=mode)
        operands = x[None, None], jnp.flip(w)[None, None]
        return ops.conv_general_dilated(*operands, (1,) * len(size), padding)[0, 0]

    name = f"{library.__name__} {_text(size)} by {_text(window)} {mode}"
    return Program(name, function, [size, window], math.prod(size) * math.prod(window))


def patches(first: bool, x: tuple[int, Shape, int], taps: int, stride: int) -> Program:
    """`conv_general_dilated_patches`, which is a grouped convolution with one-hot weights."""
    channels, window = x[2], (taps, taps)
    filters = channels * taps**2
    layer = conv("patches", first, x, window, filters, "VALID", stride, channels)
    numbers = ("NCHW", "OIHW", "NCHW") if first else ("NHWC", "OIHW", "NHWC")

    def function(ops: ModuleType, x: jax.Array) -> jax.Array:
        if ops is lax:
            return lax.conv_general_dilated_patches(
                x, window, (stride, stride), "VALID", dimension_numbers=numbers
            )
        w = jnp.tile(jnp.eye(taps**2, dtype=x.dtype).reshape(-1, 1, *window), (channels, 1, 1, 1))
        strides = (stride, stride)
        return ops.conv_general_dilated(x, w, strides, "VALID", None, None, numbers, channels)

    return Program(layer.name, function, layer.shapes[:1], layer.work)


def transposed(x: Shape, taps: int, filters: int, stride: int, padding: str) -> Program:
    """As Flax's `ConvTranspose` calls it."""
    shapes = [x, (taps, taps, x[-1], filters)]
    low = taps - 1 if padding == "VALID" else min(taps - 1, -((taps + stride - 2) // -2))
    total = taps + stride - 2 + (max(taps - stride, 0) if padding == "VALID" else 0)

    def function(ops: ModuleType, x: jax.Array, w: jax.Array) -> jax.Array:
        sides, numbers = [(low, total - low)] * 2, ("NHWC", "HWIO", "NHWC")
        return ops.conv_general_dilated(x, w, (1, 1), sides, (stride, stride), None, numbers)

    name = f"transposed NHWC {_text(x)} by {_text(shapes[1])} {padding} s{stride}"
    pixels = math.prod(n * stride + taps for n in x[1:3])
    return Program(name, function, shapes, x[0] * pixels * math.prod(shapes[1]))


def reduction(kind: str, shape: Shape, window: Shape, strides: Shape, padding: str) -> Program:
    """`kind` is "max", "min", "sum" or "average"."""
    combine, start = {"max": (lax.max, -np.inf), "min": (lax.min, np.inf)}.get(kind, (lax.add, 0.0))

    def function(ops: ModuleType, x: jax.Array) -> jax.Array:
        y = ops.reduce_window(x, start, combine, window, strides, padding)
        return y / math.prod(window) if kind == "average" else y

    name = f"{kind} {_text(shape)} by {_text(window)} {padding} s{max(strides)}"
    results = [
        max(0, (n - (taps - 1) * (padding == "VALID") - 1) // stride + 1)
        for n, taps, stride in zip(shape, window, strides, strict=True)
    ]
    return Program(name, function, [shape], math.prod(results) * math.prod(window))
