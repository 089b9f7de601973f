"""Plain float64 NumPy versions of the operators, sharing no code with the package.

Arrays are (N, *spatial, C). Sizes are given per axis, and padding as (low, high) pairs.
"""

import itertools
import math
from fractions import Fraction

import numpy as np


def output_size(size, window, stride, padding, dilation, rounding="floor"):
    result = []
    for n, k, s, (low, high), d in zip(size, window, stride, padding, dilation, strict=True):
        exact = Fraction(n + low + high - d * (k - 1) - 1, s) + 1
        if rounding == "ceil":
            count = math.ceil(exact)
            count -= (count - 1) * s >= low + n + min(high, 0)
        else:
            count = math.floor(exact + Fraction(rounding == "round", 2))
        result.append(max(count, 0))
    return tuple(result)


def _taps(size, window, stride, padding, dilation, rounding="floor", *, with_padding=False):
    """For each tap in row-major order: the tap, the outputs where it is real, and their cells."""
    outputs = output_size(size, window, stride, padding, dilation, rounding)

    def along(axis, tap):
        low, high = padding[axis]
        cell = np.arange(outputs[axis]) * stride[axis] + tap * dilation[axis] - low
        real = (cell >= -low) & (cell < size[axis] + high)
        if not with_padding:
            real &= (cell >= 0) & (cell < size[axis])
        return tap, _as_slice(np.flatnonzero(real), 1), _as_slice(cell[real], stride[axis])

    axes = [[along(axis, tap) for tap in range(taps)] for axis, taps in enumerate(window)]
    for parts in itertools.product(*axes):
        tap, where, cells = zip(*parts, strict=True)
        yield tap, (slice(None), *where), (slice(None), *cells)


def _as_slice(indices, step):
    """NumPy copies nothing for a slice."""
    return slice(indices[0], indices[-1] + 1, step) if len(indices) else slice(0)


def conv(x, w, bias, dy, *, stride, padding, dilation, groups):
    """y, dx, dw and dbias."""
    x, w, bias, dy = (np.asarray(a, np.float64) for a in (x, w, bias, dy))
    y, dx, dw = np.zeros_like(dy) + bias, np.zeros_like(x), np.zeros_like(w)

    def by_group(a):
        pixels = math.prod(a.shape[:-1])
        return a.reshape(pixels, groups, a.shape[-1] // groups).transpose(1, 0, 2)

    def like(a, grouped):
        return grouped.transpose(1, 0, 2).reshape(a.shape)

    for tap, where, cells in _taps(x.shape[1:-1], w.shape[:-2], stride, padding, dilation):
        inputs, weights, errors = by_group(x[cells]), by_group(w[tap]), by_group(dy[where])
        y[where] += like(y[where], inputs @ weights)
        dx[cells] += like(dx[cells], errors @ weights.mT)
        dw[tap] = like(dw[tap], inputs.mT @ errors)
    return y, dx, dw, dy.sum(tuple(range(dy.ndim - 1)))


def conv_peaks(x, dy, window, *, groups, **geometry):
    """For each element of y and of dx, the largest magnitude among the inputs that it sums."""

    def by_group(a):
        a = abs(np.asarray(a, np.float64))
        return a.reshape(*a.shape[:-1], groups, a.shape[-1] // groups).max(-1)

    inputs, errors = by_group(x), by_group(dy)
    y, dx = np.zeros_like(errors), np.zeros_like(inputs)
    for _, where, cells in _taps(x.shape[1:-1], window, **geometry):
        y[where] = np.maximum(y[where], inputs[cells])
        dx[cells] = np.maximum(dx[cells], errors[where])
    return y.repeat(dy.shape[-1] // groups, -1), dx.repeat(x.shape[-1] // groups, -1)


def conv_scales(x, w, dy, *, groups, **geometry):
    """For each element of y and of dx, its peak times the sum of its filter's magnitudes."""
    weights = abs(np.asarray(w, np.float64)).sum(tuple(range(w.ndim - 2)))
    of_inputs = weights.reshape(len(weights), groups, -1).sum(-1).T.ravel()
    y, dx = conv_peaks(x, dy, w.shape[:-2], groups=groups, **geometry)
    return y * weights.sum(0), dx * of_inputs


def max_pool(x, window, **geometry):
    """y and the flat indices."""
    x, size = np.asarray(x, np.float64), x.shape[1:-1]
    shape = (len(x), *output_size(size, window, **geometry), x.shape[-1])
    y, indices = np.full(shape, -np.inf), np.full(shape, -1, np.int32)
    flat = np.arange(math.prod(size)).reshape(1, *size, 1)
    for _, where, cells in _taps(size, window, **geometry):
        wins = (indices[where] < 0) | (x[cells] > y[where]) | np.isnan(x[cells])
        y[where] = np.where(wins, x[cells], y[where])
        indices[where] = np.where(wins, flat[cells], indices[where])
    return y, indices


def _winning_cells(indices, x_shape):
    won = (indices >= 0) & (indices < math.prod(x_shape[1:-1]))
    example, *_, channel = np.nonzero(won)
    cells = np.unravel_index(indices[won], x_shape[1:-1]) if won.any() else ()
    return won, (example, *cells, channel)


def scatter(dy, indices, x_shape):
    """A max pool's dx."""
    dx = np.zeros(x_shape)
    won, cells = _winning_cells(indices, x_shape)
    if won.any():
        np.add.at(dx, cells, np.asarray(dy, np.float64)[won])
    return dx


def gather(tangent, indices):
    """A max pool's tangent."""
    result = np.zeros(indices.shape)
    won, cells = _winning_cells(indices, tangent.shape)
    if won.any():
        result[won] = tangent[cells]
    return result


def divisors(size, window, *, count_include_pad=True, divisor=None, **geometry):
    """Of shape (1, *outputs, 1); 1 for a window with nothing to count."""
    counts = np.zeros((1, *output_size(size, window, **geometry), 1))
    for _, where, _ in _taps(size, window, **geometry, with_padding=count_include_pad):
        counts[where] += 1
    return np.maximum(counts, 1) if divisor is None else np.full_like(counts, divisor)


def avg_pool(x, dy, window, *, count_include_pad=True, divisor=None, **geometry):
    """y and dx."""
    x, dy, size = np.asarray(x, np.float64), np.asarray(dy, np.float64), x.shape[1:-1]
    by = divisors(size, window, count_include_pad=count_include_pad, divisor=divisor, **geometry)
    sums, dx, shares = np.zeros_like(dy), np.zeros_like(x), dy / by
    for _, where, cells in _taps(size, window, **geometry):
        sums[where] += x[cells]
        dx[cells] += shares[where]
    return sums / by, dx


def im2col(x, window, **geometry):
    """Of shape (N, *outputs, taps, C)."""
    size = x.shape[1:-1]
    cols = np.zeros(
        (len(x), *output_size(size, window, **geometry), math.prod(window), x.shape[-1])
    )
    for place, (_, where, cells) in enumerate(_taps(size, window, **geometry)):
        cols[(*where, place)] = x[cells]
    return cols


def col2im(cols, size, window, **geometry):
    """`cols` is shaped like the result of `im2col` here."""
    x = np.zeros((len(cols), *size, cols.shape[-1]))
    for place, (_, where, cells) in enumerate(_taps(size, window, **geometry)):
        x[cells] += cols[(*where, place)].astype(np.float64)
    return x


def pad(x, value, dy, widths):
    """y, dx and dvalue, for an array of any rank."""
    cells, places = [], []
    for n, (low, high) in zip(x.shape, widths, strict=True):
        cells.append(np.array([i for i in range(n) if 0 <= i + low < n + low + high], int))
        places.append(cells[-1] + low)
    cells, places = np.ix_(*cells), np.ix_(*places)
    y, dx, border = np.full(dy.shape, float(value)), np.zeros(x.shape), np.array(dy, np.float64)
    y[places], dx[cells], border[places] = x[cells], dy[places], 0
    return y, dx, border.sum()


def adaptive_slices(size, outputs):
    edges = [Fraction(i * size, outputs or 1) for i in range(outputs + 1)]
    return [slice(math.floor(a), math.ceil(b)) for a, b in itertools.pairwise(edges)]


def _adaptive_windows(size, outputs):
    """For each output: its index, and that of the cells under it."""
    windows = itertools.product(*map(adaptive_slices, size, outputs))
    for place, cells in zip(np.ndindex(*outputs), windows, strict=True):
        yield (slice(None), *place), (slice(None), *cells)


def adaptive_divisors(size, outputs):
    """Of shape (1, *outputs, 1); 1 for an empty window."""
    counts = np.ones((1, *outputs, 1))
    for where, cells in _adaptive_windows(size, outputs):
        counts[where] = max(1, math.prod(axis.stop - axis.start for axis in cells[1:]))
    return counts


def adaptive_avg_pool(x, dy):
    """y and dx."""
    x, size, outputs = np.asarray(x, np.float64), x.shape[1:-1], dy.shape[1:-1]
    by, spatial = adaptive_divisors(size, outputs), tuple(range(1, x.ndim - 1))
    sums, dx, shares = np.zeros(dy.shape), np.zeros_like(x), np.asarray(dy, np.float64) / by
    for where, cells in _adaptive_windows(size, outputs):
        sums[where] = x[cells].sum(spatial)
        dx[cells] += np.expand_dims(shares[where], spatial)
    return sums / by, dx


def adaptive_max_pool(x, outputs):
    """y and the flat indices."""
    x, size = np.asarray(x, np.float64), x.shape[1:-1]
    shape = (len(x), *outputs, x.shape[-1])
    y, indices = np.full(shape, -np.inf), np.full(shape, -1, np.int32)
    flat = np.arange(math.prod(size)).reshape(1, *size)
    for where, cells in _adaptive_windows(size, outputs):
        if (places := flat[cells].ravel()).size:
            values = x[cells].reshape(len(x), places.size, x.shape[-1])
            y[where], last_nan = values.max(1), places[::-1][np.isnan(values)[:, ::-1].argmax(1)]
            indices[where] = np.where(np.isnan(y[where]), last_nan, places[values.argmax(1)])
    return y, indices
