"""Times random layers beside PyTorch, to find the shapes on which we fall behind."""

import argparse
import sys
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from benchmarks import report
from benchmarks.check import WrongResultError
from benchmarks.contenders import OURS
from benchmarks.layers import Layer, select, to_csv
from benchmarks.limits import Limits, measure_limits
from benchmarks.measure import Measurement, measure
from benchmarks.operators import cases_of
from benchmarks.options import add_layout, add_passes, add_shared, chosen_layouts, positive
from benchmarks.random_layers import random_layers
from jax_gradops import keep_freed_memory
from jax_gradops._tools.tables import Table

WORST_COLUMNS = (
    *(("layer", 11), ("shape", 48), ("pass", 16)),
    *("ours, ms", "PyTorch, ms", "PyTorch/ours", "of limit", "kernels"),
)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    if options.list:
        print(to_csv(options.layers))
        return
    memory_is_kept = not options.page_faults and keep_freed_memory()
    limits = measure_limits()
    print(report.describe_run(limits, memory_is_kept))
    measurements = list(measure_layers(options, limits))
    for layout in chosen_layouts(options):
        rows = [row for row in measurements if row.layout == layout]
        print("", report.summarise_families(rows, options.markdown), sep="\n")
        print("", list_worst(rows, options.worst, options.markdown), sep="\n")


def measure_layers(options: argparse.Namespace, limits: Limits) -> Iterator[Measurement]:
    settings = {"layouts": chosen_layouts(options), "rounds": options.rounds}
    for layer in tqdm(options.layers, unit="layer", leave=False, disable=None):
        try:
            for case in cases_of(layer, options.passes):
                yield from measure(layer, case, limits, stock=False, brief=True, **settings)
        except WrongResultError as error:
            sys.exit(f"Wrong result: {error}\n{to_csv([layer])}")


def list_worst(measurements: Sequence[Measurement], count: int, markdown: bool) -> str:
    worst = sorted(measurements, key=lambda row: row.peer_over_ours)[:count]
    losses, clear, severe = (
        sum(row.peer_over_ours < ratio for row in measurements) for ratio in (1, 0.95, 0.7)
    )
    table = Table(WORST_COLUMNS, markdown)
    return "\n".join(
        [
            f"PyTorch is faster in {losses} of {len(measurements)} rows: {clear} are under 0.95, "
            f"and {severe} under 0.7. Our worst:\n",
            table.header(),
            *(table.row(_cells(row)) for row in worst),
            "\nTo time them again, give these lines to `python -m benchmarks --csv FILE`:\n",
            to_csv(list(dict.fromkeys(row.layer for row in worst))),
        ]
    )


def _cells(row: Measurement) -> list[str]:
    return [
        row.layer.name,
        _describe(row.layer),
        row.pass_name,
        *report.time_cells(row, per_second=1e3)[:2],
        report.number(row.peer_over_ours),
        f"{row.share_of_limit(OURS):.0%}",
        "+".join(row.kernels),
    ]


def _describe(layer: Layer) -> str:
    shape = "x".join(map(str, layer.x_shape))
    result = f"to {layer.out_channels}" if layer.op == "conv" else layer.op
    options = {"k": layer.window, "s": layer.stride, "d": layer.dilation, "g": layer.groups}
    shown = (f"{letter}{n}" for letter, n in options.items() if n > 1 or letter == "k")
    return " ".join([shape, result, *shown])


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="keep only these layers or families")
    add("--count", type=positive, default=100, help="layers to draw (default: %(default)s)")
    add("--seed", type=int, default=0, help="(default: %(default)s)")
    add("--worst", type=positive, default=20, help="rows to list (default: %(default)s)")
    add("--list", action="store_true", help="print the layers as CSV, and time nothing")
    add_passes(parser)
    add_layout(parser)
    add_shared(parser, rounds=2)
    options = parser.parse_args(argv)
    try:
        options.layers = select(random_layers(options.count, options.seed), options.names)
    except ValueError as error:
        parser.error(str(error))
    return options


if __name__ == "__main__":
    main()
