"""Times whole programs under enable(), with a commit and with the working tree.

Each build has a process of its own, and only one works at a time. A ratio is the median over the
rounds, and its spread is their middle half. Exits with 1 if the two builds' results differ.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import builds, corpus, timing
from benchmarks.against.worker import Prepared
from benchmarks.options import positive
from benchmarks.report import number
from jax_gradops._tools.tables import Table

COLUMNS = (
    *(("program", 25), "commit, ms", "tree, ms", "commit/tree", "      spread"),
    *("temporaries, MB", "tree's, MB", "compiling, s", "tree's, s", "results differ"),
    ("what it is", 10),
)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    print(
        f"{options.commit} against the working tree; above 1, the working tree is faster. "
        f"Times {'leave out' if options.keep_memory else 'include'} page faults.\n"
    )
    with tempfile.TemporaryDirectory() as scratch:
        before = builds.of_commit(options.commit, Path(scratch, "commit"))
        try:
            compare([before, builds.of_working_tree(Path(scratch, "tree"))], options)
        except EOFError:
            sys.exit("A process that runs the programs failed.")


def compare(packages: Sequence[Path], options: argparse.Namespace) -> None:
    table, ratios, wrong = Table(COLUMNS, options.markdown), [], []
    with ExitStack() as stack:
        workers = [stack.enter_context(_worker(own, options.keep_memory)) for own in packages]
        for worker in workers:
            worker.recv()  # It has started, and will not take a core from the other one.
        print(table.header(), flush=True)
        for name in chain(*options.names):
            request = name, options.batch, options.size
            old, new = (Prepared(*_ask(worker, request)) for worker in workers)
            seconds = timing.in_rounds(
                [partial(_ask, own, True) for own in workers], options.rounds
            )
            for worker in workers:
                worker.send(False)
            low, ratio, high = np.quantile(np.divide(seconds[0], seconds[1]), [0.25, 0.5, 0.75])
            ratios.append(ratio)
            difference, agree = _difference(old, new)
            wrong += [] if agree else [name]
            cells = [
                *(f"{1e3 * statistics.median(own):.3f}" for own in seconds),
                *(number(ratio), f"{low:.2f} to {high:.2f}"),
                *(number(own.temporary_bytes / 1e6) for own in (old, new)),
                *(number(own.compile_seconds) for own in (old, new)),
            ]
            print(table.row([name, *cells, f"{difference:.0e}", new.title]), flush=True)
    print(f"\nGeometric mean of commit/tree: {statistics.geometric_mean(ratios):.3f}")
    if wrong:
        sys.exit(f"Wrong result: the builds disagree on {', '.join(wrong)}")


@contextmanager
def _worker(package: Path, keep_memory: bool) -> Iterator[Connection]:
    ours, theirs = Pipe()
    arguments = [str(theirs.fileno()), "keep" if keep_memory else "free"]
    process = builds.start(package, "benchmarks.against.worker", arguments, [theirs.fileno()])
    theirs.close()
    with process, ours:
        yield ours
        ours.send(None)


def _ask(worker: Connection, request: object) -> Any:
    worker.send(request)
    return worker.recv()


def _difference(old: Prepared, new: Prepared) -> tuple[float, bool]:
    """The largest in any result, as a share of its norm, and whether each is within tolerance."""
    pairs = [
        (float(np.linalg.norm(got - expected) / (np.linalg.norm(expected) or 1)), tolerance)
        for (expected, _), (got, tolerance) in zip(old.results, new.results, strict=True)
    ]
    return max(pairs)[0], all(difference <= tolerance for difference, tolerance in pairs)


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    add = parser.add_argument
    add("commit", type=builds.short_name, help="what the working tree is compared with")
    corpus.add_names(parser, default=["steps"])
    add("--batch", type=positive, help="of a network (default: the network's own)")
    add("--size", type=positive, help="of its images (default: the network's own)")
    add("--rounds", type=positive, default=16, help="turns each (default: %(default)s)")
    add("--keep-memory", action="store_true", help="make malloc keep freed memory: no page faults")
    add("--markdown", action="store_true", help="print a Markdown table")
    return parser.parse_intermixed_args(argv)


if __name__ == "__main__":
    main()
