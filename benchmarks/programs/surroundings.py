"""What people compute round a convolution. XLA streams much of it, and a loop could not.

Each function takes a layer's result, `(B, H, W, C)`, and a size of its own.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs.kinds import Program, Shape, conv

Array = jax.Array


def _tokens(y: Array) -> Array:
    return y.reshape(y.shape[0], -1, y.shape[-1])


def _centres(y: Array, count: int) -> Array:
    """They stand for a codebook."""
    return jnp.resize(_tokens(y)[-1, :count], (count, y.shape[-1]))


def _differences(y: Array) -> Array:
    a = _tokens(y)
    return a[:, :, None] - a[::-1][:, None]


def _squared_distances(y: Array) -> Array:
    return (_differences(y) ** 2).sum(-1)


def _by_product(y: Array) -> Array:
    """The same distances."""
    a, b = _tokens(y), _tokens(y)[::-1]
    return (a * a).sum(-1)[:, :, None] + (b * b).sum(-1)[:, None] - 2 * a @ b.mT


def _gram(y: Array, _: int) -> Array:
    """The mean kernel of one image's pixels, with its gradient."""

    def mean(points: Array) -> Array:
        norms = (points**2).sum(1)
        return jnp.exp((2 * points @ points.T - norms - norms[:, None]) / 64).mean()

    value, gradient = jax.value_and_grad(mean)(_tokens(y)[0])
    return value + gradient


def _to_centres(y: Array, count: int) -> Array:
    return ((y[..., None, :] - _centres(y, count)) ** 2).sum(-1)


def _sinkhorn(y: Array, steps: int) -> Array:
    cost = _by_product(y) / y.shape[-1]
    f = g = jnp.zeros_like(cost[..., 0])
    for _ in range(2 + steps % 4):
        f = -jax.nn.logsumexp(g[:, None] - cost, 2)
        g = -jax.nn.logsumexp(f[:, :, None] - cost, 1)
    return (jnp.exp(f[:, :, None] + g[:, None] - cost) * cost).sum((1, 2))


def _scaling(y: Array, steps: int) -> Array:
    """Sinkhorn's iterations without logarithms."""
    plan = jnp.exp(-_by_product(y) / (4 * y.shape[-1]))
    for _ in range(2 + steps % 4):
        plan /= plan.sum(2, keepdims=True)
        plan /= plan.sum(1, keepdims=True)
    return plan @ _tokens(y)


def _attention(y: Array, _: int) -> Array:
    q = _tokens(y)
    return jax.nn.softmax(q @ q.mT / 6) @ q


def _heads(y: Array, size: int) -> Array:
    heads = math.gcd(y.shape[-1], 4)
    q = _tokens(y).reshape(y.shape[0], -1, heads, y.shape[-1] // heads)
    q = q.astype("float32") if q.dtype == "float16" else q  # JAX refuses that on a CPU.
    return jax.nn.dot_product_attention(q, q[::-1], q, is_causal=size % 2 == 0)


def _cross_attention(y: Array, count: int) -> Array:
    keys = _centres(y, count)
    return jax.nn.softmax(y @ keys.T / 6) @ keys


def _soft_histogram(y: Array, bins: int) -> Array:
    centres = jnp.linspace(-2, 2, bins, dtype=y.dtype)
    return jnp.exp(-4 * (y[..., None] - centres) ** 2).mean((1, 2))


def _histogram(y: Array, bins: int) -> Array:
    hits = jnp.floor(9 * y)[..., None] == jnp.arange(bins, dtype=y.dtype)
    return hits.sum((1, 2)) * y.mean((1, 2))[..., None]


def _triangles(y: Array, bins: int) -> Array:
    centres = jnp.linspace(0, 1, bins, dtype=y.dtype)
    return jax.nn.relu(1 - bins * abs(jax.nn.sigmoid(y)[..., None] - centres)).mean((1, 2, 3))


def _laplacian(u: Array) -> Array:
    inner = u[:, 1:-1, 1:-1]
    return u[:, :-2, 1:-1] + u[:, 2:, 1:-1] + u[:, 1:-1, :-2] + u[:, 1:-1, 2:] - 4 * inner


def _variation(y: Array, _: int) -> Array:
    down, across = y[:, 1:, 1:] - y[:, :-1, 1:], y[:, 1:, 1:] - y[:, 1:, :-1]
    return jnp.sqrt(down**2 + across**2 + 1e-3).mean((1, 2))


def _diffusion(y: Array, steps: int) -> Array:
    for _ in range(1 + steps % 3):
        changes = (jnp.roll(y, shift, axis) - y for shift in (-1, 1) for axis in (1, 2))
        y = y + sum(0.2 * d * jnp.exp(-d * d) for d in changes)
    return y


def _shifted(y: Array, count: int) -> list[Array]:
    padded = jnp.pad(y[::-1], [(0, 0), (0, 0), (_few(count), 0), (0, 0)])
    return [padded[:, :, shift : shift + y.shape[2]] for shift in range(_few(count))]


def _few(count: int) -> int:
    return 3 + count % 14


def _correlation(y: Array, count: int) -> Array:
    return jnp.stack([(y * shifted).mean(-1) for shifted in _shifted(y, count)], -1)


def _disparity(y: Array, count: int) -> Array:
    costs = abs(y[..., None, :] - jnp.stack(_shifted(y, count), -2)).mean(-1)
    return (jax.nn.softmax(-costs) * jnp.arange(_few(count), dtype=y.dtype)).sum(-1)


def _gaussians(y: Array, count: int) -> Array:
    means = _centres(y, count)
    z = (y[..., None, :] - means) * jnp.exp(-means[::-1] / 4)
    return jax.nn.logsumexp(-0.5 * (z**2).sum(-1) - means.sum(-1) / 4, -1).mean((1, 2))


def _logistics(y: Array, count: int) -> Array:
    z = y[..., None] - jnp.linspace(-2, 2, _few(count), dtype=y.dtype)
    return jax.nn.logsumexp(z - 2 * jax.nn.softplus(z), -1).mean((1, 2, 3))


def _classes(y: Array, count: int) -> Array:
    """Of a segmentation, channels first."""
    logits = y.reshape(y.shape[0], math.gcd(y.shape[-1], 2 ** (1 + count % 3)), -1)
    return -(jax.nn.log_softmax(logits, 1) * (logits[::-1] > 0)).mean((1, 2))


class Surrounding(NamedTuple):
    kind: str
    function: Callable[[Array, int], Array]
    # For each pixel, the elements of its largest array: from the pixels, channels and own size.
    spread: Callable[[int, int, int], int]


def _each_pair(pixels: int, channels: int, size: int) -> int:
    return pixels * channels


def _pairs(pixels: int, channels: int, size: int) -> int:
    return 8 * pixels


def _bins(pixels: int, channels: int, size: int) -> int:
    return channels * size


def _shifts(pixels: int, channels: int, size: int) -> int:
    return channels * _few(size)


def _pixels(pixels: int, channels: int, size: int) -> int:
    return 16 * channels


_BY_KIND: dict[str, dict[str, Any]] = {
    "distances": {
        "nearest": (lambda y, _: _squared_distances(y).min(-1), _each_pair),
        "mean distance": (lambda y, _: _squared_distances(y).mean((1, 2)), _each_pair),
        "city blocks": (lambda y, _: abs(_differences(y)).sum(-1), _each_pair),
        "nearest by product": (lambda y, _: _by_product(y).min(-1), _pairs),
        "codebook": (lambda y, n: _to_centres(y, n).min(-1), _bins),
        "Sinkhorn": (_sinkhorn, _pairs),
        "scaling": (_scaling, _pairs),
    },
    "kernels": {
        "Gaussian": (lambda y, _: jnp.exp(-_squared_distances(y) / 64).mean(1), _each_pair),
        "Gaussian by product": (lambda y, _: jnp.exp(-_by_product(y) / 64).mean(2), _pairs),
        "kernel regression": (lambda y, _: 1 / (8 + _by_product(y)) @ _tokens(y), _pairs),
        "features": (lambda y, n: jnp.cos(y @ _centres(y, 4 * n).T / 8).mean((1, 2)), _bins),
        "Gram": (_gram, _pairs),
    },
    "attention": {
        "attention": (_attention, _pairs),
        "heads": (_heads, lambda *sizes: 4 * _pairs(*sizes)),
        "cross-attention": (_cross_attention, _bins),
    },
    "histograms": {
        "histogram": (_histogram, _bins),
        "soft histogram": (_soft_histogram, _bins),
        "triangles": (_triangles, _bins),
    },
    "slices": {
        "Laplacian": (lambda y, _: jnp.tanh(_laplacian(y)), _pixels),
        "variation": (_variation, _pixels),
        "diffusion": (_diffusion, _pixels),
    },
    "cost-volumes": {
        "correlation": (_correlation, _shifts),
        "disparity": (_disparity, _shifts),
        "all pairs": (lambda y, _: lax.tanh(y @ y[::-1].mT / 8).max(-1), _pixels),
    },
    "mixtures": {
        "Gaussians": (_gaussians, _bins),
        "logistics": (_logistics, _shifts),
        "classes": (_classes, _pixels),
    },
}
SURROUNDINGS = {
    name: Surrounding(kind, *own) for kind, named in _BY_KIND.items() for name, own in named.items()
}


def surrounded(name: str, shape: Shape, size: int, is_beside: bool = False) -> Program:
    """`shape` is the layer's result's. If `is_beside`, that is an input, and the layer is tiny."""
    (batch, *image, channels), own = shape, SURROUNDINGS[name]
    x = (1, (8, 8), 8) if is_beside else (batch, tuple(image), 8)
    layer = conv(name, False, x, (1, 1), channels, "SAME")

    def function(ops: ModuleType, x: Array, w: Array, *given: Array) -> Any:
        y = layer.function(ops, x, w / 3)
        return (y, own.function(given[0], size)) if given else own.function(y, size)

    pixels = math.prod(image)
    title = f"{name} {size} {'beside' if is_beside else 'of'} {'x'.join(map(str, shape))}"
    work = batch * pixels * own.spread(pixels, channels, size)
    return Program(title, function, [*layer.shapes, *[shape] * is_beside], work)
