"""Times training steps of `keras.applications` models: on JAX, with and without enable(), and on
Keras' PyTorch backend."""

import argparse
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np

import jax_gradops as jg
from benchmarks import timing
from benchmarks.options import positive
from jax_gradops._tools.tables import Table

# Label -> Keras' backend, which a process cannot change.
BACKENDS = {"enable()": "jax", "stock JAX": "jax", "PyTorch": "torch"}
MODELS = ("ResNet50", "MobileNetV3Large")
CLASSES = 10
# Of the first step, which starts from the same weights and batch on every backend.
LOSS_TOLERANCE = 1e-3


@cache
def _trainer(label: str, name: str, batch: int, size: int) -> Any:
    os.environ["KERAS_BACKEND"] = BACKENDS[label]
    import keras

    if label == "enable()":
        jg.enable()
    model = getattr(keras.applications, name)(
        weights=None, input_shape=(size, size, 3), classes=CLASSES
    )
    rng = np.random.default_rng(0)
    for layer in model.layers:
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0  # Each backend would draw another mask.
    for weight in (own for own in model.trainable_weights if len(own.shape) > 1):
        scale = np.sqrt(np.prod(weight.shape[:-1]))
        weight.assign(rng.standard_normal(weight.shape, np.float32) / np.float32(scale))
    model.compile(keras.optimizers.SGD(1e-3, momentum=0.9), "sparse_categorical_crossentropy")
    images = rng.uniform(0, 255, (batch, size, size, 3)).astype(np.float32)
    return partial(model.train_on_batch, images, rng.integers(CLASSES, size=batch))


def _first_loss(*trainer: Any) -> float:
    return float(_trainer(*trainer)())


def _take_turn(*trainer: Any) -> float:
    return timing.take_turn(_trainer(*trainer))


def measure(name: str, options: argparse.Namespace) -> list[float]:
    """Each backend's median. They take turns, each in a process of its own."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {
            label: stack.enter_context(ProcessPoolExecutor(1, context)) for label in BACKENDS
        }

        def ask(work: Callable[..., float], label: str) -> float:
            return workers[label].submit(work, label, name, options.batch, options.size).result()

        losses = {label: ask(_first_loss, label) for label in BACKENDS}
        if not np.ptp(list(losses.values())) <= LOSS_TOLERANCE * losses["PyTorch"]:
            sys.exit(f"Wrong result: the first losses of {name} differ: {losses}")
        turns = [partial(ask, _take_turn, label) for label in BACKENDS]
        return list(map(statistics.median, timing.in_rounds(turns, options.rounds)))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.applications", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"(default: {' '.join(MODELS)})")
    add("--batch", type=positive, default=8, help="(default: %(default)s)")
    add("--size", type=positive, default=224, help="of the images (default: %(default)s)")
    add("--rounds", type=positive, default=5, help="steps each (default: %(default)s)")
    add("--markdown", action="store_true", help="print a Markdown table")
    options = parser.parse_args(argv)
    titles = (*(f"{label}, ms" for label in BACKENDS), "stock/enabled", "PyTorch/enabled")
    table = Table([("model", 18), *titles], options.markdown)
    print(table.header())
    for name in options.names or MODELS:
        ours, *others = seconds = measure(name, options)
        cells = [f"{1e3 * own:.0f}" for own in seconds] + [f"{own / ours:.2f}" for own in others]
        print(table.row([name, *cells]), flush=True)


if __name__ == "__main__":
    main()
