"""Brings a GPU's times into the table of defaults, and writes the tables of docs/gpu.md from it."""

import argparse
import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from jax_gradops._backend.cuda_defaults import TIMES, Row, read_times, verdicts

PAGE = Path(__file__).parents[2] / "docs" / "gpu.md"
COLUMNS = (
    *("layer", "pass", "dtype", "layout"),
    *("ours_us", "apart_us", "stock_us", "torch_us", "of_copy", "gpu", "kinds"),
)

Key = tuple[str, ...]


def key_of(row: Row) -> Key:
    return tuple(row[name] for name in COLUMNS[:4])


def merged(old: Sequence[Row], new: Sequence[Row]) -> list[Row]:
    """What has been timed again loses its old rows."""
    again = set(map(key_of, new))
    return [row for row in old if key_of(row) not in again] + list(new)


def _markdown(header: str, rule: str, rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"{line}\n" for line in [header, rule, *(f"| {' | '.join(r)} |" for r in rows)])


def routes_table(rows: Sequence[Row]) -> str:
    windows: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for kind in sorted(kind for kind, won in verdicts(rows).items() if won):
        call, kernel, window, dtype, *layout = kind.split("/")
        windows[call, kernel][dtype].append(window + " (channels first)" * len(layout))
    dtypes = "float32", "bfloat16", "float16", "float64"
    cells = (
        [*(f"`{name}`" for name in key), *(", ".join(own[dtype]) for dtype in dtypes)]
        for key, own in windows.items()
    )
    return _markdown(f"| Pass | Kernel | {' | '.join(dtypes)} |", "|---" * 6 + "|", cells)


def speed_table(rows: Sequence[Row]) -> str:
    """With the fastest of our ways to make the gradients."""
    layers: dict[Key, dict[str, Row]] = {(r["layer"], r["layout"], r["dtype"]): {} for r in rows}
    for row in sorted(rows, key=lambda row: -float(row["ours_us"])):
        part = "forward" if row["pass"] == "forward" else "backward"
        if row["pass"] not in ("dx", "dw"):
            layers[row["layer"], row["layout"], row["dtype"]][part] = row

    def times(row: Row | None) -> list[str]:
        names = "ours_us", "torch_us", "stock_us"
        return [f"{float(row[name]):.0f}" if row else "" for name in names]

    cells = []
    for (layer, layout, dtype), parts in layers.items():
        if parts:
            window = next(iter(parts.values()))["kinds"].split("/")[2]
            name = f"`{layer}`" + ", channels first" * (layout == "channels_first")
            share = parts["backward"]["of_copy"] if "backward" in parts else ""
            figures = *times(parts.get("forward")), *times(parts.get("backward"))
            cells.append([name, window, dtype, *figures, share])
    peers = "PyTorch | Stock JAX"
    header = f"| Layer | Window | Type | Forward, us | {peers} | Backward, us | {peers} | Of copy |"
    return _markdown(header, "|---" * 3 + "|--:" * 7 + "|", cells)


def with_tables(page: str, rows: Sequence[Row]) -> str:
    """Each replaces the table that starts with the same two titles."""
    for table in (routes_table(rows), speed_table(rows)):
        start = re.escape("|".join(table.split("|")[:3]))
        page, count = re.subn(rf"^{start}.*\n(\|.*\n)*", table, page, flags=re.MULTILINE)
        assert count == 1, f"{PAGE.name} must have one table like {table.splitlines()[0]}"
    return page


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.defaults", description=__doc__)
    parser.add_argument(
        "results", nargs="*", type=Path, help="files from the benchmark's --results"
    )
    rows = read_times()
    for path in parser.parse_args(argv).results:
        rows = merged(rows, read_times(path))
    with TIMES.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    PAGE.write_text(with_tables(PAGE.read_text("utf-8"), rows), "utf-8")
    print(routes_table(rows))


if __name__ == "__main__":
    main()
