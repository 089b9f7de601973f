"""Every operator beside the same function in stock JAX, for any rank and layout.

Inputs are small integers and divisors are powers of two, so results are compared exactly.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import reference
from cases import AVG_PASSES, CONV_PASSES, MAX_PASSES
from jax import lax
from support import arrays

import jax_gradops as jg

BATCH, CHANNELS, GROUPS = 2, 4, 2


@dataclass
class Form:
    """A rank and a layout, and the geometry that goes with them: no two axes are alike."""

    rank: int
    channels_first: bool = False

    def __post_init__(self):
        self.layout = "channels_first" if self.channels_first else "channels_last"
        self.size, self.window = (7, 6, 3)[: self.rank], (4, 2, 1)[: self.rank]
        self.stride, self.dilation = (2, 1, 3)[: self.rank], (1, 2, 1)[: self.rank]
        self.padding = ((2, 1), (0, 1), (0, 0))[: self.rank]
        self.steps = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        self.outputs = reference.output_size(self.size, self.window, **self.steps)
        spatial = "DHW"[-self.rank :]
        self.image_axes = f"NC{spatial}" if self.channels_first else f"N{spatial}C"
        self.weight_axes = f"OI{spatial}" if self.channels_first else f"{spatial}IO"
        self.keras_axes = f"{spatial}IO"
        self.channel_axis = self.image_axes.index("C")

    def __str__(self):
        return self.image_axes

    def axes(self, batch, spatial, channels):
        return (batch, channels, *spatial) if self.channels_first else (batch, *spatial, channels)

    def image(self, size=None, channels=CHANNELS):
        return self.axes(BATCH, size or self.size, channels)

    def weights(self, inputs, outputs):
        first = self.channels_first
        return (outputs, inputs, *self.window) if first else (*self.window, inputs, outputs)

    def convolve(self, x, w, groups, weight_axes=None):
        numbers = self.image_axes, weight_axes or self.weight_axes, self.image_axes
        return lax.conv_general_dilated(
            x, w, self.stride, self.padding, None, self.dilation, numbers, groups
        )

    def biased(self, y, bias):
        return y + bias.reshape(self.axes(1, (1,) * self.rank, -1))

    def reduce(self, x, identity, operation):
        window, stride = self.axes(1, self.window, 1), self.axes(1, self.stride, 1)
        padding = self.axes((0, 0), self.padding, (0, 0))
        return lax.reduce_window(x, identity, operation, window, stride, padding)

    def channels_last(self, function):
        """`function`, which is written for channels-last arrays, in this layout."""

        def moved(x):
            y = function(jnp.moveaxis(x, self.channel_axis, -1))
            return jnp.moveaxis(y, -1, self.channel_axis)

        return moved


@dataclass
class Operator:
    ours: Callable  # takes the arrays and `implementation`
    stock: Callable
    shapes: list
    passes: tuple  # the handlers that its value and all its gradients need
    backward: Callable | None = None  # the direct call: (dy, *arrays) -> the leading gradients
    result_for_integers: str = "int32"
    takes_complex: bool = True

    def inputs(self, dtype="float32"):
        return arrays(*self.shapes, dtype=dtype)


def transpose_of(linear, shape):
    return lambda y: jax.vjp(linear, jnp.zeros(shape, y.dtype))[1](y)[0]


def conv(form):
    options = form.steps | {"groups": GROUPS, "layout": form.layout}
    return Operator(
        partial(jg.conv, **options),
        lambda x, w, bias: form.biased(form.convolve(x, w, GROUPS), bias),
        [form.image(), form.weights(CHANNELS // GROUPS, 6), (6,)],
        CONV_PASSES,
        lambda dy, x, w, bias, **route: jg.conv_backward(dy, x, w, **options, **route),
    )


def conv_transpose(form):
    # The cells that the convolution's last window leaves over.
    extra = (0, 0, 2)[: form.rank]
    options = form.steps | {"groups": GROUPS, "layout": form.layout, "output_padding": extra}

    def stock(x, w, bias):
        forward = partial(form.convolve, w=w, groups=GROUPS)
        return form.biased(transpose_of(forward, form.image())(x), bias)

    def backward(dy, x, w, bias, **route):
        return jg.conv_backward(dy, x, w, transposed=True, **options, **route)

    shapes = [form.image(form.outputs, 6), form.weights(CHANNELS // GROUPS, 6), (CHANNELS,)]
    return Operator(partial(jg.conv_transpose, **options), stock, shapes, CONV_PASSES, backward)


def stock_depthwise(form, x, w):
    return form.convolve(x, w.reshape(*form.window, 1, -1), CHANNELS, form.keras_axes)


def depthwise_conv(form):
    return Operator(
        partial(jg.depthwise_conv, **form.steps, layout=form.layout),
        lambda x, w, bias: form.biased(stock_depthwise(form, x, w), bias),
        [form.image(), (*form.window, CHANNELS, 2), (2 * CHANNELS,)],
        CONV_PASSES,
    )


def separable_conv(form):
    def stock(x, depthwise, pointwise, bias):
        mix = form.channels_last(lambda y: y @ pointwise.reshape(-1, 5))
        return form.biased(mix(stock_depthwise(form, x, depthwise)), bias)

    return Operator(
        partial(jg.separable_conv, **form.steps, layout=form.layout),
        stock,
        [form.image(), (*form.window, CHANNELS, 2), (*[1] * form.rank, 2 * CHANNELS, 5), (5,)],
        CONV_PASSES,
    )


def pool_options(form):
    # Stock JAX has no gradient for a dilated max pool.
    return form.steps | {"window": form.window, "dilation": 1, "layout": form.layout}


def max_pool(form):
    options = pool_options(form)
    return Operator(
        partial(jg.max_pool, **options),
        lambda x: form.reduce(x, -np.inf, lax.max),
        [form.image()],
        MAX_PASSES,
        lambda dy, x, **route: [jg.max_pool_backward(dy, x, **options, **route)],
        takes_complex=False,
    )


def avg_pool(form):
    options = pool_options(form)
    return Operator(
        partial(jg.avg_pool, **options),
        lambda x: form.reduce(x, x.dtype.type(0), lax.add) / math.prod(form.window),
        [form.image()],
        AVG_PASSES,
        lambda dy, x, **route: [jg.avg_pool_backward(dy, x.shape, **options, **route)],
        result_for_integers="float32",
    )


def adaptive(form, ours, reduce, passes, **rules):
    """`reduce` takes one window, as (N, cells, C)."""
    output_size = (2, 4, 2)[: form.rank]

    def stock(x):
        windows = itertools.product(*map(reference.adaptive_slices, form.size, output_size))
        y = [reduce(x[:, *cells].reshape(BATCH, -1, CHANNELS)) for cells in windows]
        return jnp.stack(y, 1).reshape(BATCH, *output_size, CHANNELS)

    ours = partial(ours, output_size=output_size, layout=form.layout)
    return Operator(ours, form.channels_last(stock), [form.image()], passes, **rules)


def adaptive_max_pool(form):
    def first_largest(cells):
        return jnp.take_along_axis(cells, cells.argmax(1, keepdims=True), 1)[:, 0]

    passes = ("adaptive_max_pool", "unpool")
    return adaptive(form, jg.adaptive_max_pool, first_largest, passes, takes_complex=False)


def adaptive_avg_pool(form):
    passes = ("adaptive_avg_pool", "adaptive_avg_pool_grad")
    mean = partial(jnp.mean, axis=1)
    return adaptive(form, jg.adaptive_avg_pool, mean, passes, result_for_integers="float32")


def max_unpool(form):
    cells = math.prod(form.size)
    # With repeats, and the same for every example, so that the batch may change.
    places = np.random.default_rng(0).integers(cells, size=(1, *form.outputs, CHANNELS)) // 2 * 2

    def ours(y, **route):
        indices = jnp.broadcast_to(np.moveaxis(places, -1, form.channel_axis)[0], y.shape)
        return jg.max_unpool(y, indices, form.size, layout=form.layout, **route)

    def stock(y):
        x = jnp.zeros((BATCH, cells, CHANNELS), y.dtype)
        return x.at[:, places[0], np.arange(CHANNELS)].add(y).reshape(BATCH, *form.size, CHANNELS)

    shapes = [form.image(form.outputs)]
    return Operator(ours, form.channels_last(stock), shapes, ("unpool", "unpool_grad"))


def stock_im2col(form, x):
    numbers = form.image_axes, form.weight_axes, form.image_axes
    cols = lax.conv_general_dilated_patches(
        x, form.window, form.stride, form.padding, None, form.dilation, numbers
    )
    if form.channels_first:
        return cols
    return cols.reshape(*cols.shape[:-1], CHANNELS, -1).mT.reshape(cols.shape)


def im2col(form):
    ours = partial(jg.im2col, window=form.window, **form.steps, layout=form.layout)
    return Operator(ours, partial(stock_im2col, form), [form.image()], ("im2col", "col2im"))


def col2im(form):
    return Operator(
        partial(
            jg.col2im, output_size=form.size, window=form.window, **form.steps, layout=form.layout
        ),
        transpose_of(partial(stock_im2col, form), form.image()),
        [form.image(form.outputs, CHANNELS * math.prod(form.window))],
        ("im2col", "col2im"),
    )


def pad(form):
    widths = form.axes((0, 0), ((2, -1), (-2, 3), (1, 1))[: form.rank], (0, 1))[1:]

    def with_batch(array):
        return [(0, 0)] * (array.ndim - len(widths)) + list(widths)

    def stock(x, value):
        # Written so that the value's gradient does not rest on that of `lax.pad`.
        config = [(*pair, 0) for pair in with_batch(x)]
        return lax.pad(x, x.dtype.type(0), config) + value * lax.pad(
            jnp.zeros_like(x), x.dtype.type(1), config
        )

    return Operator(
        lambda x, value, **route: jg.pad(x, with_batch(x), value, **route),
        stock,
        [form.image(), ()],
        ("pad", "pad_value_grad"),
        lambda dy, x, value, **route: [jg.pad_backward(dy, with_batch(dy), **route)],
    )


OPERATORS = {
    build.__name__: build
    for build in (
        *(conv, conv_transpose, depthwise_conv, separable_conv),
        *(max_pool, avg_pool, adaptive_max_pool, adaptive_avg_pool, max_unpool),
        *(im2col, col2im, pad),
    )
}
