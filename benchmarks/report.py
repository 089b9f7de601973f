"""The text of the report: a row per layer and pass, then the means of the families."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from statistics import geometric_mean

import torch

from benchmarks.case import CHANNELS_FIRST, CHANNELS_LAST
from benchmarks.contenders import OURS, OURS_FLOAT32, STOCK, TORCH
from benchmarks.limits import Limits
from benchmarks.measure import Measurement
from jax_gradops import _cpu
from jax_gradops._tools.tables import Table

LAYER_COLUMNS = (
    *(("layer", 17), ("pass", 16), "ours, ms", "PyTorch, ms", "stock JAX, ms"),
    *("PyTorch/ours", "stock/ours", "of limit", "scratch MB", "kernels"),
)
FAMILY_NUMBERS = (
    *("layers", "PyTorch/ours", "worst layer", "stock/ours", "ours/float32"),
    *("of limit", "PyTorch of limit"),
)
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
    return Table(LAYER_COLUMNS, markdown)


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
        sections.append(summarise_families(in_layout, markdown))
        sections.append(f"Rows where a peer is faster, {layout}: {_losses(in_layout) or 'none'}.")
    return "\n\n".join(sections)


def _losses(measurements: Sequence[Measurement]) -> str:
    return ", ".join(
        f"{member.layer.name} {member.pass_name} ({number(member.peer_over_ours)})"
        for member in sorted(measurements, key=lambda member: member.peer_over_ours)
        if member.peer_over_ours < 1
    )


def summarise_families(measurements: Sequence[Measurement], markdown: bool) -> str:
    """The measurements share a layout."""
    groups = defaultdict(list)
    for measurement in measurements:
        family, dtype = measurement.layer.family, measurement.layer.dtype
        label = family if dtype in ("float32", family) else f"{family} {dtype}"
        groups[label, measurement.pass_name].append(measurement)
    table = Table([("family", 18), ("pass", 16), *FAMILY_NUMBERS], markdown)
    rows = [table.row([*key, *_family_cells(group)]) for key, group in groups.items()]
    return "\n".join([f"Geometric means, {measurements[0].layout}:", "", table.header(), *rows])


def _family_cells(group: Sequence[Measurement]) -> list[str]:
    over_float32 = [1 / speedup for speedup in speedups(group, OURS_FLOAT32)]
    return [
        str(len(group)),
        mean_cell(speedups(group, TORCH)),
        number(min(speedups(group, TORCH))),
        mean_cell(speedups(group, STOCK)),
        mean_cell(over_float32),
        f"{geometric_mean(member.share_of_limit(OURS) for member in group):.0%}",
        f"{geometric_mean(member.share_of_limit(TORCH) for member in group):.0%}",
    ]


def speedups(group: Sequence[Measurement], library: str) -> list[float]:
    return [speedup for member in group if (speedup := member.speedup_over(library)) is not None]


def mean_cell(ratios: Sequence[float]) -> str:
    return number(geometric_mean(ratios) if ratios else None)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if value < 100 else f"{value:.0f}"
