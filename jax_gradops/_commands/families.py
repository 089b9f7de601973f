"""The layers that `check` runs for each family of kernels.

Batches and channels are even, or bfloat16 would never reach the dot instructions.
"""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gradops._commands import reference
from jax_gradops.adaptive import adaptive_avg_pool, adaptive_max_pool
from jax_gradops.convolution import conv, conv_transpose
from jax_gradops.padding import pad
from jax_gradops.patches import im2col
from jax_gradops.pooling import avg_pool, max_pool
from jax_gradops.unpooling import max_unpool

_BATCH, _SIZE, _CHANNELS = 4, 26, 48
_IMAGES = (_BATCH, _SIZE, _SIZE, _CHANNELS)
_EPSILON = 1e-5


class Kind(enum.Enum):
    """What its rounding errors are measured against."""

    SUMS = enum.auto()  # The sum of the magnitudes of each result's own terms.
    MAXIMA = enum.auto()  # The same, with the winners as they are.
    PROGRAM = enum.auto()  # The largest result. It is written in `lax`, and runs under `enable()`.


class Case(NamedTuple):
    name: str
    # Of the arrays. Unless it is a PROGRAM, it also takes `implementation`.
    run: Callable[..., jax.Array]
    reference: Callable[..., reference.WithPullback]
    shapes: dict[str, tuple[int, ...]]
    kind: Kind = Kind.SUMS
    is_cpu_only: bool = False


def _conv(
    taps: int, stride: int = 1, groups: int = 1, channels: int = _CHANNELS, **options: Any
) -> Case:
    steps: dict[str, Any] = {"stride": stride, "padding": taps // 2}
    filters = _CHANNELS if groups > 1 else 64
    shapes = {
        "x": (*_IMAGES[:3], channels),
        "w": (taps, taps, channels // groups, filters),
        "bias": (filters,),
    }
    run = partial(conv, groups=groups, **steps, **options)
    name = f"{taps}x{taps} conv at stride {stride}"
    return Case(name, run, partial(reference.conv, **steps), shapes)


def _transposed() -> Case:
    run = partial(conv_transpose, stride=2, padding=1)
    expected = partial(reference.conv_transpose, stride=2, padding=1)
    shapes = {"x": (_BATCH, 14, 14, 64), "w": (4, 4, _CHANNELS, 64), "bias": (_CHANNELS,)}
    return Case("conv_transpose", run, expected, shapes)


def _windowed(
    operator: Callable[..., Any], expected: Callable[..., Any], cells: Any, **options: Any
) -> Case:
    kind = Kind.MAXIMA if expected is reference.maximum else Kind.SUMS
    run = partial(operator, **options)
    return Case(operator.__name__, run, partial(expected, cells=cells), {"x": _IMAGES}, kind)


def _pad(mode: str) -> Case:
    border = {"constant_values": -1} if mode == "constant" else {}
    cells = np.pad(np.arange(_SIZE), (2, 1), mode, **border)[:, None]  # type: ignore[call-overload]
    widths = ((0, 0), (2, 1), (2, 1), (0, 0))
    case = _windowed(pad, reference.copy, cells, pad_width=widths, mode=mode)
    return case._replace(name=f"{mode} pad", is_cpu_only=mode != "constant")


def _unpool() -> Case:
    shape = (_BATCH, _SIZE // 2, _SIZE // 2, _CHANNELS)
    within_window = np.random.default_rng(0).integers(2, size=(2, *shape))
    row, column = 2 * np.indices(shape)[1:3] + within_window
    indices = (row * _SIZE + column).astype(np.int32)
    run = partial(max_unpool, indices=indices, output_size=_SIZE)
    expected = partial(reference.unpool, indices=indices, size=_SIZE)
    return Case("max_unpool", run, expected, {"x": shape})


def _block(x: jax.Array, w: jax.Array, scale: jax.Array, dense: jax.Array) -> jax.Array:
    layouts = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layouts)
    y = y.astype(jnp.float32)
    centred = y - y.mean((0, 1, 2))
    normal = centred * lax.rsqrt((centred**2).mean((0, 1, 2)) + _EPSILON)
    return jax.nn.silu(normal * scale.astype(jnp.float32)).astype(x.dtype) @ dense


def _fusion() -> Case:
    shapes = {"x": _IMAGES, "w": (3, 3, _CHANNELS, 64), "scale": (64,), "dense": (64, 32)}
    expected = partial(reference.block, epsilon=_EPSILON)
    return Case("conv, norm, SiLU and dense layer", _block, expected, shapes, Kind.PROGRAM, True)


def families() -> dict[str, list[Case]]:
    halving, adaptive = reference.windows(_SIZE, 3, 2, 1), reference.adaptive_windows(_SIZE, 7)
    window = {"window": 3, "stride": 2, "padding": 1}
    return {
        "dense": [_conv(3, precision="highest"), _conv(1)],
        "winograd": [_conv(3)],
        "strided": [_conv(3, stride=2), _conv(7, stride=2, channels=3)],
        "grouped": [_conv(3, groups=12)],
        "depthwise": [_conv(3, groups=_CHANNELS), _conv(5, stride=2, groups=_CHANNELS)],
        "transposed": [_transposed()],
        "pool": [
            _windowed(max_pool, reference.maximum, halving, **window),
            _windowed(avg_pool, reference.average, halving, count_include_pad=False, **window),
        ],
        "adaptive": [
            _windowed(adaptive_max_pool, reference.maximum, adaptive, output_size=7),
            _windowed(adaptive_avg_pool, reference.average, adaptive, output_size=7),
        ],
        "patches": [_windowed(im2col, reference.copy, halving, **window)],
        "pad": [_pad("constant"), _pad("reflect")],
        "unpool": [_unpool()],
        "fusion": [_fusion()],
    }
