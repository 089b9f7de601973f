"""What `check` compares with: NumPy in float64, sharing no code with the operators.

Images are (N, H, W, C). Each function returns its result, and a function from the result's
cotangent to the gradients of its array arguments.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Pullback = Callable[[Array], tuple[Array, ...]]
WithPullback = tuple[Array, Pullback]


def windows(size: int, taps: int, stride: int, padding: int) -> Array:
    """For each output along an axis, the cell under each tap, or -1 in the padding."""
    starts = np.arange(-padding, size + padding - taps + 1, stride)
    cells = starts[:, None] + np.arange(taps)
    return np.where((cells >= 0) & (cells < size), cells, -1)


def adaptive_windows(size: int, outputs: int) -> Array:
    starts = np.arange(outputs) * size // outputs
    ends = -(-np.arange(1, outputs + 1) * size // outputs)
    cells = starts[:, None] + np.arange((ends - starts).max())
    return np.where(cells < ends[:, None], cells, -1)


def _gather(x: Array, cells: Array, fill: float = 0.0) -> WithPullback:
    """The windows, as (N, H, W, taps, C), with `cells` along both axes."""
    outputs, taps = cells.shape
    padded = np.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)), constant_values=fill)
    index: Any = (slice(None), cells[:, None, :, None], cells[None, :, None, :])
    gathered = padded[index]

    def pullback(dy: Array) -> tuple[Array, ...]:
        dx = np.zeros(padded.shape)
        np.add.at(dx, index, dy.reshape(gathered.shape))
        return (dx[:, :-1, :-1],)

    return gathered.reshape(len(x), outputs, outputs, taps * taps, -1), pullback


def copy(x: Array, *, cells: Array) -> WithPullback:
    """Patches, or with windows of one tap, padding."""
    gathered, pullback = _gather(x, cells)
    return gathered.reshape(*gathered.shape[:3], -1), pullback


def average(x: Array, *, cells: Array) -> WithPullback:
    """Padding does not count."""
    gathered, scatter = _gather(x, cells)
    real, _ = _gather(np.ones_like(x), cells)
    weights = real / real.sum(3, keepdims=True)
    return (gathered * weights).sum(3), lambda dy: scatter(dy[:, :, :, None] * weights)


def maximum(x: Array, *, cells: Array) -> WithPullback:
    gathered, scatter = _gather(x, cells, -np.inf)
    wins = np.arange(gathered.shape[3])[:, None] == gathered.argmax(3, keepdims=True)
    return gathered.max(3), lambda dy: scatter(dy[:, :, :, None] * wins)


def unpool(y: Array, *, indices: Array, size: int) -> WithPullback:
    examples, _, _, channels = y.shape
    index = (np.arange(examples)[:, None, None, None], *divmod(indices, size), np.arange(channels))
    unpooled = np.zeros((examples, size, size, channels))
    np.add.at(unpooled, index, y)
    return unpooled, lambda dy: (dy[index],)


def conv(x: Array, w: Array, bias: Array, *, stride: int, padding: int) -> WithPullback:
    taps, _, per_group, filters = w.shape
    groups = x.shape[3] // per_group
    gathered, scatter = _gather(x, windows(x.shape[1], taps, stride, padding))
    # A matrix of each for each group.
    rows = gathered.reshape(-1, taps * taps, groups, per_group).transpose(2, 0, 1, 3)
    left = rows.reshape(groups, -1, taps * taps * per_group)
    right = w.reshape(-1, groups, filters // groups).swapaxes(0, 1)

    def pullback(dy: Array) -> tuple[Array, ...]:
        product = dy.reshape(-1, groups, filters // groups).swapaxes(0, 1)
        (dx,) = scatter((product @ right.mT).reshape(rows.shape).transpose(1, 2, 0, 3))
        return dx, (left.mT @ product).swapaxes(0, 1).reshape(w.shape), dy.sum((0, 1, 2))

    return (left @ right).swapaxes(0, 1).reshape(*gathered.shape[:3], -1) + bias, pullback


def conv_transpose(x: Array, w: Array, bias: Array, *, stride: int, padding: int) -> WithPullback:
    size = (x.shape[1] - 1) * stride + len(w) - 2 * padding

    def adjoint(y: Array) -> tuple[Array, tuple[Array, ...]]:
        result, pullback = conv(y, w, np.zeros(()), stride=stride, padding=padding)
        return result, pullback(x)

    def pullback(dy: Array) -> tuple[Array, ...]:
        dx, (_, dw, _) = adjoint(dy)
        return dx, dw, dy.sum((0, 1, 2))

    _, (y, _, _) = adjoint(np.zeros((len(x), size, size, w.shape[2])))
    return y + bias, pullback


def block(x: Array, w: Array, scale: Array, dense: Array, *, epsilon: float) -> WithPullback:
    """A 3x3 convolution, a batch norm, SiLU and a dense layer."""
    axes = (0, 1, 2)
    y, conv_pullback = conv(x, w, np.zeros(()), stride=1, padding=1)
    deviation = np.sqrt(y.var(axes) + epsilon)
    normal = (y - y.mean(axes)) / deviation
    z = normal * scale
    gate = 1 / (1 + np.exp(-z))

    def pullback(dy: Array) -> tuple[Array, ...]:
        dz = dy @ dense.T * gate * (1 + z * (1 - gate))
        centred = dz - dz.mean(axes) - normal * (dz * normal).mean(axes)
        dx, dw, _ = conv_pullback(centred * scale / deviation)
        return dx, dw, (dz * normal).sum(axes), np.tensordot(z * gate, dy, (axes, axes))

    return z * gate @ dense, pullback
