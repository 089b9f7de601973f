"""The text of the GPU report: a row per layer, type and pass, then the means of the families."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean

import jax
import torch

from benchmarks.contenders import OURS, STOCK, TORCH
from benchmarks.gpu.device import Device
from benchmarks.measure import Measurement
from benchmarks.report import mean_cell, number, speedups, time_cells
from jax_gradops._tools.tables import Table

GROUP_LABELS = (("dtype", 8), ("pass", 16))
LAYER_NUMBERS = ("ours, us", "PyTorch, us", "stock JAX, us", "peer/ours", "of copy")
FAMILY_NUMBERS = ("layers", "peer/ours", "worst layer", "PyTorch/ours", "stock/ours", "of copy")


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
    return Table([("layer", 17), *GROUP_LABELS, *LAYER_NUMBERS], markdown)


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
    groups = defaultdict(list)
    for row in rows:
        groups[row.layer.family, row.layer.dtype, row.pass_name].append(row)
    table = Table([("family", 10), *GROUP_LABELS, *FAMILY_NUMBERS], markdown)
    lines = ["Geometric means:", "", table.header()]
    lines += [table.row([*key, *_family_cells(group)]) for key, group in groups.items()]
    if notes := [f"- {note}" for row in rows for note in row.notes]:
        lines += ["", "Notes on the peers:", "", *notes]
    return "\n".join(lines)


def _family_cells(group: Sequence[Measurement]) -> list[str]:
    over_peer = [row.peer_over_ours for row in group]
    return [
        str(len(group)),
        mean_cell(over_peer),
        number(min(over_peer)),
        mean_cell(speedups(group, TORCH)),
        mean_cell(speedups(group, STOCK)),
        f"{geometric_mean(row.share_of_limit(OURS) for row in group):.0%}",
    ]
