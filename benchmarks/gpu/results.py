"""Writes each measurement at once, as rows of the table from which the defaults are set."""

import csv
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax

from benchmarks.case import CHANNELS_LAST, Case, Function
from benchmarks.contenders import OURS, OURS_APART, STOCK, TORCH
from benchmarks.gpu.defaults import COLUMNS, Key, key_of
from benchmarks.measure import Measurement
from jax_gradops._backend import route
from jax_gradops._backend.cuda_defaults import kind_of, read_times
from jax_gradops._core.spec import Call
from jax_gradops._dropin.jaxprs import equations_in, without_unused


def kinds_of(function: Function, case: Case, layout: str) -> list[str]:
    """The kinds of the calls that one of our functions makes."""
    platform, types = route.expected_platform(), []
    for role, array in case.inputs:
        axes = (
            range(array.ndim) if layout == CHANNELS_LAST else role.channels_first_axes(array.ndim)
        )
        types.append(jax.ShapeDtypeStruct([array.shape[axis] for axis in axes], array.dtype))
    backend, calls = route.BACKENDS[platform], _calls(platform, partial(function, layout), types)
    assert backend is not None
    return sorted({kind_of(call, backend.plan(call).kernel) for call in calls})


def _calls(platform: str, function: Function, types: Any) -> Iterator[Call]:
    for equation, _ in equations_in(without_unused(jax.make_jaxpr(function)(*types))):
        if equation.primitive in route.SPECS or equation.primitive in route.WITH_PARTS:
            call = route.call_of(equation)
            if call.spec.has_parts and not route.takes_whole(platform, call):
                parts = partial(call.spec.lax_route, call.options)
                yield from _calls(platform, parts, call.operands)
            else:
                yield call


def keys_in(path: Path) -> set[Key]:
    return set(map(key_of, read_times(path))) if path.exists() else set()


def append(path: Path, measurement: Measurement, gpu: str) -> None:
    """A row for our kernels, and one for those that make each gradient apart, if they differ."""

    def microseconds(library: str) -> str:
        seconds = measurement.seconds.get(library)
        return "" if seconds is None else f"{seconds * 1e6:.1f}"

    layer = measurement.layer
    with path.open("a", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        if file.tell() == 0:
            writer.writerow(COLUMNS)
        for library, kinds in measurement.kinds.items():
            apart = microseconds(OURS_APART) if library == OURS else ""
            times = microseconds(library), apart, microseconds(STOCK), microseconds(TORCH)
            share = f"{measurement.share_of_limit(library):.0%}"
            key = layer.name, measurement.pass_name, layer.dtype, measurement.layout
            writer.writerow([*key, *times, share, gpu, " ".join(kinds)])
