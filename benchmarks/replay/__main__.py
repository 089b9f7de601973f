"""Lowers programs under enable() with a commit and with the working tree, and shows what differs.

Exits with 1 if a program fails to lower.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from itertools import chain
from pathlib import Path

from benchmarks import builds, corpus
from benchmarks.builds import ROOT
from benchmarks.replay.record import FAILED, SAME, Record, verdict

# What a record depends on, beside the package.
SOURCES = (
    *("benchmarks/corpus.py", "benchmarks/programs/*.py", "benchmarks/replay/*.py"),
    *("benchmarks/steps/*.py", "tests/support/graphs.py"),
)
LIBRARIES = ("jax", "jaxlib", "numpy", "flax", "optax", "equinox", "keras")


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    names, output = list(dict.fromkeys(chain(*options.names))), ROOT / "build" / "replay"
    with tempfile.TemporaryDirectory() as scratch:
        packages = {
            output / options.commit: builds.of_commit(options.commit, Path(scratch, "commit")),
            output / "working-tree": builds.of_working_tree(Path(scratch, "tree")),
        }
        before, after = lower(packages, names, options.compile)
    verdicts = report(before, after, output / "diffs", options.all)
    sys.exit(FAILED in verdicts)


def lower(
    packages: Mapping[Path, Path], names: Sequence[str], compiles: bool
) -> list[dict[str, Record]]:
    """Each package's records. `packages` maps the folder that keeps those to the package's own."""
    workers = []
    for cache, package in packages.items():
        _empty_if_stale(cache, package)
        missing = [name for name in names if not _is_kept(cache / f"{name}.json", compiles)]
        if missing:
            print(f"Lowering {len(missing)} programs for {cache.name}.", file=sys.stderr)
            arguments = [str(cache), "compile" if compiles else "lower", *missing]
            workers.append(builds.start(package, "benchmarks.replay.worker", arguments))
    if any([worker.wait() for worker in workers]):
        sys.exit("A process that lowers the programs failed.")
    return [{name: Record.load(cache / f"{name}.json") for name in names} for cache in packages]


def _is_kept(path: Path, compiles: bool) -> bool:
    if not path.exists():
        return False
    kept = Record.load(path)
    return kept.temporary_bytes is not None if compiles else bool(kept.dataflow)


def _empty_if_stale(cache: Path, package: Path) -> None:
    settings = sorted(item for item in os.environ.items() if item[0].startswith(("JAX_", "XLA_")))
    digest = hashlib.sha256(repr([*map(version, LIBRARIES), settings, os.cpu_count()]).encode())
    for files in (package.rglob("*.py"), package.rglob("*.so"), *map(ROOT.glob, SOURCES)):
        for file in sorted(files):
            digest.update(file.read_bytes())
    stamp = cache / f"inputs-{digest.hexdigest()[:16]}"
    if not stamp.exists():
        _empty(cache)
        stamp.touch()


def _empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def report(
    before: Mapping[str, Record], after: Mapping[str, Record], diffs: Path, shows_all: bool = False
) -> Counter[str]:
    """Prints a summary, writes the diffs, and returns how often each verdict was given."""
    _empty(diffs)
    verdicts: Counter[str] = Counter()
    for name, old in before.items():
        new = after[name]
        verdicts[found := verdict(old, new)] += 1
        if found != SAME:
            _write_diff(old, new, diffs / name)
        if found != SAME or shows_all:
            print(f"{name} ({new.title}): {found}", *_changes(old, new, shows_all), sep="\n    ")
    print(f"Of {len(before)} programs:", "; ".join(f"{n} {own}" for own, n in verdicts.items()))
    if set(verdicts) != {SAME}:
        print(f"In {diffs}, NAME.diff has each difference, and NAME.old and NAME.new the texts.")
    return verdicts


def _changes(old: Record, new: Record, shows_all: bool) -> Iterator[str]:
    if verdict(old, new) == FAILED:
        for label, own in (("the commit", old), ("the working tree", new)):
            if not own.dataflow:
                yield f"{label}: {own.text.splitlines()[-1]}"
        return
    for label, is_ours in (("our calls", True), ("XLA's operations", False)):
        was, now = (
            Counter({k: n for k, n in own.counts.items() if k.startswith("gradops") == is_ours})
            for own in (old, new)
        )
        kinds = [k for k in sorted(was | now) if was[k] != now[k] or (shows_all and is_ours)]
        details = "".join(f", {kind} {was[kind]} -> {now[kind]}" for kind in kinds)
        yield f"{label} {was.total()} -> {now.total()}{details}"
    if old.temporary_bytes is not None and new.temporary_bytes is not None:
        yield f"temporaries {old.temporary_bytes / 1e6:.2f} -> {new.temporary_bytes / 1e6:.2f} MB"


def _write_diff(old: Record, new: Record, stem: Path) -> None:
    paths = [stem.with_suffix(suffix) for suffix in (".old", ".new")]
    for path, own in zip(paths, (old, new), strict=True):
        path.write_text(own.unnumbered)
    # difflib takes minutes over a network's many equal lines.
    diff = ["git", "diff", "--no-index", "--histogram", f"--output={stem}.diff"]
    subprocess.run([*diff, *paths], check=False)
    for path, own in zip(paths, (old, new), strict=True):
        path.write_text(own.text)


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    add = parser.add_argument
    add("commit", type=builds.short_name, help="what the working tree is compared with")
    corpus.add_names(parser, default=list(corpus.GROUPS))
    add("--compile", action="store_true", help="also compile, to show XLA's temporary memory")
    add("--all", action="store_true", help="also show the programs that are the same")
    return parser.parse_intermixed_args(argv)


if __name__ == "__main__":
    main()
