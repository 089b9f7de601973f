"""Trains an ordinary Flax model, first as stock JAX runs it and then after `jg.enable()`."""

import argparse
import statistics
import time
from collections.abc import Sequence

import digits
import jax
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from tqdm import trange

import jax_gradops as jg

BATCH = 32
STOCK_STEPS = 4


class SmallMobileNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.Conv(32, (3, 3))(x))
        for channels in (64, 64, 128):
            x = nn.max_pool(x, (2, 2), strides=(2, 2))
            x = nn.Conv(x.shape[-1], (3, 3), feature_group_count=x.shape[-1])(x)
            x = nn.relu(nn.Conv(channels, (1, 1))(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


@jax.jit
def train_step(
    state: TrainState, images: jax.Array, labels: jax.Array
) -> tuple[TrainState, jax.Array]:
    def loss_of(params: optax.Params) -> jax.Array:
        logits = state.apply_fn(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def train(
    name: str, state: TrainState, steps: int, images: np.ndarray, labels: np.ndarray
) -> tuple[TrainState, float]:
    """Returns the trained state and the median step time in milliseconds."""
    rng = np.random.default_rng(0)
    seconds, losses = [], []
    for _ in trange(steps, desc=name, unit="step", leave=False, disable=None):
        batch = rng.choice(len(images), BATCH, replace=False)
        start = time.perf_counter()
        state, loss = jax.block_until_ready(train_step(state, images[batch], labels[batch]))
        seconds.append(time.perf_counter() - start)
        losses.append(f"{loss:.4f}")
    milliseconds = 1e3 * statistics.median(seconds[1:])  # The first step compiles.
    print(f"{name}: {milliseconds:.1f} ms a step; first losses", *losses[:STOCK_STEPS])
    return state, milliseconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="after enable() (default: 400)")
    steps = max(parser.parse_args(argv).steps, STOCK_STEPS)

    images, test_images, labels, test_labels = digits.load(size=32)
    model = SmallMobileNet()
    params = jax.jit(model.init)(jax.random.key(0), images[:1])
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, steps))
    start = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)

    _, stock_ms = train("Stock JAX", start, STOCK_STEPS, images, labels)

    jg.enable()  # The one line.

    state, our_ms = train("Enabled", start, steps, images, labels)
    accuracy = np.mean(jax.jit(model.apply)(state.params, test_images).argmax(-1) == test_labels)
    print(f"{stock_ms / our_ms:.1f} times as fast. Held-out accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
