"""Checks one case, then times it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import jax
import numpy as np

from benchmarks.case import CHANNELS_LAST, LAYOUTS, Case
from benchmarks.check import OUR_CPU_TOLERANCE, PEER_HALF_TOLERANCE, TOLERANCES, check_results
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
from benchmarks.timing import ROUNDS, time_alternately, timed
from jax_gradops import _cpu


@dataclass(frozen=True)
class Measurement:
    layer: Layer
    pass_name: str
    seconds: dict[str, float]  # By library; each peer's is that of its fastest contender.
    torch_layout: str
    limit_seconds: float
    scratch_bytes: int = 0
    notes: Sequence[str] = ()
    layout: str = CHANNELS_LAST  # Ours and stock JAX's.
    kernels: Sequence[str] = ()
    # On a GPU, the kinds of call that each of our contenders makes.
    kinds: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def peer_over_ours(self) -> float:
        return (
            min(self.seconds[peer] for peer in PEERS if peer in self.seconds) / self.seconds[OURS]
        )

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
    layouts: Sequence[str] = (CHANNELS_LAST,),
    stock: bool = True,
    rounds: int = ROUNDS,
    brief: bool = False,
) -> list[Measurement]:
    """A measurement for each of our layouts, all against the same times of PyTorch."""
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(case.dtype == np.float64):
        in_torch = [
            torch_contender(function, case, order) for function in case.torch for order in LAYOUTS
        ]
        in_jax = [_jax_contenders(case, layout, stock) for layout in layouts]
        first_calls = _check_first_calls(layer, case, [*in_torch, *chain(*in_jax)])
        seconds = time_alternately(first_calls, rounds, brief)
        return [
            Measurement(
                layer,
                case.pass_name,
                seconds=fastest_by_library({c: seconds[c] for c in (*in_torch, ours, *others)}),
                torch_layout=min(in_torch, key=seconds.__getitem__).layout,
                limit_seconds=limits.seconds(case.flops, case.least_bytes, layer.dtype),
                scratch_bytes=ours.xla_temp_bytes + scratch_bytes(ours.call),
                layout=ours.layout,
                kernels=kernels_run_by(ours.call),
            )
            for ours, *others in in_jax
        ]


def fastest_by_library(seconds: Mapping[Contender, float]) -> dict[str, float]:
    slowest_first = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return {contender.library: seconds[contender] for contender in slowest_first}


def kernels_run_by(call: Callable[[], object]) -> list[str]:
    """The names of our kernels that `call` runs, in the order of their handlers' names."""
    before = Counter(_cpu.kernel_runs())
    call()
    runs = Counter(_cpu.kernel_runs()) - before
    return list(dict.fromkeys(key.split("/")[1] for key in sorted(runs)))


def scratch_bytes(call: Callable[[], object]) -> int:
    _cpu.take_scratch_peak()  # Forgets that of the other calls.
    call()
    return _cpu.take_scratch_peak()


def _jax_contenders(case: Case, layout: str, stock: bool) -> list[Contender]:
    """Ours comes first."""
    contenders = [jax_contender(OURS, case.ours, case, layout)]
    if stock:
        contenders += [jax_contender(STOCK, function, case, layout) for function in case.stock]
    if case.dtype.itemsize == 2:
        contenders.append(jax_contender(OURS_FLOAT32, case.ours, case.widened(np.float32), layout))
    return contenders


def _check_first_calls(
    layer: Layer, case: Case, contenders: Sequence[Contender]
) -> dict[Contender, float]:
    """Checks every contender against float64, and returns how long each call took."""
    reference = torch_contender(case.torch[0], case.widened(np.float64), CHANNELS_LAST)
    expected, _ = call_once(case, reference)
    seconds = {}
    for contender in contenders:
        results, seconds[contender] = call_once(case, contender)
        label = (
            f"{layer.name} {case.pass_name}, {contender.library} ({contender.layout}) "
            "against PyTorch in float64"
        )
        dtype = np.dtype(np.float32) if contender.library == OURS_FLOAT32 else case.dtype
        check_results(label, results, expected, _tolerance(contender.library, dtype), dtype)
    return seconds


def _tolerance(library: str, dtype: np.dtype) -> float:
    if library not in PEERS:
        return min(OUR_CPU_TOLERANCE, TOLERANCES[dtype.itemsize])
    return PEER_HALF_TOLERANCE if dtype.itemsize == 2 else TOLERANCES[dtype.itemsize]


def call_once(case: Case, contender: Contender) -> tuple[list[np.ndarray], float]:
    """The results, channels last, and the seconds that they took."""
    results, seconds = timed(contender.call)
    outputs = zip(case.output_roles, results, strict=True)
    return [contender.to_channels_last(role, result) for role, result in outputs], seconds
