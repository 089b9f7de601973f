"""Checks one case, then times it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.case import CHANNELS_FIRST, CHANNELS_LAST, Case
from benchmarks.check import check_results
from benchmarks.contenders import OURS, STOCK, TORCH, Contender, jax_contender, torch_contender
from benchmarks.layers import Layer
from benchmarks.limits import Limits
from benchmarks.timing import ROUNDS, time_alternately
from jax_gradops import _cpu


@dataclass(frozen=True)
class Measurement:
    layer: Layer
    pass_name: str
    seconds: dict[str, float]  # By library; PyTorch's is that of its faster layout.
    torch_layout: str
    limit_seconds: float
    scratch_bytes: int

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
    torch_layouts = [torch_contender(case, order) for order in (CHANNELS_LAST, CHANNELS_FIRST)]
    ours = jax_contender(OURS, case.ours, case, layout)
    contenders = [*torch_layouts, ours]
    if stock:
        contenders.append(jax_contender(STOCK, case.stock, case, layout))

    _cpu.take_scratch_peak()  # Forgets the previous case's.
    seconds = time_alternately(_check_first_calls(layer, case, contenders), rounds)
    faster_torch = min(torch_layouts, key=seconds.__getitem__)
    by_library = {contender.library: seconds[contender] for contender in contenders}
    return Measurement(
        layer,
        case.pass_name,
        seconds={**by_library, TORCH: seconds[faster_torch]},
        torch_layout=faster_torch.layout,
        limit_seconds=limits.seconds(case.flops, case.least_bytes),
        scratch_bytes=ours.xla_temp_bytes + _cpu.take_scratch_peak(),
    )


def _check_first_calls(
    layer: Layer, case: Case, contenders: Sequence[Contender]
) -> dict[Contender, float]:
    """Checks every contender against the first, and returns how long each call took."""
    reference, *others = contenders
    seconds = {}
    expected, seconds[reference] = _call(case, reference)
    for contender in others:
        results, seconds[contender] = _call(case, contender)
        label = (
            f"{layer.name} {case.pass_name}, {contender.library} ({contender.layout}) "
            f"against {reference.library} ({reference.layout})"
        )
        check_results(label, results, expected, case.tolerance)
    return seconds


def _call(case: Case, contender: Contender) -> tuple[list[np.ndarray], float]:
    start = time.perf_counter()
    results = contender.call()
    seconds = time.perf_counter() - start
    outputs = zip(case.output_roles, results, strict=True)
    return [contender.to_channels_last(role, result) for role, result in outputs], seconds
