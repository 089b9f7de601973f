"""The text of the report: a row per layer and pass, then the means of each family."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from statistics import geometric_mean

import torch

from benchmarks.contenders import OURS, STOCK, TORCH
from benchmarks.limits import Limits
from benchmarks.measure import Measurement
from benchmarks.table import Table
from benchmarks.targets import TARGETS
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


def describe_run(limits: Limits, layout: str, memory_is_kept: bool) -> str:
    page_faults = "leave out" if memory_is_kept else "include"
    return (
        f"jax_gradops ({_cpu.isa()}) and jax {version('jax')}, {layout}; "
        f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads, in its faster layout "
        "(L: channels last, F: channels first).\n"
        f"Limit on {limits.cores} cores: {limits.flops_per_second / 1e9:.0f} GFLOP/s, "
        f"{limits.bytes_per_second / 1e9:.1f} GB/s read plus written. "
        "Data that stays in a cache can beat it.\n"
        f"Times {page_faults} the page faults of fresh buffers."
    )


def layer_table(markdown: bool) -> Table:
    return Table({"layer": 16, "pass": 16}, LAYER_NUMBERS, markdown)


def layer_cells(measurement: Measurement) -> list[str]:
    milliseconds = {library: 1e3 * seconds for library, seconds in measurement.seconds.items()}
    layout_letter = measurement.torch_layout.removeprefix("channels_")[0].upper()
    return [
        measurement.layer.name,
        measurement.pass_name,
        _number(milliseconds[OURS]),
        f"{_number(milliseconds[TORCH])} {layout_letter}",
        _number(milliseconds.get(STOCK)),
        _number(measurement.speedup_over(TORCH)),
        _number(measurement.speedup_over(STOCK)),
        f"{measurement.share_of_limit(OURS):.0%}",
        _number(measurement.scratch_bytes / 1e6),
    ]


def summarise_families(measurements: Sequence[Measurement], layout: str, markdown: bool) -> str:
    groups = defaultdict(list)
    for measurement in measurements:
        groups[measurement.layer.family, measurement.pass_name].append(measurement)
    table = Table({"family": 10, "pass": 16}, FAMILY_NUMBERS, markdown)
    rows = [
        table.row([*key, *_family_cells(group, TARGETS.get((layout, *key)))])
        for key, group in groups.items()
    ]
    return "\n".join(["Geometric means:", "", table.header(), *rows])


def _family_cells(group: Sequence[Measurement], target: float | None) -> list[str]:
    over_torch, over_stock = _speedups(group, TORCH), _speedups(group, STOCK)
    mean = geometric_mean(over_torch)
    return [
        str(len(group)),
        _number(mean),
        _number(target),
        "-" if target is None else "yes" if mean >= target else "NO",
        _number(min(over_torch)),
        _number(geometric_mean(over_stock) if over_stock else None),
        f"{geometric_mean(member.share_of_limit(OURS) for member in group):.0%}",
        f"{geometric_mean(member.share_of_limit(TORCH) for member in group):.0%}",
    ]


def _speedups(group: Sequence[Measurement], library: str) -> list[float]:
    return [speedup for member in group if (speedup := member.speedup_over(library)) is not None]


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if value < 100 else f"{value:.0f}"
