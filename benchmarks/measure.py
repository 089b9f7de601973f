"""Checks one case, then times it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from benchmarks.case import CHANNELS_FIRST, CHANNELS_LAST, Case
from benchmarks.check import PEER_HALF_TOLERANCE, TOLERANCES, check_results
from benchmarks.contenders import (
    OURS,
    OURS_FLOAT32,
    PEERS,
    STOCK,
    Contender,
    jax_contender,
    torch_contender,
)
from benchmarks.layers import Layer
from benchmarks.limits import Limits
from benchmarks.timing import ROUNDS, time_alternately
from jax_gradops import _cpu


@dataclass(frozen=True)
class Measurement:
    layer: Layer
    pass_name: str
    seconds: dict[str, float]  # By library; each peer's is that of its fastest contender.
    torch_layout: str
    limit_seconds: float
    copy_seconds: float
    scratch_bytes: int = 0
    notes: Sequence[str] = ()

    @property
    def faster_peer(self) -> str:
        return min((peer for peer in PEERS if peer in self.seconds), key=self.seconds.__getitem__)

    @property
    def peer_over_ours(self) -> float:
        return self.seconds[self.faster_peer] / self.seconds[OURS]

    def speedup_over(self, library: str) -> float | None:
        """That library's time over ours, if it ran."""
        return self.seconds[library] / self.seconds[OURS] if library in self.seconds else None

    def share_of_limit(self, library: str) -> float:
        return self.limit_seconds / self.seconds[library]


def measure(
    layer: Layer,
    case: Case,
    limits: Limits,
    *,
    layout: str = CHANNELS_LAST,
    stock: bool = True,
    rounds: int = ROUNDS,
) -> Measurement:
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(case.dtype == np.float64):
        ours = jax_contender(OURS, case.ours, case, layout)
        in_torch = [
            torch_contender(function, case, order)
            for function in case.torch
            for order in (CHANNELS_LAST, CHANNELS_FIRST)
        ]
        contenders = [*in_torch, ours]
        if stock:
            contenders += [jax_contender(STOCK, function, case, layout) for function in case.stock]
        reference = in_torch[0]
        if case.dtype.itemsize == 2:
            wide = case.in_float32()
            reference = torch_contender(wide.torch[0], wide, CHANNELS_LAST)
            contenders.append(jax_contender(OURS_FLOAT32, wide.ours, wide, layout))

        seconds = time_alternately(_check_first_calls(layer, case, reference, contenders), rounds)
        _cpu.take_scratch_peak()  # Forgets that of the other calls.
        ours.call()

    return Measurement(
        layer,
        case.pass_name,
        seconds=fastest_by_library(seconds),
        torch_layout=min(in_torch, key=seconds.__getitem__).layout,
        limit_seconds=limits.seconds(case.flops, case.least_bytes, layer.dtype),
        copy_seconds=limits.copy_seconds(case.least_bytes),
        scratch_bytes=ours.xla_temp_bytes + _cpu.take_scratch_peak(),
    )


def fastest_by_library(seconds: Mapping[Contender, float]) -> dict[str, float]:
    slowest_first = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return {contender.library: seconds[contender] for contender in slowest_first}


def _check_first_calls(
    layer: Layer, case: Case, reference: Contender, contenders: Sequence[Contender]
) -> dict[Contender, float]:
    """Checks every contender against the reference, and returns how long each call took."""
    expected, reference_seconds = call_once(case, reference)
    seconds = dict.fromkeys(contenders, reference_seconds)
    for contender in contenders:
        if contender is reference:
            continue
        results, seconds[contender] = call_once(case, contender)
        label = (
            f"{layer.name} {case.pass_name}, {contender.library} ({contender.layout}) "
            f"against {reference.library} ({reference.layout}, {expected[0].dtype})"
        )
        is_half = case.dtype.itemsize == 2 and contender.library != OURS_FLOAT32
        is_loose = is_half and contender.library in PEERS
        tolerance = PEER_HALF_TOLERANCE if is_loose else TOLERANCES[case.dtype.itemsize]
        check_results(label, results, expected, tolerance, case.dtype if is_half else None)
    return seconds


def call_once(case: Case, contender: Contender) -> tuple[list[np.ndarray], float]:
    """The results, channels last, and the seconds that they took."""
    start = time.perf_counter()
    results = contender.call()
    seconds = time.perf_counter() - start
    outputs = zip(case.output_roles, results, strict=True)
    return [contender.to_channels_last(role, result) for role, result in outputs], seconds
