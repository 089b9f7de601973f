"""Times programs that are not networks under enable(), beside both routes that it chooses from."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_gradops as jg
from benchmarks.case import random_arrays
from benchmarks.check import WrongResultError, check_results
from benchmarks.contenders import OURS, STOCK, Contender
from benchmarks.costs.comparison import ENABLED, program
from benchmarks.measure import kernels_run_by, scratch_bytes
from benchmarks.options import add_shared, positive
from benchmarks.programs.draw import KINDS, draw_programs
from benchmarks.programs.kinds import TOLERANCES, Program
from benchmarks.programs.listed import LISTED
from benchmarks.report import describe_versions, number
from benchmarks.timing import time_alternately, timed
from jax_gradops._tools.tables import Table

COLUMNS = (
    *(("program", 76), ("dtype", 8), ("enabled on", 12)),
    *("enable(), us", "stock JAX, us", "kernels, us", "over stock", "over better"),
    *("temporaries, MB", "stock's, MB"),
)
# Single times are noisy, so a program counts as slower only beyond this factor.
SLOWER_FACTOR = 1.25
# A program counts as larger beyond this factor of stock JAX's temporaries, plus these bytes.
LARGER_FACTOR, LARGER_BYTES = 1.5, 8e6


class Outcome(NamedTuple):
    kernels: str  # Those that run under enable().
    enabled: float
    stock: float
    ours: float
    # XLA's temporaries, with our handlers' scratch.
    enabled_bytes: int = 0
    stock_bytes: int = 0

    @property
    def is_larger(self) -> bool:
        return self.enabled_bytes > LARGER_FACTOR * self.stock_bytes + LARGER_BYTES

    @property
    def over_stock(self) -> float:
        return self.enabled / self.stock

    @property
    def over_better(self) -> float:
        return self.enabled / min(self.stock, self.ours)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    if not options.page_faults:
        jg.keep_freed_memory()
    drawn = islice(draw_programs(options.seed, options.kinds), options.count)
    subjects = LISTED if options.listed else list(drawn)
    table = Table(COLUMNS, options.markdown)
    outcomes: dict[int, Outcome] = {}
    print(describe_versions())
    # Losses are timed again at the end, when a slow spell of the machine has had time to pass.
    for title in ("Programs", "Timed again"):
        print("", f"{title}:", table.header(), sep="\n")
        for place, subject in enumerate(subjects):
            if place in outcomes and outcomes[place].over_better <= SLOWER_FACTOR:
                continue
            try:
                outcome = outcomes[place] = measure(subject, options.rounds)
            except WrongResultError as error:
                sys.exit(f"Wrong result: {error}")
            times = [f"{1e6 * seconds:.0f}" for seconds in outcome[1:4]]
            ratios = map(number, (outcome.over_stock, outcome.over_better))
            sizes = (number(size / 1e6) for size in outcome[4:])
            cells = [subject.name, subject.dtype, outcome.kernels, *times, *ratios, *sizes]
            print(table.row(cells), flush=True)
    print("", summarise(list(outcomes.values())), sep="\n")


def measure(subject: Program, rounds: int) -> Outcome:
    with jax.enable_x64(subject.dtype == "float64"):
        arrays = jax.device_put(random_arrays(subject.dtype, *subject.shapes))
        contenders, temporaries = _compile(subject, arrays)
        seconds = time_alternately(_check(subject, contenders, arrays), rounds, brief=True)
        kernels = "+".join(kernels_run_by(contenders[ENABLED].call)) or "XLA's"
        held = temporaries[contenders[ENABLED]] + scratch_bytes(contenders[ENABLED].call)
    enabled, stock, ours = (seconds[contenders[label]] for label in (ENABLED, STOCK, OURS))
    return Outcome(kernels, enabled, stock, ours, held, temporaries[contenders[STOCK]])


def _compile(
    subject: Program, arrays: Sequence[jax.Array]
) -> tuple[dict[str, Contender], dict[Contender, int]]:
    """With each one's bytes of temporaries. Routes that give the same program share a contender."""
    by_text: dict[str, Contender] = {}
    contenders, temporaries = {}, {}
    for label, ops in ((STOCK, jax.lax), (OURS, jg.lax), (ENABLED, jax.lax)):
        with jg.enabled() if label == ENABLED else nullcontext():
            lowered = jax.jit(partial(subject.function, ops)).lower(*arrays)
        text = lowered.as_text()
        if text not in by_text:
            compiled: Any = lowered.compile()
            by_text[text] = program(label, partial(_run, compiled, arrays))
            temporaries[by_text[text]] = compiled.memory_analysis().temp_size_in_bytes
        contenders[label] = by_text[text]
    return contenders, temporaries


def _run(compiled: Any, arrays: Sequence[jax.Array]) -> Any:
    return jax.block_until_ready(compiled(*arrays))


def _check(
    subject: Program, contenders: dict[str, Contender], arrays: Sequence[jax.Array]
) -> dict[Contender, float]:
    """Returns how long each first call took."""
    results, seconds = {}, {}
    for contender in dict.fromkeys(contenders.values()):
        result, seconds[contender] = timed(contender.call)
        results[contender] = _finite(result)
    expected, tolerance = results[contenders[STOCK]], TOLERANCES[arrays[0].dtype.itemsize]
    if arrays[0].dtype.itemsize == 2:
        # Stock JAX sums half types in themselves, so it is no reference, but may be as far off.
        wide = [array.astype("float32") for array in arrays]
        stock, expected = expected, _finite(jax.jit(partial(subject.function, jg.lax))(*wide))
        pairs = zip(stock, expected, strict=True)
        tolerance += 2 * max(abs(a - b).max() / (abs(b).max() or 1) for a, b in pairs)
    for label in (ENABLED, OURS):
        check_results(f"{subject.name}, {label}", results[contenders[label]], expected, tolerance)
    return seconds


def _finite(result: Any) -> list[np.ndarray]:
    """In float16, a sum of many products overflows on every route."""
    arrays = (np.asarray(array, np.float64) for array in jax.tree.leaves(result))
    return [np.nan_to_num(array, posinf=0, neginf=0) for array in arrays]


def summarise(outcomes: Sequence[Outcome]) -> str:
    slower = sum(outcome.over_stock > SLOWER_FACTOR for outcome in outcomes)
    near = sum(outcome.over_better <= SLOWER_FACTOR for outcome in outcomes)
    worst = max(outcome.over_stock for outcome in outcomes)
    mean = np.exp(np.mean(np.log([outcome.over_stock for outcome in outcomes])))
    return (
        f"Of {len(outcomes)} programs, {slower} take over {SLOWER_FACTOR} times stock JAX's time "
        f"(worst {worst:.2f}, geometric mean {mean:.2f}), and {near / len(outcomes):.1%} are "
        f"within {SLOWER_FACTOR} of the better route. "
        f"{sum(o.is_larger for o in outcomes)} take over "
        f"{LARGER_FACTOR} times its temporaries plus {LARGER_BYTES / 1e6:.0f} MB."
    )


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.programs", description=__doc__)
    add = parser.add_argument
    add("kinds", nargs="*", metavar="KIND", help=f"of {', '.join(KINDS)} (default: all)")
    add("--count", type=positive, default=300, help="programs to draw (default: %(default)s)")
    add("--seed", type=int, default=0, help="(default: %(default)s)")
    add("--listed", action="store_true", help="time a fixed list of hard cases instead")
    add_shared(parser, rounds=3)
    options = parser.parse_args(argv)
    for kind in options.kinds:
        if kind not in KINDS:
            parser.error(f"no kind {kind!r}; choose from {', '.join(KINDS)}")
    return options


if __name__ == "__main__":
    main()
