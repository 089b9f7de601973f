"""Times training steps on this machine's cores beside PyTorch, and simulates them on more.

For the simulation, each call of our kernels is planned for T threads and its tasks are timed on one
core. They are then played out on T cores, with the serial parts and the measured cost of waking.
It leaves out shared caches and lower clocks. XLA's own operations are shown apart.
"""

import argparse
import multiprocessing
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks import timing
from benchmarks.cores import simulation, worker
from benchmarks.cores.simulation import Call, Crew, Waking
from benchmarks.options import positive
from benchmarks.steps.training import NETWORKS
from jax_gradops._backend.thread_pool import count_threads
from jax_gradops._tools.tables import shape_text, table

MEASURED = ("cores", "threads", "ms", "speed-up", "PyTorch, ms", "PyTorch/ours")
SIMULATED = (
    *("threads", "kernels, ms", "speed-up", "with memory", "work", "serial, ms", "wake-ups"),
    *("scratch, MB", "XLA on one core, ms"),
)
WORST = ("ms", "speed-up", "work", "tasks", "calls", "operation", "kernel", "largest array")


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    machine = count_threads()
    counts = sorted({machine, *(2**power for power in range(machine.bit_length()))})
    settings = [(n, n) for n in counts] + [(machine, threads) for threads in options.pools]
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = {
            own: stack.enter_context(ProcessPoolExecutor(1, context, worker.start, own))
            for own in settings
        }
        for name in options.networks:
            print(f"{name}, measured:")
            measure(name, processes, options)
            waking = _ask(processes[machine, machine], worker.time_waking) or Waking(0, 0)
            print(
                f"\n{name}, simulated. To wake a thread costs {waking.cost / 1e3:.1f} us, and it "
                f"starts after {waking.delay / 1e3:.1f}. Memory moves {options.bandwidth} GB/s."
            )
            simulate(processes[1, 1], waking, options)


def _ask(process: Executor, function: Callable[..., Any], *arguments: Any) -> Any:
    return process.submit(function, *arguments).result()


def measure(name: str, processes: dict[tuple[int, int], Any], options: argparse.Namespace) -> None:
    turns = {}
    for (cores, threads), process in processes.items():
        _ask(process, worker.prepare, name, options.batch, options.size, cores == threads)
        for in_torch in {False, cores == threads}:
            turns[cores, threads, in_torch] = partial(_ask, process, worker.take_turn, in_torch)
    seconds = timing.in_rounds(list(turns.values()), options.rounds)
    ms = {key: 1e3 * statistics.median(own) for key, own in zip(turns, seconds, strict=True)}
    rows = []
    for setting in processes:
        ours, peer = ms[*setting, False], ms.get((*setting, True))
        beside = (f"{peer:.1f}", f"{peer / ours:.2f}") if peer else ("", "")
        rows.append((*map(str, setting), f"{ours:.1f}", f"{ms[1, 1, False] / ours:.2f}", *beside))
    print(table(MEASURED, rows, MEASURED), flush=True)


def simulate(process: Executor, waking: Waking, options: argparse.Namespace) -> None:
    counts, rounds = sorted({1, 2, *options.threads}), range(options.rounds)
    recorded = [[_ask(process, worker.record, threads) for threads in counts] for _ in rounds]
    steps = [simulation.fastest([own[i][0] for own in recorded]) for i in range(len(counts))]
    xla = min(outside for own in recorded for _, outside in own)
    alone, rows = sum(call.work for call in steps[0]), []
    for threads, calls in zip(counts, steps, strict=True):
        crew = Crew(threads, waking)
        times = list(map(crew.play, calls))
        bound = map(simulation.within_bandwidth, calls, times, [options.bandwidth] * len(calls))
        ratios = alone / sum(times), alone / sum(bound), sum(call.work for call in calls) / alone
        cells = (
            *(f"{sum(times) / 1e6:.1f}", *(f"{ratio:.2f}" for ratio in ratios)),
            *(f"{sum(call.serial for call in calls) / 1e6:.1f}", str(crew.wakes)),
            *(f"{max(call.scratch_bytes for call in calls) / 1e6:.0f}", f"{xla / 1e6:.1f}"),
        )
        rows.append((str(threads), *cells))
    print(table(SIMULATED, rows, SIMULATED))
    print(f"\nThe calls that lose the most time on {counts[-1]} threads:")
    worst = _worst(steps[0], calls, times, counts[-1])[: options.worst]
    print(table(WORST, worst, WORST[:5]), end="\n\n")


def _worst(
    alone: Sequence[Call], calls: Sequence[Call], times: Sequence[float], threads: int
) -> list[tuple[str, ...]]:
    groups = defaultdict(list)
    for first, call, time in zip(alone, calls, times, strict=True):
        operation = call.target.removeprefix("gradops_").rpartition("_v")[0]
        tasks = "+".join(str(len(loop.tasks)) for loop in call.loops) or "1"
        key = tasks, operation, call.kernel, shape_text(simulation.largest_shape(call))
        groups[key].append((first.work, call.work, time))
    rows = []
    for (tasks, *names), own in groups.items():
        least, work, time = map(sum, zip(*own, strict=True))
        cells = f"{time / 1e6:.2f}", f"{least / time:.1f}", f"{work / least:.2f}"
        rows.append((least / threads - time, (*cells, tasks, str(len(own)), *names)))
    return [row for _, row in sorted(rows)]


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cores", description=__doc__)
    add = parser.add_argument
    default = ["resnet18", "mobilenetv2", "unet"]
    add("--networks", nargs="+", choices=NETWORKS, default=default, help=f"(default: {default})")
    add("--batch", type=positive, help="(default: the network's own)")
    add("--size", type=positive, help="of the images (default: the network's own)")
    add("--threads", nargs="+", type=positive, default=[16, 64], help="to simulate")
    add("--pools", nargs="+", type=positive, default=[], help="sizes to measure on all cores")
    add("--bandwidth", type=positive, default=200, help="in GB/s (default: %(default)s)")
    add("--rounds", type=positive, default=5, help="turns each (default: %(default)s)")
    add("--worst", type=positive, default=8, help="how many calls to list (default: %(default)s)")
    return parser.parse_args(argv)


if __name__ == "__main__":
    main()
