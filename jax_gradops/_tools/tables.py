"""Tables, as aligned text or as Markdown."""

import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

# A title and a width, for text, which aligns left; or a title alone, for numbers as wide as it.
Column = tuple[str, int] | str
# Of the terminal that a report must fit.
WIDTH = 100


class Table:
    """Its widths are fixed, so that each row can be printed as soon as it is known."""

    def __init__(self, columns: Sequence[Column], markdown: bool = False) -> None:
        self.titles = [own if isinstance(own, str) else own[0] for own in columns]
        self._formats = [
            f">{len(own)}" if isinstance(own, str) else f"<{own[1]}" for own in columns
        ]
        self._markdown = markdown

    def header(self) -> str:
        """The titles, and a rule under them."""
        ends = [":" if self._markdown and spec[0] == ">" else "-" for spec in self._formats]
        rules = [format(end, f"-{spec}") for end, spec in zip(ends, self._formats, strict=True)]
        return f"{self.row(self.titles)}\n{self.row(rules)}"

    def row(self, cells: Sequence[str]) -> str:
        padded = [format(cell, spec) for cell, spec in zip(cells, self._formats, strict=True)]
        return f"| {' | '.join(padded)} |" if self._markdown else "  ".join(padded).rstrip()


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str] = ()) -> str:
    """Fitted to its cells. Columns whose titles are in `right` hold numbers; empty ones go."""
    columns = [own for own in zip(header, *rows, strict=True) if any(own[1:])]
    widths = {own[0]: max(map(len, own)) for own in columns}
    fitted = Table([own.rjust(n) if own in right else (own, n) for own, n in widths.items()])
    return "\n".join(map(fitted.row, zip(*columns, strict=True)))


def narrow_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[str] = ()
) -> str:
    """A `table` within `WIDTH`. The longest cells lose their starts, as a path says least there."""
    most = min(max(len(cell) for row in rows for cell in row), WIDTH)
    while True:
        cut = [
            [own if len(own) <= most else f"...{own[3 - most :]}" for own in row] for row in rows
        ]
        text = table(header, cut, right)
        if max(map(len, text.split("\n"))) <= WIDTH:
            return text
        most -= 1


def paragraph(text: str, indent: int = 0) -> str:
    return textwrap.fill(text, WIDTH, initial_indent=" " * indent, subsequent_indent=" " * indent)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def counted(names: Iterable[str]) -> str:
    return ", ".join(name if n == 1 else f"{name} ({n})" for name, n in Counter(names).items())
