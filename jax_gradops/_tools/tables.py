"""Plain-text tables."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str] = ()) -> str:
    """Columns whose titles are in `right` align to the right. Empty ones are left out."""
    columns = []
    for title, *cells in zip(header, *rows, strict=True):
        if any(cells):
            width = max(map(len, (title, *cells)))
            align = str.rjust if title in right else str.ljust
            columns.append([align(cell, width) for cell in (title, *cells)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def counted(names: Iterable[str]) -> str:
    return ", ".join(name if n == 1 else f"{name} ({n})" for name, n in Counter(names).items())
