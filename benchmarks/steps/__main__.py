"""Times training steps of Flax models as stock JAX and under enable(), beside PyTorch."""

import argparse
import resource
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from benchmarks import timing
from benchmarks.case import CHANNELS_LAST, LAYOUTS
from benchmarks.check import WrongResultError
from benchmarks.contenders import OURS, STOCK, TORCH
from benchmarks.limits import measure_limits
from benchmarks.options import positive
from benchmarks.report import LAYOUT_LETTERS, describe_versions, number
from benchmarks.steps import chart
from benchmarks.steps.limit import least_seconds
from benchmarks.steps.training import COMPILED_TORCH, NETWORKS, Task, Trainer, check_first_steps
from jax_gradops import keep_freed_memory
from jax_gradops._backend.ffi import PREFIX
from jax_gradops._tools.hlo import Instruction
from jax_gradops._tools.tables import Table, shape_text
from jax_gradops._tools.timeline import Spent, time_instructions

OTHER_LIBRARIES = ("Equinox", "Keras")
STEP_NUMBERS = (
    *("enabled, ms", "stock JAX, ms", "PyTorch, ms", "torch.compile, ms"),
    *("stock/enabled", "PyTorch/enabled"),
    *("faults, enabled", "faults, PyTorch", "temporaries, MB", "stock's, MB"),
    *("compiling, s", "stock's, s", "of the limit", "gradients differ"),
)


class Cost(NamedTuple):
    """That of one step."""

    seconds: float
    page_faults: float
    system_seconds: float  # Summed over the threads.


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    memory_is_kept = not options.page_faults and keep_freed_memory()
    print(describe_versions())
    print(
        f"{'Mixed precision' if options.bfloat16 else 'float32'}. "
        f"Times {'leave out' if memory_is_kept else 'include'} the page faults of fresh buffers."
    )
    limits = measure_limits() if options.limit else None
    if limits:
        peak, copy = limits.flops_per_second / 1e9, limits.bytes_per_second / 1e9
        print(f"{limits.cores} cores peak at {peak:.0f} GFLOP/s, and copy {copy:.0f} GB/s.")
    table = Table([("network", 15), ("images", 10), *STEP_NUMBERS], options.markdown)
    print("", table.header(), sep="\n", flush=True)
    breakdowns, drawn = [], {}
    for name in tqdm(options.names or NETWORKS, unit="network", leave=False, disable=None):
        task = Task(NETWORKS[name], options.batch, options.size, options.bfloat16)
        trainers = [task.torch_trainer(layout) for layout in LAYOUTS]
        trainers.append(enabled := task.jax_trainer(OURS, task.in_flax(), fuse=not options.no_fuse))
        if options.libraries and name == "mobilenetv2":
            trainers += [
                task.jax_trainer(library, task.in_library(library), fuse=not options.no_fuse)
                for library in OTHER_LIBRARIES
            ]
        if options.torch_compile:
            trainers.append(task.torch_trainer(CHANNELS_LAST, compiled=True))
        if not options.no_stock:
            trainers.append(task.jax_trainer(STOCK, task.in_flax()))
        try:
            difference = check_first_steps(name, trainers, options.bfloat16)
        except WrongResultError as error:
            sys.exit(f"Wrong result: {error}")
        costs = time_in_turns(trainers, options.rounds, options.stock_rounds)
        images = "x".join(map(str, task.images.shape[:3]))
        share = f"{least_seconds(task, limits) / costs[enabled].seconds:.0%}" if limits else "-"
        tqdm.write(table.row([name, images, *_step_cells(costs), share, f"{difference:.0e}"]))
        sys.stdout.flush()
        drawn[name] = {t.library: costs[t].seconds for t in _fastest(costs).values()}
        for trainer in (trainer for trainer in trainers if trainer.library in OTHER_LIBRARIES):
            ratio = costs[trainer].seconds / costs[enabled].seconds
            breakdowns.append(f"{name} in {trainer.library} takes {ratio:.2f} of its time in Flax.")
        if options.breakdown:
            operations = time_instructions(enabled.step, enabled.program.text, options.rounds)
            breakdowns.append(describe_breakdown(name, costs[enabled], operations, options))
    for breakdown in breakdowns:
        print("", breakdown, sep="\n")
    if options.chart:
        options.chart.write_text(chart.draw(drawn))


def time_in_turns(
    trainers: Sequence[Trainer], rounds: int, stock_rounds: int
) -> dict[Trainer, Cost]:
    """Medians over the rounds."""
    costs = defaultdict(list)
    for done in range(max(rounds, stock_rounds)):
        for trainer in trainers:
            if done < (stock_rounds if trainer.library == STOCK else rounds):
                costs[trainer].append(_time_step(trainer))
    return {
        trainer: Cost(*map(statistics.median, zip(*steps, strict=True)))
        for trainer, steps in costs.items()
    }


def _time_step(trainer: Trainer) -> Cost:
    time.sleep(timing.PAUSE_SECONDS)
    before, start = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
    trainer.step()
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
    return Cost(seconds, after.ru_minflt - before.ru_minflt, after.ru_stime - before.ru_stime)


def _fastest(costs: Mapping[Trainer, Cost]) -> dict[str, Trainer]:
    return {trainer.library: trainer for trainer in sorted(costs, key=costs.__getitem__)[::-1]}


def _step_cells(costs: Mapping[Trainer, Cost]) -> list[str]:
    fastest = _fastest(costs)
    seconds = {library: costs[trainer].seconds for library, trainer in fastest.items()}
    cells = [
        number(1e3 * seconds[OURS]),
        number(1e3 * seconds[STOCK] if STOCK in seconds else None),
        f"{number(1e3 * seconds[TORCH])} {LAYOUT_LETTERS[fastest[TORCH].layout]}",
        number(1e3 * seconds[COMPILED_TORCH] if COMPILED_TORCH in seconds else None),
    ]
    for peer in (STOCK, TORCH):
        cells.append(number(seconds[peer] / seconds[OURS] if peer in seconds else None))
    cells += [f"{costs[fastest[library]].page_faults:.0f}" for library in (OURS, TORCH)]
    programs = [fastest[own].program if own in fastest else None for own in (OURS, STOCK)]
    cells += [number(program and program.temporary_bytes / 1e6) for program in programs]
    return cells + [number(program and program.seconds) for program in programs]


def describe_breakdown(
    name: str, cost: Cost, operations: Mapping[Instruction, Spent], options: argparse.Namespace
) -> str:
    by_kind: dict[str, float] = defaultdict(float)
    for operation, spent in operations.items():
        by_kind[_kind(operation)] += spent.seconds
    total = sum(by_kind.values())
    parts = {}
    for label, is_ours in (("our kernels", True), ("XLA's other work", False)):
        kinds = [kind for kind in by_kind if kind.startswith(PREFIX) == is_ours]
        parts[label] = sum(by_kind[kind] for kind in kinds)
        parts |= {f"- {k}": by_kind[k] for k in sorted(kinds, key=lambda k: -by_kind[k])}
    slowest = sorted(operations, key=lambda op: -operations[op].seconds)[: options.slowest]
    parts |= {_label(op): operations[op].seconds for op in slowest}
    table = Table([("part", max(map(len, parts))), "time, ms", "share"], options.markdown)
    title = (
        f"{name} under enable(): {1e3 * cost.seconds:.0f} ms a step, {1e3 * total:.0f} ms in its "
        f"operations when traced. {cost.page_faults:.0f} page faults; "
        f"{1e3 * cost.system_seconds:.0f} ms in the operating system, over all threads:"
    )
    rows = (table.row([part, number(1e3 * s), f"{s / total:.0%}"]) for part, s in parts.items())
    return "\n".join([title, "", table.header(), *rows])


def _kind(operation: Instruction) -> str:
    return (PREFIX if operation.target else "XLA ") + operation.kind


def _label(operation: Instruction) -> str:
    results = " ".join(f"{array.dtype} {shape_text(array.shape)}" for array in operation.results)
    return f"{operation.name} {results}, {_kind(operation)}"


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"of {', '.join(NETWORKS)} (default: all)")
    add("--batch", type=positive, help="(default: the network's own)")
    add("--size", type=positive, help="of the images (default: the network's own)")
    add("--rounds", type=positive, default=5, help="steps each (default: %(default)s)")
    add("--stock-rounds", type=positive, default=1, help="stock JAX's (default: %(default)s)")
    add("--no-stock", action="store_true", help="skip stock JAX, which takes most of the time")
    add("--libraries", action="store_true", help="also time MobileNetV2 in Equinox and Keras")
    add("--bfloat16", action="store_true", help="mixed precision, beside PyTorch's autocast")
    add("--no-fuse", action="store_true", help="use enable(fuse=False)")
    add("--torch-compile", action="store_true", help="also time torch.compile, channels last")
    add("--page-faults", action="store_true", help="let malloc return freed memory, as by default")
    add("--limit", action="store_true", help="show each step's share of the machine's limit")
    add("--breakdown", action="store_true", help="show where the enabled step's time goes")
    add("--slowest", type=positive, default=0, help="with --breakdown, list this many operations")
    add("--chart", type=Path, metavar="FILE", help="also draw the times as an SVG")
    add("--markdown", action="store_true", help="print Markdown tables")
    options = parser.parse_args(argv)
    if options.chart and not options.chart.parent.is_dir():
        parser.error(f"--chart: there is no directory {options.chart.parent}")
    for name in options.names:
        if name not in NETWORKS:
            parser.error(f"no network {name!r}; choose from {', '.join(NETWORKS)}")
    return options


if __name__ == "__main__":
    main()
