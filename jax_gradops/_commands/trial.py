"""Runs one of `check`'s cases on our kernels and on XLA, and compares ours with the reference."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_gradops._backend.backends import Backend
from jax_gradops._commands.families import Case, Kind
from jax_gradops._commands.reference import Array
from jax_gradops.switch import enabled

# Errors that sums in float32 may have, Winograd's too, as a fraction of what `Kind` says.
_SUMS = 5e-5
_SECONDS, _MOST_CALLS = 0.05, 20


class Problem(NamedTuple):
    """Its inputs are exact in bfloat16, so it serves every type."""

    case: Case
    inputs: list[Array]
    dy: Array
    # The result, and then the gradients.
    expected: list[Array]
    magnitudes: list[Array]


class Outcome(NamedTuple):
    faults: list[str]
    kernels: frozenset[str] = frozenset()
    # For the forward pass and the gradients together.
    seconds: float | None = None
    xla_seconds: float | None = None


def pose(case: Case) -> Problem:
    random = np.random.default_rng(0)

    def draw(shape: tuple[int, ...]) -> Array:
        return random.standard_normal(shape).astype(jnp.bfloat16).astype(np.float64)

    inputs = list(map(draw, case.shapes.values()))
    _blank(inputs[0])
    y, pullback = case.reference(*inputs)
    _blank(dy := draw(y.shape))
    expected = [y, *pullback(dy)]
    if case.kind is Kind.PROGRAM:
        return Problem(case, inputs, dy, expected, [abs(array).max() for array in expected])
    if case.kind is Kind.SUMS:
        y, pullback = case.reference(*map(abs, inputs))
    return Problem(case, inputs, dy, expected, [abs(y), *pullback(abs(dy))])


def _blank(images: Array) -> None:
    """Zeros beside large values show up a kernel that leaks, and give a max pool ties."""
    size = images.shape[1]
    images[0, size // 3 :, : size // 2 + 1] = 0
    images[1, : size // 2] = 0


def attempt(problem: Problem, dtype: str, backend: Backend) -> Outcome:
    case = problem.case
    is_program = case.kind is Kind.PROGRAM
    arrays = [jnp.asarray(a.astype(jnp.dtype(dtype))) for a in (problem.dy, *problem.inputs)]
    ours, theirs = (
        case.run if is_program else partial(case.run, implementation=route)
        for route in ("native", "xla")
    )
    before = Counter(backend.extension.kernel_runs())
    try:
        with enabled() if is_program else contextlib.nullcontext():
            results, seconds = _measure(ours, arrays)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        return Outcome([f"it raised {type(error).__name__}: {error}"])
    runs = Counter(backend.extension.kernel_runs()) - before
    kernels = frozenset(key.partition("/")[2] for key in runs if "bias_grad" not in key)
    faults = list(_faults(problem, results, dtype))
    if not kernels or (is_program and "loop" not in kernels):
        faults.append("our kernels did not run")
    try:
        return Outcome(faults, kernels, seconds, _measure(theirs, arrays)[1])
    except jax.errors.JaxRuntimeError:  # That XLA lacks a type says nothing about our kernels.
        return Outcome(faults, kernels, seconds)


def _measure(run: Callable[..., jax.Array], arrays: Sequence[jax.Array]) -> tuple[Any, float]:
    """The result and the gradients, and the shortest time for them."""

    @jax.jit
    def step(dy: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
        y, pullback = jax.vjp(run, *inputs)
        return [y, *pullback(dy)]

    results, times = jax.block_until_ready(step(*arrays)), list[float]()
    while sum(times) < _SECONDS and len(times) < _MOST_CALLS:
        start = time.perf_counter()
        jax.block_until_ready(step(*arrays))
        times.append(time.perf_counter() - start)
    return results, min(times)


def _faults(problem: Problem, results: Sequence[jax.Array], dtype: str) -> Iterator[str]:
    names = ["the result", *(f"the gradient of {name}" for name in problem.case.shapes)]
    rounding = float(jnp.finfo(dtype).eps) / 2
    # A program also rounds what lies between its layers.
    sums = _SUMS + (4 * rounding if problem.case.kind is Kind.PROGRAM else 0)
    for name, result, expected, magnitude in zip(
        names, results, problem.expected, problem.magnitudes, strict=True
    ):
        found = np.asarray(result).astype(np.float64)
        # Written so that a NaN is wrong.
        wrong = ~(abs(found - expected) <= sums * magnitude + rounding * abs(expected))
        if wrong.any():
            first = tuple(np.argwhere(wrong)[0].tolist())
            yield (
                f"{name} is wrong in {wrong.sum()} of {wrong.size} places; at {first} it is "
                f"{found[first]:.7g}, not {expected[first]:.7g}"
            )
