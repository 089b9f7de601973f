"""The text of the report: a row per layer and pass, then how they stand to their targets."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from itertools import compress
from statistics import geometric_mean

import torch

from benchmarks import targets
from benchmarks.case import CHANNELS_FIRST, CHANNELS_LAST
from benchmarks.contenders import OURS, OURS_FLOAT32, STOCK, TORCH
from benchmarks.limits import Limits
from benchmarks.measure import Measurement
from benchmarks.table import Table
from jax_gradops import _cpu

LAYER_NUMBERS = (
    "ours, ms",
    "PyTorch, ms",
    "stock JAX, ms",
    "PyTorch/ours",
    "stock/ours",
    "of limit",
    "scratch MB",
    "kernels",
)
FAMILY_NUMBERS = (
    "layers",
    "PyTorch/ours",
    "target",
    "met",
    "worst layer",
    "at least",
    "met",
    "stock/ours",
    "of limit",
    "PyTorch of limit",
)
TARGET_TITLES = ("target", "at least", "met")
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
LAYOUT_LETTERS = {CHANNELS_LAST: "L", CHANNELS_FIRST: "F"}


def describe_versions() -> str:
    return (
        f"jax_gradops ({_cpu.isa()}) and jax {version('jax')}; "
        f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads, in its faster layout "
        "(L: channels last, F: channels first)."
    )


def describe_run(limits: Limits, memory_is_kept: bool) -> str:
    page_faults = "leave out" if memory_is_kept else "include"
    return (
        f"{describe_versions()}\n"
        f"Limit on {limits.cores} cores: {limits.flops_per_second / 1e9:.0f} GFLOP/s "
        "(half that in float64), "
        f"{limits.bytes_per_second / 1e9:.1f} GB/s read plus written. "
        "Winograd, which needs fewer FLOPs, and data that stays in a cache can beat it.\n"
        f"Times {page_faults} the page faults of fresh buffers."
    )


def layer_table(markdown: bool) -> Table:
    return Table(LAYER_LABELS, LAYER_NUMBERS, markdown)


def time_cells(measurement: Measurement, per_second: float) -> list[str]:
    """Our time and PyTorch's, with their layouts, and stock JAX's."""
    times = {library: per_second * seconds for library, seconds in measurement.seconds.items()}
    return [
        f"{number(times[OURS])} {LAYOUT_LETTERS[measurement.layout]}",
        f"{number(times[TORCH])} {LAYOUT_LETTERS[measurement.torch_layout]}",
        number(times.get(STOCK)),
    ]


def layer_cells(measurement: Measurement) -> list[str]:
    return [
        measurement.layer.name,
        measurement.pass_name,
        *time_cells(measurement, per_second=1e3),
        number(measurement.speedup_over(TORCH)),
        number(measurement.speedup_over(STOCK)),
        f"{measurement.share_of_limit(OURS):.0%}",
        number(measurement.scratch_bytes / 1e6),
        "+".join(measurement.kernels),
    ]


def summarise(measurements: Sequence[Measurement], markdown: bool) -> str:
    sections = []
    for layout in dict.fromkeys(member.layout for member in measurements):
        in_layout = [member for member in measurements if member.layout == layout]
        if by_family := [member for member in in_layout if not _has_row_target(member)]:
            sections.append(summarise_families(by_family, markdown))
        if by_row := [member for member in in_layout if _has_row_target(member)]:
            sections.append(summarise_rows(by_row, markdown))
        sections.append(f"Rows where a peer is faster, {layout}: {_losses(in_layout) or 'none'}.")
    return "\n\n".join(sections)


def _losses(measurements: Sequence[Measurement]) -> str:
    return ", ".join(
        f"{member.layer.name} {member.pass_name} ({number(member.peer_over_ours)})"
        for member in sorted(measurements, key=lambda member: member.peer_over_ours)
        if member.peer_over_ours < 1
    )


def summarise_rows(measurements: Sequence[Measurement], markdown: bool) -> str:
    title = (
        f"Against the faster peer, {measurements[0].layout}. "
        f"The target is {targets.PEER_TARGET_AT_COPY_SPEED} where both "
        f"reach {targets.COPY_SPEED_SHARE:.0%} of the copy speed; "
        "? means that stock JAX did not run:"
    )
    table = Table(LAYER_LABELS, ROW_TARGET_NUMBERS, markdown)
    rows = [
        table.row([member.layer.name, member.pass_name, *_peer_cells(member), *_half_cells(member)])
        for member in measurements
    ]
    return "\n".join([title, "", table.header(), *rows])


def summarise_families(
    measurements: Sequence[Measurement], markdown: bool, with_targets: bool = True
) -> str:
    """The measurements share a layout."""
    groups = defaultdict(list)
    for measurement in measurements:
        family, dtype = measurement.layer.family, measurement.layer.dtype
        label = family if dtype == "float32" else f"{family} {dtype}"
        groups[label, measurement.pass_name].append(measurement)
    shown = [with_targets or title not in TARGET_TITLES for title in FAMILY_NUMBERS]
    table = Table({"family": 18, "pass": 16}, list(compress(FAMILY_NUMBERS, shown)), markdown)
    rows = [
        table.row([*key, *compress(_family_cells(group), shown)]) for key, group in groups.items()
    ]
    return "\n".join([f"Geometric means, {measurements[0].layout}:", "", table.header(), *rows])


def _has_row_target(measurement: Measurement) -> bool:
    return measurement.layer.family in targets.ROW_TARGET_FAMILIES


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


def at_least_cells(ratio: float, target: float | None) -> list[str]:
    return [number(ratio), number(target), "-" if target is None else verdict(ratio >= target)]


def _family_cells(group: Sequence[Measurement]) -> list[str]:
    over_torch, over_stock = speedups(group, TORCH), speedups(group, STOCK)
    key = group[0].layout, group[0].layer.family, group[0].pass_name, group[0].layer.dtype
    return [
        str(len(group)),
        *at_least_cells(geometric_mean(over_torch), targets.family_target(*key)),
        *at_least_cells(min(over_torch), targets.layer_floor(*key)),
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
