"""The text of the GPU report: a row per layer, type and pass, then means and targets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean

import jax
import torch

from benchmarks.contenders import OURS, STOCK, TORCH
from benchmarks.gpu.device import Device
from benchmarks.gpu.targets import OVER_PEER, TARGETS, Target
from benchmarks.measure import Measurement
from benchmarks.report import number, speedups, time_cells, verdict
from benchmarks.table import Table

GROUP_LABELS = {"dtype": 8, "pass": 16}
LAYER_NUMBERS = ("ours, us", "PyTorch, us", "stock JAX, us", "peer/ours", "of copy")
FAMILY_NUMBERS = ("layers", "peer/ours", "worst layer", "PyTorch/ours", "stock/ours", "of copy")
TARGET_NUMBERS = ("layers", "geometric mean", "worst layer", "at least", "met")


def describe_run(device: Device, bandwidth: float, layout: str, batch_factor: int) -> str:
    tf32 = "may use TF32, as they do by default" if device.tf32 else "may not use TF32"
    return (
        f"{device.name}; batches times {batch_factor}.\n"
        f"jax_gradops and jax {jax.__version__}, {layout}; PyTorch {torch.__version__} with "
        "cudnn.benchmark, in its faster layout (L: channels last, F: channels first).\n"
        f"In float32 the peers {tf32}; we never do. Results are checked against float64.\n"
        f"A copy moves {bandwidth / 1e9:.0f} GB/s, read plus written. "
        '"of copy" is our share of that on the least bytes that the pass must move; '
        '"peer" is the faster one.'
    )


def layer_table(markdown: bool) -> Table:
    return Table({"layer": 17, **GROUP_LABELS}, LAYER_NUMBERS, markdown)


def layer_cells(row: Measurement) -> list[str]:
    return [
        row.layer.name,
        row.layer.dtype,
        row.pass_name,
        *time_cells(row, per_second=1e6),
        number(row.peer_over_ours),
        f"{row.share_of_limit(OURS):.0%}",
    ]


def summarise(rows: Sequence[Measurement], markdown: bool) -> str:
    families = Table({"family": 10, **GROUP_LABELS}, FAMILY_NUMBERS, markdown)
    targets = Table({"target": 13, "figure": 9, **GROUP_LABELS}, TARGET_NUMBERS, markdown)
    family_rows = [
        families.row([family, *key, *_family_cells(group)])
        for family in dict.fromkeys(row.layer.family for row in rows)
        for key, group in _by_dtype_and_pass(row for row in rows if row.layer.family == family)
    ]
    target_rows = [
        targets.row([target.layers, target.figure, *key, *_target_cells(target, group)])
        for target in TARGETS
        for key, group in _by_dtype_and_pass(filter(target.covers, rows))
    ]
    lines = ["Geometric means:", "", families.header(), *family_rows]
    if target_rows:
        lines += ["", "Targets; ? means that stock JAX did not run:", ""]
        lines += [targets.header(), *target_rows]
    if notes := [f"- {note}" for row in rows for note in row.notes]:
        lines += ["", "Notes on the peers:", "", *notes]
    return "\n".join(lines)


def _by_dtype_and_pass(
    rows: Iterable[Measurement],
) -> Iterable[tuple[tuple[str, str], list[Measurement]]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.layer.dtype, row.pass_name].append(row)
    return groups.items()


def _family_cells(group: Sequence[Measurement]) -> list[str]:
    over_peer, over_stock = [row.peer_over_ours for row in group], speedups(group, STOCK)
    return [
        str(len(group)),
        number(geometric_mean(over_peer)),
        number(min(over_peer)),
        number(geometric_mean(speedups(group, TORCH))),
        number(geometric_mean(over_stock) if over_stock else None),
        f"{geometric_mean(row.share_of_limit(OURS) for row in group):.0%}",
    ]


def _target_cells(target: Target, group: Sequence[Measurement]) -> list[str]:
    values = [target.value(row) for row in group]
    mean = geometric_mean(values)
    met = mean >= target.least
    unsettled = (
        met and target.figure == OVER_PEER and any(STOCK not in row.seconds for row in group)
    )
    figures = map(number, (mean, min(values), target.least))
    return [str(len(group)), *figures, "?" if unsettled else verdict(met)]
