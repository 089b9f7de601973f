"""Times what enable(), scan, vmap and a larger batch cost, each against its baseline."""

import argparse
import sys
from collections.abc import Iterator, Sequence

from benchmarks.chart import FAMILY_TITLES
from benchmarks.check import WrongResultError
from benchmarks.costs import layer_comparisons, padding_comparisons, winograd_comparisons
from benchmarks.costs.comparison import Comparison, Outcome, compare
from benchmarks.costs.small_programs import small_programs
from benchmarks.layers import read_layers, select
from benchmarks.options import add_shared
from benchmarks.report import describe_versions, number
from jax_gradops import keep_freed_memory
from jax_gradops._tools.tables import Table

ONE_OF_EACH_FAMILY = ("resnet_56", "resnet_down", "resnext_56", "mobilenet_56", "resnet_pool")
DENSE_AND_DEPTHWISE = ("resnet_28", "mobilenet_56")
# Section -> its comparisons for a layer, and its usual layers.
LAYER_SECTIONS = {
    "enable": (layer_comparisons.under_enable, (*ONE_OF_EACH_FAMILY, "inception_pool")),
    "per-example": (layer_comparisons.per_example, DENSE_AND_DEPTHWISE),
    "ensemble": (layer_comparisons.ensemble, DENSE_AND_DEPTHWISE),
    "batch": (layer_comparisons.larger_batch, ONE_OF_EACH_FAMILY),
    "winograd": (winograd_comparisons.on_structured_data, ("dense3x3",)),
    "padding": (
        padding_comparisons.with_modes,
        ("resnet_56", "resnet_14", "unet_128", "mobilenet_56"),
    ),
}
SECTIONS = (*LAYER_SECTIONS, "small")
COLUMNS = (
    *(("program", 40), ("through", 12), ("baseline", 14)),
    *("time, ms", "writing, ms", "baseline, ms", "ratio", "kernels"),
)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    if not options.page_faults:
        keep_freed_memory()
    print(describe_versions())
    print("The ratio is the time, less that of writing a larger result, over the baseline's.")
    table = Table(COLUMNS, options.markdown)
    try:
        for section in options.sections or SECTIONS:
            print("", table.header(), sep="\n")
            for comparison in comparisons(section, options.layers):
                for outcome in compare(comparison, options.rounds):
                    print(table.row(_cells(outcome)), flush=True)
    except WrongResultError as error:
        sys.exit(f"Wrong result: {error}")


def comparisons(section: str, names: Sequence[str]) -> Iterator[Comparison]:
    if section not in LAYER_SECTIONS:
        yield from small_programs()
        return
    of_layer, usual_names = LAYER_SECTIONS[section]
    for layer in select(read_layers(), names or usual_names):
        if layer.op == "conv" or section not in ("per-example", "winograd", "padding"):
            yield from of_layer(layer)


def _cells(outcome: Outcome) -> list[str]:
    comparison = outcome.comparison
    return [
        comparison.name,
        outcome.subject,
        comparison.baselines[0].library,
        _milliseconds(outcome.seconds),
        _milliseconds(outcome.allowed_seconds) if comparison.allowance else "-",
        _milliseconds(outcome.baseline_seconds),
        number(outcome.ratio),
        "+".join(outcome.kernels) or "XLA's",
    ]


def _milliseconds(seconds: float) -> str:
    return number(1e3 * seconds) if seconds >= 1e-3 else f"{1e3 * seconds:.4f}"


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (default: all)")
    add("--layers", nargs="+", default=[], help="convolutions or pools of layers.csv, or families")
    add_shared(parser, rounds=3)
    options = parser.parse_args(argv)
    for section in options.sections:
        if section not in SECTIONS:
            parser.error(f"no section {section!r}; choose from {', '.join(SECTIONS)}")
    layers = [layer for layer in read_layers() if layer.family in FAMILY_TITLES]
    try:
        select(layers, options.layers)
    except ValueError as error:
        parser.error(str(error))
    return options


if __name__ == "__main__":
    main()
