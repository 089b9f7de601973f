"""Trains a small depthwise-separable network on scikit-learn's digits, scaled up to 32x32."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import digits
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from tqdm import trange

import jax_gradops as jg

STEPS = 600
STOCK_STEPS = 4
BATCH = 32
REQUIRED_ACCURACY = 0.95

# Weights are (height, width, input channels per group, output channels).
WEIGHT_SHAPES = {
    "stem": (3, 3, 1, 32),
    "depthwise1": (3, 3, 1, 32),
    "pointwise1": (1, 1, 32, 64),
    "depthwise2": (3, 3, 1, 64),
    "pointwise2": (1, 1, 64, 64),
    "classifier": (4 * 4 * 64, 10),
}

Params = dict[str, tuple[jax.Array, jax.Array]]
Network = Callable[[Params, jax.Array], jax.Array]

optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))


def network(
    params: Params,
    x: jax.Array,
    conv: Callable[..., jax.Array] = jg.conv,
    max_pool: Callable[..., jax.Array] = jg.max_pool,
    avg_pool: Callable[..., jax.Array] = jg.avg_pool,
) -> jax.Array:
    x = jax.nn.relu(conv(x, *params["stem"], padding="SAME"))
    x = max_pool(x, 2)
    x = conv(x, *params["depthwise1"], padding="SAME", groups=32)
    x = jax.nn.relu(conv(x, *params["pointwise1"]))
    x = max_pool(x, 2)
    x = conv(x, *params["depthwise2"], padding="SAME", groups=64)
    x = jax.nn.relu(conv(x, *params["pointwise2"]))
    x = avg_pool(x, 2)
    w, bias = params["classifier"]
    return x.reshape(len(x), -1) @ w + bias


def stock_network(params: Params, x: jax.Array) -> jax.Array:
    """The same network on JAX's own operators, to compare step times."""

    def conv(
        x: jax.Array, w: jax.Array, bias: jax.Array, padding: str = "VALID", groups: int = 1
    ) -> jax.Array:
        axes = ("NHWC", "HWIO", "NHWC")
        return bias + lax.conv_general_dilated(
            x, w, (1, 1), padding, dimension_numbers=axes, feature_group_count=groups
        )

    def max_pool(x: jax.Array, n: int) -> jax.Array:
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, n, n, 1), (1, n, n, 1), "VALID")

    def avg_pool(x: jax.Array, n: int) -> jax.Array:
        return lax.reduce_window(x, 0.0, lax.add, (1, n, n, 1), (1, n, n, 1), "VALID") / n**2

    return network(params, x, conv, max_pool, avg_pool)


@partial(jax.jit, static_argnums=0)
def train_step(
    net: Network, params: Params, state: optax.OptState, images: jax.Array, labels: jax.Array
) -> tuple[Params, optax.OptState, jax.Array]:
    def loss_of(params: Params) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(net(params, images), labels).mean()

    loss, grads = jax.value_and_grad(loss_of)(params)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


def train(
    name: str, net: Network, steps: int, images: np.ndarray, labels: np.ndarray
) -> tuple[Params, float]:
    """Returns the trained parameters and the median step time in milliseconds."""
    rng = np.random.default_rng(0)
    params = {layer: init_layer(rng, shape) for layer, shape in WEIGHT_SHAPES.items()}
    state = optimizer.init(params)
    seconds = []
    for _ in (progress := trange(steps, desc=name, unit="step")):
        batch = rng.choice(len(images), BATCH, replace=False)
        start = time.perf_counter()
        params, state, loss = train_step(net, params, state, images[batch], labels[batch])
        jax.block_until_ready(params)
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return params, 1e3 * statistics.median(seconds[1:])  # The first step compiles.


def init_layer(rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    fan_in = np.prod(shape[:-1])
    return jnp.asarray(rng.normal(0, fan_in**-0.5, shape)), jnp.zeros(shape[-1])


def main() -> None:
    train_images, test_images, train_labels, test_labels = digits.load(size=32)

    params, our_ms = train("jax_gradops", network, STEPS, train_images, train_labels)
    _, stock_ms = train("stock JAX", stock_network, STOCK_STEPS, train_images, train_labels)
    accuracy = np.mean(jax.jit(network)(params, test_images).argmax(axis=-1) == test_labels)

    print(f"Held-out accuracy: {accuracy:.1%} on {len(test_labels)} images")
    print(f"Step time: {our_ms:.1f} ms; stock JAX: {stock_ms:.1f} ms ({stock_ms / our_ms:.1f}x)")
    if accuracy < REQUIRED_ACCURACY:
        sys.exit(f"The accuracy should be at least {REQUIRED_ACCURACY:.0%}.")


if __name__ == "__main__":
    main()
