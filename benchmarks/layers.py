"""The layers that are timed, read from layers.csv."""

import csv
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

LAYERS_CSV = Path(__file__).with_name("layers.csv")
# A GPU also gets these, so that every stencil is timed.
GPU_LAYERS_CSV = LAYERS_CSV.parent / "gpu" / "more_layers.csv"
DTYPES = ("float32", "float64", "bfloat16", "float16")


@dataclass(frozen=True)
class Layer:
    """One layer of a real network. Window, stride, padding and dilation hold on every axis.

    In a CSV file, a field that has a default can be left empty or have no column. For `col2im`,
    the fields describe the `im2col` that it reverses.
    """

    name: str
    family: str
    op: str
    batch: int
    size: tuple[int, ...]
    in_channels: int
    out_channels: int
    window: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1
    dtype: str = "float32"
    adaptive_size: int = 1  # An adaptive pool's output, on every axis.
    causal: int = 0  # If 1, a convolution is padded at the start alone.

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(
                f"layer {self.name!r}: dtype must be one of {', '.join(DTYPES)}; got {self.dtype!r}"
            )
        if self.causal and self.op != "conv":
            raise ValueError(f"layer {self.name!r}: only a conv can be causal; got {self.op!r}")

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def taps(self) -> int:
        return self.window**self.rank

    @property
    def span(self) -> int:
        return self.dilation * (self.window - 1) + 1

    @property
    def widths(self) -> tuple[int, int]:
        return self.padding, 0 if self.causal else self.padding

    @property
    def out_size(self) -> tuple[int, ...]:
        if self.op.startswith("adaptive"):
            return self.per_axis(self.adaptive_size)
        if self.op == "conv_transpose":
            return tuple((n - 1) * self.stride + self.span - 2 * self.padding for n in self.size)
        return tuple((n + sum(self.widths) - self.span) // self.stride + 1 for n in self.size)

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.batch, *self.size, self.in_channels)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (self.batch, *self.out_size, self.out_channels)

    @property
    def covered_fraction(self) -> float:
        """The part of the input that some window reads: a quarter for 1x1 at stride 2."""
        if self.op == "conv_transpose":
            return 1.0
        offsets = [tap * self.dilation - self.padding for tap in range(self.window)]
        covered = 1
        for n, outputs in zip(self.size, self.out_size, strict=True):
            read = {out * self.stride + offset for out in range(outputs) for offset in offsets}
            covered *= len(read.intersection(range(n)))
        return covered / math.prod(self.size)

    @property
    def unpadded(self) -> list[slice]:
        """Where the input lies in its padded copy."""
        return [slice(self.padding, self.padding + n) for n in self.size]

    @property
    def window_options(self) -> dict[str, Any]:
        """Keyword arguments that our operators and PyTorch's share."""
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}

    def per_axis(self, value: int) -> tuple[int, ...]:
        return (value,) * self.rank


def read_layers(path: str | Path = LAYERS_CSV) -> list[Layer]:
    with open(path, newline="") as file:
        return [_parse(row) for row in csv.DictReader(file)]


def to_csv(layers: Sequence[Layer]) -> str:
    """Text that `read_layers` reads."""
    rows = [asdict(layer) | {"size": "x".join(map(str, layer.size))} for layer in layers]
    header = ",".join(field.name for field in fields(Layer))
    return "\n".join([header, *(",".join(map(str, row.values())) for row in rows)])


def select(layers: Sequence[Layer], names: Sequence[str]) -> list[Layer]:
    """The layers whose name or family is in `names`; all of them if `names` is empty."""
    known = dict.fromkeys([layer.family for layer in layers] + [layer.name for layer in layers])
    for name in names:
        if name not in known:
            raise ValueError(f"no layer or family {name!r}; choose from {', '.join(known)}")
    return [layer for layer in layers if not names or layer.name in names or layer.family in names]


def scale(layers: Sequence[Layer], batch_factor: int, dtypes: Sequence[str]) -> list[Layer]:
    """The layers with larger batches, and the float32 ones in each of `dtypes`."""
    return [
        replace(layer, batch=layer.batch * batch_factor, dtype=dtype)
        for layer in layers
        for dtype in (dtypes if layer.dtype == "float32" else [layer.dtype])
    ]


def _parse(row: dict[str, str]) -> Layer:
    def convert(column: str, text: str) -> Any:
        if column == "size":
            return tuple(int(n) for n in text.split("x"))
        return text if column in ("name", "family", "op", "dtype") else int(text)

    return Layer(**{column: convert(column, text) for column, text in row.items() if text})
