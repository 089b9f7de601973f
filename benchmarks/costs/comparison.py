"""Programs that are timed against a baseline."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import jax_gradops as jg
from benchmarks.case import CHANNELS_LAST
from benchmarks.check import TOLERANCES, check_results
from benchmarks.contenders import Contender
from benchmarks.measure import kernels_run_by
from benchmarks.timing import time_alternately, timed

JG, ENABLED = "jg operators", "enable()"


@dataclass(frozen=True)
class Comparison:
    name: str
    subjects: Sequence[Contender]
    baselines: Sequence[Contender]  # The fastest counts.
    # Brings the results of a subject and of a baseline to one form, so that they can be checked.
    align: Callable[[list[Any], list[Any]], tuple[list[Any], list[Any]]] = lambda a, b: (a, b)
    baseline_calls: int = 1  # How many of its calls do a subject's work.
    allowance: Contender | None = None  # Its time is taken off each subject's.


@dataclass(frozen=True)
class Outcome:
    comparison: Comparison
    subject: str
    seconds: float
    baseline_seconds: float
    allowed_seconds: float
    kernels: Sequence[str]

    @property
    def ratio(self) -> float:
        return (self.seconds - self.allowed_seconds) / self.baseline_seconds


def program(label: str, call: Callable[[], Any], layout: str = CHANNELS_LAST) -> Contender:
    return Contender(label, layout, call, to_channels_last=lambda role, array: np.asarray(array))


def jax_program(label: str, function: Callable[..., Any], *arrays: Any) -> Contender:
    """Compiled under `enable()` if that is its label."""
    arrays = jax.device_put(arrays)
    with jg.enabled() if label == ENABLED else nullcontext():
        compiled = jax.jit(function).lower(*arrays).compile()
    return program(label, lambda: jax.block_until_ready(compiled(*arrays)))


def compare(comparison: Comparison, rounds: int) -> list[Outcome]:
    allowances = [comparison.allowance] if comparison.allowance else []
    results, first_calls = {}, {}
    for contender in (*comparison.subjects, *comparison.baselines, *allowances):
        result, first_calls[contender] = timed(contender.call)
        results[contender] = [np.asarray(array) for array in jax.tree.leaves(result)]
    for subject in comparison.subjects:
        for baseline in comparison.baselines:
            label = f"{comparison.name}, {subject.library} against {baseline.library}"
            got, expected = comparison.align(results[subject], results[baseline])
            check_results(label, got, expected, TOLERANCES[4])
    results.clear()

    seconds = time_alternately(first_calls, rounds)
    return [
        Outcome(
            comparison,
            subject.library,
            seconds[subject],
            comparison.baseline_calls * min(seconds[other] for other in comparison.baselines),
            sum(seconds[allowance] for allowance in allowances),
            kernels_run_by(subject.call),
        )
        for subject in comparison.subjects
    ]
