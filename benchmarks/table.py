"""A table that can be printed a row at a time, as aligned text or as Markdown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    label_columns: Mapping[str, int]  # Title -> width; aligned left.
    number_columns: Sequence[str]  # Aligned right, as wide as their titles.
    markdown: bool

    def header(self) -> str:
        rules = ["-" * width for width in self.label_columns.values()]
        end = ":" if self.markdown else "-"
        rules += [end.rjust(len(title), "-") for title in self.number_columns]
        titles = [*self.label_columns, *self.number_columns]
        return f"{self.row(titles)}\n{self.row(rules)}"

    def row(self, cells: Sequence[str]) -> str:
        formats = [f"<{width}" for width in self.label_columns.values()]
        formats += [f">{len(title)}" for title in self.number_columns]
        padded = [format(cell, spec) for cell, spec in zip(cells, formats, strict=True)]
        return f"| {' | '.join(padded)} |" if self.markdown else "  ".join(padded)
