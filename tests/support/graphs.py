"""Draws programs of elementwise operations, sums and moves round a convolution."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support.fusion import conv as convolve

# Few, so that the reference can run one cached operation at a time.
SHAPES = [(2, 6, 6, 8), (3, 5, 5, 12)]
DTYPES = ["float32"] * 4 + ["bfloat16", "float16"]

UNARY = [
    *(jnp.negative, jnp.abs, jnp.square, jnp.tanh, jnp.sin, lax.erf, lax.erfc, lax.stop_gradient),
    *(jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu, jax.nn.sigmoid, jax.nn.silu, jax.nn.gelu),
    *(jax.nn.hard_swish, jax.nn.elu, jax.nn.softplus, jax.nn.mish, jnp.sign),
    lambda x: x / 0.7,
    lambda x: x * 0.3 + 0.1,
    lambda x: jax.nn.gelu(x, approximate=False),
    lambda x: jnp.exp(-jnp.abs(x)),
    lambda x: jnp.log(1 + x * x),
    lambda x: lax.rsqrt(x * x + 0.5),
    lambda x: jnp.sqrt(x * x + 2),
    lambda x: (1 + x * x) ** -3,
    lambda x: jnp.maximum(x, 0),
    lambda x: jnp.clip(x, -1, 0.5),
    lambda x: lax.clamp(x.dtype.type(-0.5), x, x.dtype.type(1)),
    lambda x: x * (x > 0.25),
    jax.checkpoint(lambda x: x * jnp.tanh(x)),
    lax.optimization_barrier,
]
BINARY = [
    *(jnp.add, jnp.add, jnp.subtract, jnp.multiply, jnp.multiply, jnp.maximum, jnp.minimum),
    lambda x, y: x / (1 + y * y),
    lambda x, y: jnp.where(x >= y, x, 0.5 * y),
    lambda x, y: jnp.where((x < 1) & ~(y == 0) | (x != y), x, y * y),
]


def saving_maxima(primitive, *types, **params):
    return primitive is lax.reduce_max_p


# Each runs a function of one array in a body of its own.
BODIES = [
    lambda f, x: jax.checkpoint(f, policy=saving_maxima)(x),
    lambda f, x: lax.cond(lax.optimization_barrier(True), f, lambda x: -f(x), x),
    lambda f, x: lax.map(f, jnp.stack([-x, x]))[1],
    lambda f, x: lax.map(f, x[None])[0],
]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def some_axes(rng):
    return tuple(axis for axis in range(4) if rng.random() < 0.5)


def layer_for(channel_axis):
    layout = "NCHW" if channel_axis == 1 else "NHWC"
    return partial(convolve, numbers=(layout, "HWIO", layout))


def draw_step(rng, shape, count, channel_axis):
    """A function of the `count` values so far and the weights."""
    conv = layer_for(channel_axis)
    i, j = (int(count - 1 - min(rng.geometric(0.5) - 1, count - 1)) for _ in range(2))
    unary, binary, body = (pick(rng, own) for own in (UNARY, BINARY, BODIES))
    axes, order, axis = some_axes(rng), rng.permutation(4), int(rng.integers(4))

    def grouped(x, y, w):
        x = x.reshape(*shape[:3], 2, -1)
        return binary(x, x.sum((1, 2, 4), keepdims=True) / 64).reshape(shape)

    def turned(x, y, w):
        x, y = x.transpose(order), y.transpose(order)
        return binary(x, unary(y).sum(axes, keepdims=True) / 8).transpose(np.argsort(order))

    def reshaped(x, y, w):
        """One chain twice, under two shapes, with a reader that is not a loop."""
        x, y = (
            jnp.flip(unary(value.reshape(own)), 0).reshape(shape)
            for value, own in [(x, (-1, shape[3])), (y, (shape[3], -1))]
        )
        return binary(x, y)

    def sliced(x, y, w):
        x, y = lax.slice_in_dim(x, 1, None, axis=axis), lax.slice_in_dim(y, 0, -1, axis=axis)
        return jnp.pad(binary(unary(x), y), [(int(own == axis), 0) for own in range(4)])

    def outer(x, y, w):
        differences = jnp.expand_dims(x, axis) - jnp.expand_dims(y, axis + 1)
        return unary(differences).sum(axis + order[0] % 2) / 8

    def summed(x):
        total = x.sum(axes, keepdims=True)
        return total * 2.0 ** -(x.size // total.size - 1).bit_length()

    def peak(x):
        return unary(x).max(axes, keepdims=True)

    def widened(x, y, w):
        wide = jnp.promote_types(x.dtype, "float32")
        return binary(unary(x).astype(wide), y.astype(wide)).astype(x.dtype)

    def joined(x, y, w):
        both = jnp.concatenate([x, unary(y).repeat(2, axis)], axis)
        first, _, last = jnp.split(binary(both, summed(both)), 3, axis)
        return binary(first, last)

    def branched(x, y, w):
        skip = unary(x - summed(x))
        both = jnp.concatenate([skip, binary(x, unary(y))], axis)
        if axis == channel_axis:
            return conv(both, jnp.concatenate([w, w[::-1]], 2) / 2)
        if order[0] % 2:
            return binary(jnp.split(conv(both, w), 2, axis)[0], conv(skip, w))
        return binary(*jnp.split(conv(both, w), 2, axis))

    def by_rows(x, y, w):
        centred = x - x.sum(-1, keepdims=True) / 16
        scales = lax.rsqrt(jnp.square(centred).sum(-1, keepdims=True) / 8 + 1)
        return binary(jax.nn.softmax(centred) if axis % 2 else centred * scales, y)

    def attended(x, y, w):
        # Scores in the hundreds would leave no digit of a second derivative, in stock JAX too.
        x, y = jnp.clip(x, -3, 3), jnp.clip(y, -3, 3)
        scores = binary(x @ y.mT / 8, x[..., :1])
        scores = jnp.where(np.tri(shape[2], dtype=bool), scores, -np.inf) if axis % 2 else scores
        return jax.nn.softmax(scores) @ unary(y)

    def dropped(x, y, w):
        kept = jax.random.bernoulli(jax.random.key(axis), np.float32(0.7), shape)
        return jnp.where(kept, binary(x, y) / 0.7, 0)

    def dense(x, y, w):
        return jnp.moveaxis(jnp.moveaxis(x, channel_axis, 3) @ w[0, 0], 3, channel_axis)

    of_whole_arrays = [
        *(joined, branched, by_rows, attended, dropped),
        *(grouped, turned, reshaped, sliced, outer, widened, dense),
        lambda x, y, w: conv(x, w),
        lambda x, y, w: binary(x.swapaxes(1, 2), y),
        lambda x, y, w: binary(peak(x), y),
        lambda x, y, w: body(peak, x) + y,
        lambda x, y, w: body(lambda x: binary(unary(x), y), x),
    ]
    whole = pick(rng, of_whole_arrays)
    steps = [
        lambda values, w: unary(values[i]),
        lambda values, w: binary(values[i], values[j]),
        lambda values, w: summed(values[i]),
        lambda values, w: whole(*(jnp.broadcast_to(values[k], shape) for k in (i, j)), w),
    ]
    return steps[rng.choice(4, p=[0.22, 0.22, 0.14, 0.42])]


def draw_masking(rng):
    """A function of a value and labels that are missing in places, as a loss would hide those."""
    unary = pick(rng, UNARY)
    forms = [
        lambda x, t, known: unary((x - t) * known),
        lambda x, t, known: known * (unary(x) - t) * x,
        lambda x, t, known: unary(x) * (t * known.astype(x.dtype)),
        lambda x, t, known: ((x - t).swapaxes(1, 2) * known.swapaxes(1, 2)) ** 2,
        lambda x, t, known: jax.checkpoint(lambda x: unary((x + t) * known))(x),
    ]
    form = pick(rng, forms)
    return lambda x, t: form(x, t, jnp.isfinite(t))


def draw_twins(rng):
    """A function of an array. It makes one expression in two ways, and says where those agree."""
    first, second, body = (pick(rng, own) for own in (UNARY, UNARY, BODIES))
    axes, order = some_axes(rng), rng.permutation(4)

    def f(x):
        return second(first(x / 0.9))

    def at_maxima(x):
        peaks = x.max(axes, keepdims=True)
        return (f(x) == f(peaks)) | (x != peaks)

    def centred(x):
        return f(x - x.mean(axes, keepdims=True))

    ways = [
        at_maxima,
        lambda x: f(x)[0, 1] == f(x[0, 1]),
        lambda x: f(x).transpose(order) == f(x.transpose(order)),
        lambda x: f(x) == body(f, x),
        lambda x: f(x).max(axes) == body(lambda x: f(x).max(axes), x),
        lambda x: f(x) == lax.map(f, x),
        lambda x: centred(x) == centred(lax.optimization_barrier(x)),
    ]
    return pick(rng, ways)


class Graph(NamedTuple):
    derivatives: object  # the result, and its first and second derivatives
    equalities: object
    arrays: list


def draw_graph(rng):
    shape, dtype = pick(rng, SHAPES), jnp.dtype(pick(rng, DTYPES))
    small = [1 if rng.random() < 0.5 else size for size in shape]
    channel_axis = pick(rng, (3, 3, 1))
    conv, channels = layer_for(channel_axis), shape[channel_axis]
    steps = [draw_step(rng, shape, 4 + k, channel_axis) for k in range(rng.integers(2, 7))]
    masking = draw_masking(rng) if rng.random() < 0.3 else None
    twins = [draw_twins(rng) for _ in range(2)]
    # Quarters, so that there are ties, and values right on the kinks.
    x, y, b, w, labels = (
        (rng.integers(-8, 9, own) / 4).astype(dtype)
        for own in (shape, shape, small, (3, 3, channels, channels), shape)
    )
    x[0, :3] = 0
    if rng.random() < 0.1:
        y[1, 2, 3, 1] = rng.choice([np.nan, np.inf, -np.inf])
    labels[rng.random(shape) < 0.1] = rng.choice([np.nan, np.inf, -np.inf])
    signs = rng.integers(-2, 3, shape)
    # Layers that are twins neither chain nor change their layout, so most graphs have none.
    has_twin_layers = rng.random() < 0.3
    fixed = [np.cos(np.float32(own)).astype(dtype) for own in (x, x[::-1], b, w)]

    def loss(labels, x, y, b, w):
        values = [y, x, b, conv(x, w / 8) + b]
        for step in steps:
            values.append(step(values, w / 8))
        result = values[-1] * values[3] + values[-2]
        result = masking(result, labels) if masking else result
        return (result * signs.astype(x.dtype)).sum(), result

    def derivatives(labels, *arrays):
        first = jax.grad(partial(loss, labels), (0, 1, 2, 3), has_aux=True)
        derived = (jnp.cos(array) for array in (arrays[0], arrays[0], *arrays[2:]))
        constant = (own.astype(arrays[0].dtype) for own in fixed)
        directions = tuple(derived if has_twin_layers else constant)
        (gradients, result), (second, _) = jax.jvp(first, arrays, directions)
        return result, *gradients, *second

    def equalities(labels, x, y, b, w):
        image = conv(jnp.sin(x), w / (8 if has_twin_layers else 7)) + b
        return [way(image) for way in twins]

    return Graph(derivatives, equalities, [labels, x, y, b, w])
