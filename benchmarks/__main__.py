"""Times jax_gradops beside stock JAX and PyTorch on layers of real networks."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks import chart, report
from benchmarks.case import Case
from benchmarks.check import WrongResultError
from benchmarks.gpu import report as gpu_report
from benchmarks.gpu import results
from benchmarks.gpu.device import NoGpuError, open_gpu
from benchmarks.gpu.measure import measure_copy_bandwidth, measure_on
from benchmarks.layers import DTYPES, GPU_LAYERS_CSV, LAYERS_CSV, Layer, read_layers, scale, select
from benchmarks.limits import measure_limits
from benchmarks.measure import Measurement, measure
from benchmarks.operators import CASES_BY_OP, GRADIENT_PASSES, SPLIT_PASSES, cases_of
from benchmarks.options import (
    BOTH_LAYOUTS,
    add_layout,
    add_passes,
    add_shared,
    chosen_layouts,
    positive,
)
from benchmarks.timing import ROUNDS
from jax_gradops import keep_freed_memory
from jax_gradops._tools.tables import Table

GPU_DEFAULTS = {"batch_factor": 16, "no_tf32": False, "results": None}
DEFAULT_DTYPES = {"cpu": ("float32",), "gpu": ("float32", "bfloat16")}


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    try:
        summary = run_on_gpu(options) if options.device == "gpu" else run_on_cpu(options)
    except WrongResultError as error:
        sys.exit(f"Wrong result: {error}")
    except NoGpuError as error:
        sys.exit(f"No GPU: {error}")
    print("", summary, sep="\n")


def run_on_cpu(options: argparse.Namespace) -> str:
    memory_is_kept = not options.page_faults and keep_freed_memory()
    limits = measure_limits()
    print(report.describe_run(limits, memory_is_kept))
    layouts, layers = chosen_layouts(options), scale(options.layers, 1, options.dtypes)
    measurements = print_rows(
        measure_layers(options, layers, partial(measure, limits=limits, layouts=layouts)),
        report.layer_table(options.markdown),
        report.layer_cells,
    )
    if options.chart:
        options.chart.write_text(chart.draw(chart.family_means(measurements)))
    return report.summarise(measurements, options.markdown)


def run_on_gpu(options: argparse.Namespace) -> str:
    device = open_gpu(tf32=not options.no_tf32)
    bandwidth = measure_copy_bandwidth(device)
    print(gpu_report.describe_run(device, bandwidth, options.layout, options.batch_factor))
    layers = scale(options.layers, options.batch_factor, options.dtypes)
    done = results.keys_in(options.results) if options.results else set()
    if done:
        print(f"Leaving out what {options.results} has already.")

    def measure_case(layer: Layer, case: Case, **settings: Any) -> list[Measurement]:
        if (layer.name, case.pass_name, layer.dtype, options.layout) in done:
            return []
        row = measure_on(device, bandwidth, layer, case, layout=options.layout, **settings)
        if options.results:
            results.append(options.results, row, device.in_jax.device_kind)
        return [row]

    measurements = print_rows(
        measure_layers(options, layers, measure_case),
        gpu_report.layer_table(options.markdown),
        gpu_report.layer_cells,
    )
    return gpu_report.summarise(measurements, options.markdown)


def print_rows(
    measurements: Iterable[Measurement], table: Table, cells: Callable[[Measurement], list[str]]
) -> list[Measurement]:
    """Prints each measurement as it arrives, and returns them all."""
    print("", table.header(), sep="\n")
    printed = []
    for measurement in measurements:
        printed.append(measurement)
        tqdm.write(table.row(cells(measurement)))
        sys.stdout.flush()
    return printed


def measure_layers(
    options: argparse.Namespace,
    layers: Sequence[Layer],
    measure_case: Callable[..., list[Measurement]],
) -> Iterator[Measurement]:
    with tqdm(layers, unit="layer", leave=False, disable=None) as progress:
        for layer in progress:
            for case in cases_of(layer, options.passes):
                progress.set_description(f"{layer.name} {case.pass_name}")
                yield from measure_case(
                    layer, case, stock=not options.no_stock, rounds=options.rounds
                )


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="layers or families to time (default: all)")
    add("--no-stock", action="store_true", help="skip stock JAX, which takes most of the time")
    add("--split", action="store_true", help="also time dx and dw on their own")
    add_passes(parser)
    add_layout(parser)
    add_shared(parser, ROUNDS)
    add("--csv", help="a file of your own layers, in the form of layers.csv")
    add("--chart", type=Path, metavar="FILE", help="also draw the families' gradients as an SVG")
    add("--device", choices=("cpu", "gpu"), default="cpu", help="where to run (default: cpu)")
    add(
        "--dtypes",
        nargs="+",
        choices=DTYPES,
        help="run each float32 layer in these (default: float32, and on a GPU bfloat16 too)",
    )
    add = parser.add_argument_group("with --device gpu").add_argument
    add("--batch-factor", type=positive, help="multiplies every batch (default: %(default)s)")
    add("--no-tf32", action="store_true", help="hold the peers to full float32, as we are")
    add("--results", type=Path, metavar="FILE", help="add the rows that this CSV file lacks to it")
    parser.set_defaults(**GPU_DEFAULTS)
    options = parser.parse_args(argv)
    options.dtypes = options.dtypes or DEFAULT_DTYPES[options.device]
    for name, default in GPU_DEFAULTS.items():
        if options.device != "gpu" and getattr(options, name) != default:
            parser.error(f"--{name.replace('_', '-')} needs --device gpu")
    if options.device == "gpu" and (options.layout == BOTH_LAYOUTS or options.chart):
        parser.error("--layout both and --chart need --device cpu")
    if options.split:
        options.passes = (*options.passes, *SPLIT_PASSES)
    if options.results and (options.no_stock or not options.results.parent.is_dir()):
        parser.error("--results needs stock JAX's times, and a directory that exists")
    usual = [LAYERS_CSV, GPU_LAYERS_CSV] if options.device == "gpu" else [LAYERS_CSV]
    try:
        files = map(read_layers, [options.csv] if options.csv else usual)
        options.layers = select([layer for layers in files for layer in layers], options.names)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for layer in options.layers:
        if layer.op not in CASES_BY_OP:
            known = ", ".join(CASES_BY_OP)
            parser.error(f"layer {layer.name!r}: op must be one of {known}; got {layer.op!r}")
    if options.chart:
        _check_chart(parser, options)
    return options


def _check_chart(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Before the run, so that a mistake does not cost it."""
    if not options.chart.parent.is_dir():
        parser.error(f"--chart: there is no directory {options.chart.parent}")
    drawn = (layer for layer in options.layers if layer.family in chart.FAMILY_TITLES)
    passes = [name for name in options.passes if name in GRADIENT_PASSES]
    if not any(cases_of(layer, passes) for layer in drawn):
        parser.error(f"--chart needs the gradients of one of {', '.join(chart.FAMILY_TITLES)}")


if __name__ == "__main__":
    main()
