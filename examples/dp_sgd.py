"""Differentially private SGD: `vmap(grad)` gives each example's gradient, to be clipped.

This shows the method. Real privacy also needs secret, cryptographically secure randomness.
"""

import argparse
import math
import statistics
import time
from collections.abc import Sequence

import digits
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import jax_gradops as jg

SAMPLING_RATE = 0.15
CLIP_NORM = 1.0
NOISE_MULTIPLIER = 2.0
LEARNING_RATE = 1.0
DELTA = 1e-5
CHUNK = 64  # Batches vary in size; chunks of one size compile once.

WEIGHT_SHAPES = {
    "stem": (5, 5, 1, 16),
    "depthwise": (3, 3, 1, 16),
    "pointwise": (1, 1, 16, 32),
    "classifier": (4 * 4 * 32, 10),
}

Params = dict[str, jax.Array]


def network(params: Params, image: jax.Array) -> jax.Array:
    """The logits of one image: our operators need no batch axis."""
    x = jnp.tanh(jg.conv(image, params["stem"], padding="SAME"))
    x = jg.avg_pool(x, (2, 2))
    x = jg.conv(x, params["depthwise"], padding="SAME", groups=16)
    x = jnp.tanh(jg.conv(x, params["pointwise"]))
    return jg.avg_pool(x, (2, 2)).ravel() @ params["classifier"]


def loss(params: Params, image: jax.Array, label: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(network(params, image), label)


@jax.jit
def add_clipped_gradients(
    total: Params, params: Params, images: jax.Array, labels: jax.Array, is_real: jax.Array
) -> Params:
    # Each convolution's gradients, for all the examples, are one call of one kernel.
    grads = jax.vmap(jax.grad(loss), in_axes=(None, 0, 0))(params, images, labels)
    scales = is_real / jnp.maximum(1, jax.vmap(optax.tree.norm)(grads) / CLIP_NORM)
    return jax.tree.map(lambda total, each: total + jnp.tensordot(scales, each, 1), total, grads)


def private_step(
    rng: np.random.Generator, params: Params, images: np.ndarray, labels: np.ndarray
) -> Params:
    batch = np.flatnonzero(rng.random(len(images)) < SAMPLING_RATE)  # Poisson sampling.
    total = _normal(rng, dict.fromkeys(params, NOISE_MULTIPLIER * CLIP_NORM))
    for start in range(0, len(batch), CHUNK):
        chunk, is_real = np.resize(batch[start:], CHUNK), np.arange(CHUNK) < len(batch) - start
        total = add_clipped_gradients(total, params, images[chunk], labels[chunk], is_real)
    rate = LEARNING_RATE / (SAMPLING_RATE * len(images))
    return jax.tree.map(lambda weight, gradient: weight - rate * gradient, params, total)


def epsilon(steps: int, rate: float = SAMPLING_RATE, noise: float = NOISE_MULTIPLIER) -> float:
    """An upper bound at DELTA, from the Renyi divergence of the sampled Gaussian mechanism."""

    def at_order(order: int) -> float:
        chances = {
            k: math.comb(order, k) * rate**k * (1 - rate) ** (order - k) for k in range(order + 1)
        }
        terms = [math.log(p) + k * (k - 1) / (2 * noise**2) for k, p in chances.items() if p > 0]
        log_moment = np.logaddexp.reduce(terms)
        return (steps * log_moment - math.log(DELTA)) / (order - 1)

    return min(map(at_order, range(2, 64)))


def _normal(rng: np.random.Generator, deviations: dict[str, float]) -> Params:
    return {
        name: jnp.asarray(rng.normal(0, deviations[name], shape), jnp.float32)
        for name, shape in WEIGHT_SHAPES.items()
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="(default: %(default)s)")
    steps = max(parser.parse_args(argv).steps, 1)

    images, test_images, labels, test_labels = digits.load(size=16)
    rng = np.random.default_rng(0)
    params = _normal(rng, {name: math.prod(s[:-1]) ** -0.5 for name, s in WEIGHT_SHAPES.items()})
    seconds = []
    for _ in trange(steps, unit="step", leave=False, disable=None):
        start = time.perf_counter()
        params = jax.block_until_ready(private_step(rng, params, images, labels))
        seconds.append(time.perf_counter() - start)

    logits = jax.jit(jax.vmap(network, in_axes=(None, 0)))(params, test_images)
    print(
        f"{steps} steps of about {SAMPLING_RATE * len(images):.0f} per-example gradients, "
        f"{1e3 * statistics.median(seconds):.1f} ms each"
    )
    accuracy = np.mean(logits.argmax(-1) == test_labels)
    print(f"Held-out accuracy: {accuracy:.1%} at epsilon {epsilon(steps):.1f}, delta {DELTA:g}")


if __name__ == "__main__":
    main()
