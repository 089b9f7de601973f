"""The text of the report: a row per layer and pass, then how they stand to their targets."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from statistics import geometric_mean

import torch

from benchmarks import targets
from benchmarks.contenders import OURS, OURS_FLOAT32, STOCK, TORCH
from benchmarks.limits import Limits
from benchmarks.measure import Measurement
from benchmarks.table import Table
from jax_gradops import _cpu

LAYER_NUMBERS = (
    "ours ms",
    "PyTorch ms",
    "stock JAX ms",
    "PyTorch/ours",
    "stock/ours",
    "of limit",
    "scratch MB",
)
FAMILY_NUMBERS = (
    "layers",
    "PyTorch/ours",
    "target",
    "met",
    "worst layer",
    "stock/ours",
    "of limit",
    "PyTorch of limit",
)
ROW_TARGET_NUMBERS = (
    "faster peer",
    "peer/ours",
    "at least",
    "met",
    "ours/float32",
    "at most",
    "met",
)
LAYER_LABELS = {"layer": 17, "pass": 16}


def describe_run(limits: Limits, layout: str, memory_is_kept: bool) -> str:
    page_faults = "leave out" if memory_is_kept else "include"
    return (
        f"jax_gradops ({_cpu.isa()}) and jax {version('jax')}, {layout}; "
        f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads, in its faster layout "
        "(L: channels last, F: channels first).\n"
        f"Limit on {limits.cores} cores: {limits.flops_per_second / 1e9:.0f} GFLOP/s "
        "(half that in float64), "
        f"{limits.bytes_per_second / 1e9:.1f} GB/s read plus written. "
        "Data that stays in a cache can beat it.\n"
        f"Times {page_faults} the page faults of fresh buffers."
    )


def layer_table(markdown: bool) -> Table:
    return Table(LAYER_LABELS, LAYER_NUMBERS, markdown)


def time_cells(measurement: Measurement, per_second: float) -> list[str]:
    """Our time, PyTorch's with its layout, and stock JAX's."""
    times = {library: per_second * seconds for library, seconds in measurement.seconds.items()}
    letter = measurement.torch_layout.removeprefix("channels_")[0].upper()
    return [number(times[OURS]), f"{number(times[TORCH])} {letter}", number(times.get(STOCK))]


def layer_cells(measurement: Measurement) -> list[str]:
    return [
        measurement.layer.name,
        measurement.pass_name,
        *time_cells(measurement, per_second=1e3),
        number(measurement.speedup_over(TORCH)),
        number(measurement.speedup_over(STOCK)),
        f"{measurement.share_of_limit(OURS):.0%}",
        number(measurement.scratch_bytes / 1e6),
    ]


def summarise(measurements: Sequence[Measurement], layout: str, markdown: bool) -> str:
    by_family = [member for member in measurements if not _has_row_target(member)]
    by_row = [member for member in measurements if _has_row_target(member)]
    sections = [summarise_families(by_family, layout, markdown)] if by_family else []
    if by_row:
        sections.append(summarise_rows(by_row, markdown))
    return "\n\n".join(sections)


def summarise_rows(measurements: Sequence[Measurement], markdown: bool) -> str:
    title = (
        f"Against the faster peer. The target is {targets.PEER_TARGET_AT_COPY_SPEED} where both "
        f"reach {targets.COPY_SPEED_SHARE:.0%} of the copy speed; "
        "? means that stock JAX did not run:"
    )
    table = Table(LAYER_LABELS, ROW_TARGET_NUMBERS, markdown)
    rows = [
        table.row([member.layer.name, member.pass_name, *_peer_cells(member), *_half_cells(member)])
        for member in measurements
    ]
    return "\n".join([title, "", table.header(), *rows])


def summarise_families(measurements: Sequence[Measurement], layout: str, markdown: bool) -> str:
    groups = defaultdict(list)
    for measurement in measurements:
        groups[measurement.layer.family, measurement.pass_name].append(measurement)
    table = Table({"family": 10, "pass": 16}, FAMILY_NUMBERS, markdown)
    rows = [
        table.row([*key, *_family_cells(group, targets.TARGETS.get((layout, *key)))])
        for key, group in groups.items()
    ]
    return "\n".join(["Geometric means:", "", table.header(), *rows])


def _has_row_target(measurement: Measurement) -> bool:
    family = measurement.layer.family
    return family in targets.ROW_TARGET_FAMILIES or OURS_FLOAT32 in measurement.seconds


def _peer_cells(measurement: Measurement) -> list[str]:
    peer, target = measurement.faster_peer, targets.peer_target(measurement)
    ratio = measurement.peer_over_ours
    unsettled = ratio >= target and STOCK not in measurement.seconds
    return [peer, number(ratio), number(target), "?" if unsettled else verdict(ratio >= target)]


def _half_cells(measurement: Measurement) -> list[str]:
    if OURS_FLOAT32 not in measurement.seconds:
        return ["-"] * 3
    ratio = measurement.seconds[OURS] / measurement.seconds[OURS_FLOAT32]
    target = targets.HALF_TYPE_TARGET
    return [number(ratio), number(target), verdict(ratio <= target)]


def verdict(met: bool) -> str:
    return "yes" if met else "NO"


def _family_cells(group: Sequence[Measurement], target: float | None) -> list[str]:
    over_torch, over_stock = speedups(group, TORCH), speedups(group, STOCK)
    mean = geometric_mean(over_torch)
    return [
        str(len(group)),
        number(mean),
        number(target),
        "-" if target is None else verdict(mean >= target),
        number(min(over_torch)),
        number(geometric_mean(over_stock) if over_stock else None),
        f"{geometric_mean(member.share_of_limit(OURS) for member in group):.0%}",
        f"{geometric_mean(member.share_of_limit(TORCH) for member in group):.0%}",
    ]


def speedups(group: Sequence[Measurement], library: str) -> list[float]:
    return [speedup for member in group if (speedup := member.speedup_over(library)) is not None]


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if value < 100 else f"{value:.0f}"
