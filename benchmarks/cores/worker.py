"""Runs a network's training step on some of the cores, in a process of its own."""

import os
import statistics
from collections.abc import Callable

import torch

import jax_gradops as jg
from benchmarks import timing
from benchmarks.case import CHANNELS_LAST
from benchmarks.cores.simulation import Call, Waking, recorded
from benchmarks.steps.training import NETWORKS, Task
from jax_gradops._backend.native import cpu

_steps: dict[bool, Callable[[], float]] = {}


def start(cores: int, threads: int) -> None:
    """Before JAX makes its pool of threads."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    os.environ["PJRT_NPROC"] = str(threads)
    torch.set_num_threads(cores)
    jg.keep_freed_memory()


def prepare(name: str, batch: int | None, size: int | None, with_torch: bool) -> None:
    task = Task(NETWORKS[name], batch, size)
    _steps[False] = task.jax_trainer("jax_gradops", task.in_flax()).step
    if with_torch:
        _steps[True] = task.torch_trainer(CHANNELS_LAST).step
    for step in _steps.values():
        step()


def take_turn(in_torch: bool = False) -> float:
    return timing.take_turn(_steps[in_torch])


def record(threads: int) -> tuple[list[Call], float]:
    """Our calls in one step, as planned for so many threads; and the nanoseconds outside them."""
    seconds: list[float] = []
    calls = recorded(lambda: seconds.append(timing.timed(_steps[False])[1]), threads)
    return calls, 1e9 * seconds[0] - sum(call.work for call in calls)


def time_waking() -> Waking | None:
    """The medians in a real step. None if it woke no thread."""
    cpu.start_recording(0)
    _steps[False]()
    _, costs, delays = cpu.stop_recording()
    return Waking(statistics.median(costs), statistics.median(delays)) if delays else None
