"""Convolution's passes over more than three axes, as sums of passes over one axis fewer.

Each tap along the first spatial axis is a layer of its own, for which that axis joins the batch.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax

from jax_gradops._core.geometry import Window
from jax_gradops._ops.conv.options import ConvOptions

KERNEL_AXES = 3
Pass = Callable[..., jax.Array]


def _taps(options: ConvOptions) -> Iterator[tuple[int, range, range]]:
    """Each tap along the first axis, the outputs for which it reads an input, and those inputs."""
    axis = options.window.axes[0]
    for tap in range(axis.taps):
        first, cells = tap * axis.dilation - axis.low, axis.uncropped
        start = max(0, -((first - cells.start) // axis.stride))
        stop = min(axis.outputs, -((first - cells.stop) // axis.stride))
        if start < stop:
            last = first + (stop - 1) * axis.stride
            yield tap, range(start, stop), range(first + start * axis.stride, last + 1, axis.stride)
        else:
            yield tap, range(0), range(0)


def _inner(options: ConvOptions) -> ConvOptions:
    return replace(options, window=Window(options.window.axes[1:]), channels_first=False)


def _tap_axis(options: ConvOptions) -> int:
    return 3 if options.filters_first else 1


def _channels_last(options: ConvOptions, images: jax.Array) -> jax.Array:
    return jnp.moveaxis(images, 2, -1) if options.channels_first else images


def _into_batch(images: jax.Array, cells: range) -> jax.Array:
    part = lax.slice_in_dim(images, cells.start, cells.stop, cells.step, axis=2)
    return part.reshape(part.shape[0], part.shape[1] * len(cells), *part.shape[3:])


def _out_of_batch(part: jax.Array, examples: int, cells: range, size: int) -> jax.Array:
    """With zeros in the other cells of the axis."""
    part = part.reshape(part.shape[0], examples, len(cells), *part.shape[2:])
    config = [(0, 0, 0)] * part.ndim
    config[2] = (cells.start, size - cells.stop, cells.step - 1)
    return lax.pad(part, jnp.zeros((), part.dtype), config)


def _sum_over_taps(
    run: Pass, options: ConvOptions, source: jax.Array, w: jax.Array, *bias: jax.Array, back: bool
) -> jax.Array:
    source, axis, terms = _channels_last(options, source), options.window.axes[0], []
    taps = list(_taps(options))
    for tap, outputs, inputs in [own for own in taps if own[1]] or taps[:1]:
        read, made, size = (outputs, inputs, axis.size) if back else (inputs, outputs, axis.outputs)
        weights = lax.index_in_dim(w, tap, _tap_axis(options), keepdims=False)
        part = run(_inner(options), _into_batch(source, read), weights)
        terms.append(_out_of_batch(part, source.shape[1], made, size))
    terms += [lax.expand_dims(own, range(1, source.ndim - 1)) for own in bias]
    result = reduce(operator.add, terms)
    return jnp.moveaxis(result, -1, 2) if options.channels_first else result


forward = partial(_sum_over_taps, back=False)
input_grad = partial(_sum_over_taps, back=True)


def weight_grad(run: Pass, options: ConvOptions, x: jax.Array, dy: jax.Array) -> jax.Array:
    x, dy = _channels_last(options, x), _channels_last(options, dy)
    parts = [
        run(_inner(options), _into_batch(x, inputs), _into_batch(dy, outputs))
        for _, outputs, inputs in _taps(options)
    ]
    return jnp.stack(parts, _tap_axis(options))
