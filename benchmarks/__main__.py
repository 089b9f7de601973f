"""Times jax_gradops beside stock JAX and PyTorch on layers of real networks."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence

from tqdm import tqdm

from benchmarks import report
from benchmarks.adaptive_cases import adaptive_cases
from benchmarks.allocator import keep_freed_memory
from benchmarks.case import CHANNELS_FIRST, CHANNELS_LAST, Case
from benchmarks.check import WrongResultError
from benchmarks.conv_cases import conv_cases
from benchmarks.layers import LAYERS_CSV, Layer, read_layers, select
from benchmarks.limits import Limits, measure_limits
from benchmarks.measure import Measurement, measure
from benchmarks.pad_cases import pad_cases
from benchmarks.patch_cases import col2im_cases, im2col_cases
from benchmarks.pool_cases import pool_cases
from benchmarks.separable_cases import separable_cases
from benchmarks.timing import ROUNDS

# The `op` column of layers.csv -> the passes of such a layer.
CASES_BY_OP: dict[str, Callable[[Layer], list[Case]]] = {
    "conv": conv_cases,
    "conv_transpose": conv_cases,
    "separable_conv": separable_cases,
    "max_pool": pool_cases,
    "avg_pool": pool_cases,
    "adaptive_max_pool": adaptive_cases,
    "adaptive_avg_pool": adaptive_cases,
    "im2col": im2col_cases,
    "col2im": col2im_cases,
    "pad": pad_cases,
}
USUAL_PASSES = ("forward", "backward", "dx+dw", "forward+backward")
SPLIT_PASSES = ("dx", "dw")


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    memory_is_kept = not options.page_faults and keep_freed_memory()
    limits = measure_limits()
    table = report.layer_table(options.markdown)
    print(report.describe_run(limits, options.layout, memory_is_kept), "", table.header(), sep="\n")
    measurements = []
    try:
        for measurement in measure_layers(options, limits):
            measurements.append(measurement)
            tqdm.write(table.row(report.layer_cells(measurement)))
            sys.stdout.flush()
    except WrongResultError as error:
        sys.exit(f"Wrong result: {error}")
    print("", report.summarise(measurements, options.layout, options.markdown), sep="\n")


def measure_layers(options: argparse.Namespace, limits: Limits) -> Iterator[Measurement]:
    with tqdm(options.layers, unit="layer", leave=False, disable=None) as progress:
        for layer in progress:
            for case in CASES_BY_OP[layer.op](layer):
                if case.pass_name in options.passes:
                    progress.set_description(f"{layer.name} {case.pass_name}")
                    yield measure(
                        layer,
                        case,
                        limits,
                        layout=options.layout,
                        stock=not options.no_stock,
                        rounds=options.rounds,
                    )


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="layers or families to time (default: all)")
    add("--no-stock", action="store_true", help="skip stock JAX, which takes most of the time")
    add("--split", action="store_true", help="also time dx and dw on their own")
    add(
        "--passes",
        nargs="+",
        choices=USUAL_PASSES + SPLIT_PASSES,
        default=USUAL_PASSES,
        help="time only these passes",
    )
    add(
        "--layout",
        choices=(CHANNELS_LAST, CHANNELS_FIRST),
        default=CHANNELS_LAST,
        help="our layout and stock JAX's; PyTorch always gets its faster one",
    )
    add("--rounds", type=int, default=ROUNDS, help="turns per contender (default: %(default)s)")
    add("--page-faults", action="store_true", help="let malloc return freed memory, as usual")
    add("--markdown", action="store_true", help="print Markdown tables")
    add("--csv", default=LAYERS_CSV, help="a file of your own layers, in the form of layers.csv")
    options = parser.parse_args(argv)
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    if options.split:
        options.passes = (*options.passes, *SPLIT_PASSES)
    try:
        options.layers = select(read_layers(options.csv), options.names)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for layer in options.layers:
        if layer.op not in CASES_BY_OP:
            known = ", ".join(CASES_BY_OP)
            parser.error(f"layer {layer.name!r}: op must be one of {known}; got {layer.op!r}")
    return options


if __name__ == "__main__":
    main()
