"""The programs on which two builds of the package are compared. They use only its public API."""

import argparse
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from benchmarks.case import random_arrays
from benchmarks.programs.draw import draw_programs
from benchmarks.programs.kinds import TOLERANCES, Program
from benchmarks.programs.listed import LISTED

CLASSIC = ("resnet18", "mobilenetv2", "efficientnet_b0", "convnext_t", "unet")
MODERN = ("diffusion", "vit", "densenet121", "deeplab")
STEPS = (*CLASSIC, *MODERN)
GROUPS = {
    "steps": STEPS,
    "classic": CLASSIC,
    "modern": MODERN,
    "variants": (
        *("mobilenetv2-equinox", "mobilenetv2-keras", "resnet18-bfloat16", "unet-bfloat16"),
        "convnext_t-forward",
    ),
    "graphs": [f"graph-{number}" for number in range(60)],
    "listed": [f"listed-{number}" for number in range(len(LISTED))],
    "drawn": [f"drawn-{number}" for number in range(150)],
}
_NETWORK = rf"({'|'.join(STEPS)}|mobilenetv2-equinox|mobilenetv2-keras)(-bfloat16)?(-forward)?"
_NUMBERED = rf"(graph|drawn)-\d+|{'|'.join(GROUPS['listed'])}"
# The tests' own shapes are so small that `enable()` would leave them to XLA.
_GRAPH_SHAPES = [(4, 16, 16, 32), (3, 21, 21, 24), (8, 28, 28, 48)]


class Subject(NamedTuple):
    title: str
    function: Callable[..., Any]
    arrays: Sequence[Any]
    # How far two builds' results may differ, as a share of their norm. For a training step, there
    # is one for the loss and one for the gradients.
    tolerances: Sequence[float]
    # Of a training step, which takes its state first, and returns the next one and the loss.
    optimiser: Any = None

    @property
    def trains(self) -> bool:
        return self.optimiser is not None

    def lower(self) -> jax.stages.Lowered:
        return jax.jit(self.function, donate_argnums=(0,) * self.trains).lower(*self.arrays)

    def comparable(self, results: Any) -> list[tuple[np.ndarray, float]]:
        """The results of the first call, each with its tolerance."""
        if self.trains:
            (_, _, state), loss = results
            gradients = jax.tree.leaves(self.optimiser.first_gradients(state))
            results = loss, np.concatenate([np.ravel(own) for own in gradients])
        arrays = [np.array(own, np.float64) for own in jax.tree.leaves(results)]
        if not self.trains:  # Some graphs hold a NaN, and long sums overflow float16.
            arrays = [np.nan_to_num(own, posinf=0, neginf=0) for own in arrays]
        return list(zip(arrays, cycle(self.tolerances)))


def add_names(parser: argparse.ArgumentParser, default: Sequence[str]) -> None:
    """Each argument becomes a list of programs' names."""

    def names(text: str) -> Sequence[str]:
        if text not in GROUPS and not re.fullmatch(f"{_NETWORK}|{_NUMBERED}", text):
            raise argparse.ArgumentTypeError(f"no program or group {text!r}; see --help")
        return GROUPS.get(text, [text])

    parser.add_argument(
        "names",
        nargs="*",
        type=names,
        default=list(map(names, default)),
        metavar="NAME",
        help=f"a group, of {', '.join(GROUPS)}; graph-N, listed-N or drawn-N; or a network, as in "
        f"{_NETWORK} (default: {', '.join(default)})",
    )


@contextmanager
def subject(name: str, batch: int | None = None, size: int | None = None) -> Iterator[Subject]:
    """Lower and run it inside the block. Only networks take a batch and a size."""
    kind, *rest = name.split("-")
    if kind == "graph":
        yield _graph(int(rest[0]))
    elif kind in ("listed", "drawn"):
        programs = LISTED if kind == "listed" else draw_programs(seed=0)
        program = next(islice(programs, int(rest[0]), None))
        with jax.enable_x64(program.dtype == "float64"):
            yield _program(program)
    else:
        yield _network(kind, rest, batch, size)


def _network(name: str, variants: Sequence[str], batch: int | None, size: int | None) -> Subject:
    # Here, since PyTorch and Flax take seconds to import.
    from benchmarks.steps.training import NETWORKS, Task, tolerances

    network = NETWORKS[name]
    task = Task(network, batch, size, "bfloat16" in variants)
    library = next((own for own in variants if own in ("equinox", "keras")), None)
    model = task.in_library(library) if library else task.in_flax()
    step, (state, images, labels) = task.jax_step(model)
    title = "x".join(map(str, task.images.shape))
    if "forward" in variants:
        arrays, tolerance = [*state[:2], images], TOLERANCES[2 if task.mixed else 4]
        return Subject(title, lambda *own: task.forward(model, *own)[0], arrays, [tolerance])
    return Subject(title, step, [state, images, labels], tolerances(task.mixed), network.optimiser)


def _program(program: Program) -> Subject:
    arrays = random_arrays(program.dtype, *program.shapes)
    title, tolerance = f"{program.name}, {program.dtype}", TOLERANCES[arrays[0].itemsize]
    return Subject(title, partial(program.function, jax.lax), arrays, [tolerance])


def _graph(number: int) -> Subject:
    def conv(x: jax.Array, w: jax.Array, numbers: Any) -> jax.Array:
        return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers)

    # The graphs take only `conv` from this module, which imports one build's private names.
    sys.modules.setdefault("support.fusion", SimpleNamespace(conv=conv))  # type: ignore[arg-type]
    from support import graphs  # type: ignore[import-not-found]

    with mock.patch.object(graphs, "SHAPES", _GRAPH_SHAPES):
        graph = graphs.draw_graph(np.random.default_rng([0, number]))
    title = f"{'x'.join(map(str, graph.arrays[0].shape))}, {graph.arrays[0].dtype}"
    return Subject(
        title,
        lambda *own: (graph.derivatives(*own), graph.equalities(*own)),
        graph.arrays,
        [TOLERANCES[graph.arrays[0].itemsize]],
    )
