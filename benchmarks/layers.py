"""The layers that are timed, read from layers.csv."""

import csv
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

LAYERS_CSV = Path(__file__).with_name("layers.csv")


@dataclass(frozen=True)
class Layer:
    """One layer of a real network. Window, stride, padding and dilation hold on every axis."""

    name: str
    family: str
    op: str
    batch: int
    size: tuple[int, ...]
    in_channels: int
    out_channels: int
    window: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def taps(self) -> int:
        return self.window**self.rank

    @property
    def out_size(self) -> tuple[int, ...]:
        span = self.dilation * (self.window - 1) + 1
        return tuple((n + 2 * self.padding - span) // self.stride + 1 for n in self.size)

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.batch, *self.size, self.in_channels)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (self.batch, *self.out_size, self.out_channels)

    @property
    def covered_fraction(self) -> float:
        """The part of the input that some window reads: a quarter for 1x1 at stride 2."""
        offsets = [tap * self.dilation - self.padding for tap in range(self.window)]
        covered = 1
        for n, outputs in zip(self.size, self.out_size, strict=True):
            read = {out * self.stride + offset for out in range(outputs) for offset in offsets}
            covered *= len(read.intersection(range(n)))
        return covered / math.prod(self.size)

    def per_axis(self, value: int) -> tuple[int, ...]:
        return (value,) * self.rank


def read_layers(path: str | Path = LAYERS_CSV) -> list[Layer]:
    with open(path, newline="") as file:
        return [_parse(row) for row in csv.DictReader(file)]


def select(layers: Sequence[Layer], names: Sequence[str]) -> list[Layer]:
    """The layers whose name or family is in `names`; all of them if `names` is empty."""
    known = dict.fromkeys([layer.family for layer in layers] + [layer.name for layer in layers])
    for name in names:
        if name not in known:
            raise ValueError(f"no layer or family {name!r}; choose from {', '.join(known)}")
    return [layer for layer in layers if not names or layer.name in names or layer.family in names]


def _parse(row: dict[str, str]) -> Layer:
    name, family, op = row.pop("name"), row.pop("family"), row.pop("op")
    size = tuple(int(n) for n in row.pop("size").split("x"))
    return Layer(name, family, op, size=size, **{key: int(text) for key, text in row.items()})
