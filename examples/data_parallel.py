"""Data-parallel training over several processes: one for each socket, or for each machine.

Start each with its own number, and all with the address of process 0:

    python examples/data_parallel.py --coordinator localhost:7777 --processes 2 --process 0 &
    python examples/data_parallel.py --coordinator localhost:7777 --processes 2 --process 1
"""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_gradops as jg

BATCH, SIZE, CHANNELS, CLASSES = 32, 24, 32, 4
LEARNING_RATE = 0.5
SHAPES = [(3, 3, 1, CHANNELS), (3, 3, CHANNELS, CHANNELS), (CHANNELS, CLASSES)]


def loss_of(weights: list[jax.Array], x: jax.Array, labels: jax.Array) -> jax.Array:
    for w in weights[:-1]:
        x = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        x = jax.nn.silu(jax.nn.standardize(x, (0, 1, 2)))  # Over the batches of all processes.
    chances = jax.nn.log_softmax(x.mean((1, 2)) @ weights[-1])
    return -jnp.take_along_axis(chances, labels[:, None], 1).mean()


@jax.jit
def train_step(
    weights: list[jax.Array], images: jax.Array, labels: jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(weights, images, labels)
    return [w - LEARNING_RATE * dw for w, dw in zip(weights, gradients, strict=True)], loss


def draw_stripes(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy images, each labelled by the direction of its stripes."""
    labels = rng.integers(CLASSES, size=count)
    angles, (y, x) = (np.pi * labels / CLASSES)[:, None, None], np.indices((SIZE, SIZE))
    images = np.sin(x * np.cos(angles) + y * np.sin(angles)) + rng.normal(0, 0.3, (count, *x.shape))
    return images[..., None].astype(np.float32), labels.astype(np.int32)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--coordinator", required=True, metavar="HOST:PORT")
    parser.add_argument("--processes", required=True, type=int)
    parser.add_argument("--process", required=True, type=int)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args(argv)
    jax.distributed.initialize(options.coordinator, options.processes, options.process)
    jg.enable()

    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    whole, by_batch = (NamedSharding(mesh, own) for own in (PartitionSpec(), PartitionSpec("data")))
    same_in_all, own = np.random.default_rng(0), np.random.default_rng([1, options.process])
    first = [same_in_all.normal(0, 0.1, shape).astype(np.float32) for shape in SHAPES]
    weights = jax.make_array_from_process_local_data(whole, first)
    for step in range(options.steps):
        batch = jax.make_array_from_process_local_data(by_batch, draw_stripes(own, BATCH))
        weights, loss = train_step(weights, *batch)
        print(f"process {options.process}, step {step}: loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
