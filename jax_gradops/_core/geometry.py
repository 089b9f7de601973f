"""How a window slides over its input: the only place that does size arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

PADDING_NAMES = ("VALID", "SAME", "SAME_LOWER", "CAUSAL")
# A handler knows a mode by its place here.
PADDING_MODES = ("constant", "reflect", "symmetric", "edge", "wrap")
ROUNDINGS = ("floor", "ceil", "round")
# The handlers' limit on sizes, strides, dilations and padding.
SIZE_LIMIT = 2**40


@dataclass(frozen=True)
class Axis:
    """One spatial axis. Tap `t` of output `o` lies on input cell `o*stride + t*dilation - low`."""

    size: int
    taps: int
    stride: int
    dilation: int
    low: int = 0
    high: int = 0
    # What rounding adds to the high padding, or takes from it. Never part of a divisor.
    overhang: int = 0

    @property
    def extent(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def padded(self) -> int:
        return self.size + self.low + self.high

    @property
    def outputs(self) -> int:
        return max(0, (self.padded + self.overhang - self.extent) // self.stride + 1)

    @property
    def span(self) -> int:
        """The number of cells from the first window's start to the last one's end."""
        return (self.outputs - 1) * self.stride + self.extent if self.outputs else 0

    @property
    def uncropped(self) -> range:
        """The input cells that negative padding leaves."""
        return range(max(0, -self.low), self.size + min(0, self.high))

    @property
    def covered(self) -> range:
        """The uncropped input cells that lie within the span."""
        return range(self.uncropped.start, min(self.uncropped.stop, self.span - self.low))

    @property
    def margins(self) -> tuple[int, int]:
        """The span's cells before and after the covered ones, of which there must be some."""
        before = max(0, self.low)
        return before, self.span - before - len(self.covered)

    def with_named_padding(self, name: str) -> "Axis":
        if name == "VALID":
            return self
        if name == "CAUSAL":
            return replace(self, low=self.extent - 1)
        outputs = -(-self.size // self.stride)
        total = max(0, (outputs - 1) * self.stride + self.extent - self.size)
        low = total // 2 if name == "SAME" else total - total // 2
        return replace(self, low=low, high=total - low)

    def with_rounding(self, rounding: str) -> "Axis":
        nudge = {"floor": 0, "ceil": self.stride - 1, "round": self.stride // 2}[rounding]
        last = (self.padded - self.extent + nudge) // self.stride
        if rounding == "ceil" and last * self.stride - self.low >= self.uncropped.stop:
            last -= 1
        if max(0, last + 1) == self.outputs:
            return self
        return replace(self, overhang=last * self.stride + self.extent - self.padded)

    def with_size_for(self, outputs: int, extra: int) -> "Axis":
        """The axis whose `outputs` windows just fill it, lengthened by `extra` cells."""
        size = (outputs - 1) * self.stride + self.extent - self.low - self.high + extra
        if not outputs:
            return replace(self, size=max(0, size), low=0, high=-max(0, size))
        # The extra cells replace high padding or are cropped again, so that they add no window.
        return replace(self, size=size, high=self.high - extra)

    def with_named_padding_for(self, outputs: int, name: str) -> "Axis":
        """The padding `name` of a transposed convolution whose input has `outputs` cells."""
        axis = replace(self, size=outputs * self.stride).with_named_padding(name)
        if not name.startswith("SAME"):
            return axis
        return replace(axis, high=self.extent - self.stride - axis.low)

    def cell_counts(self, include_padding: bool) -> NDArray[np.int64]:
        """Per output, how many taps lie in the input, or in the input and its padding."""
        cells = range(-self.low, self.size + self.high) if include_padding else self.uncropped
        starts = np.arange(self.outputs, dtype=np.int64) * self.stride - self.low

        def taps_before(cell: int) -> NDArray[np.int64]:
            return np.clip(-((starts - cell) // self.dilation), 0, self.taps)

        return np.maximum(0, taps_before(cells.stop) - taps_before(cells.start))


@dataclass(frozen=True)
class Window:
    """A window over an input of known spatial size."""

    axes: tuple[Axis, ...]

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.taps for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(self.shape)

    @property
    def stride(self) -> tuple[int, ...]:
        return tuple(axis.stride for axis in self.axes)

    @property
    def dilation(self) -> tuple[int, ...]:
        return tuple(axis.dilation for axis in self.axes)

    @property
    def padding_low(self) -> tuple[int, ...]:
        return tuple(axis.low for axis in self.axes)

    @property
    def padding_high(self) -> tuple[int, ...]:
        return tuple(axis.high for axis in self.axes)

    @property
    def overhang(self) -> tuple[int, ...]:
        return tuple(axis.overhang for axis in self.axes)

    @property
    def input_size(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def output_size(self) -> tuple[int, ...]:
        return tuple(axis.outputs for axis in self.axes)

    @property
    def covers_input(self) -> bool:
        """False when there is no window, or every one lies wholly to one side of the input."""
        return all(axis.covered for axis in self.axes)


def adaptive_windows(size: int, outputs: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The first cell of each of an adaptive pool's windows along one axis, and their lengths."""
    edges = np.arange(outputs + 1, dtype=np.int64) * size
    starts, stops = edges[:-1] // outputs, -(-edges[1:] // outputs)
    return starts, stops - starts


def check_elements(name: str, shape: Sequence[int]) -> None:
    """XLA aborts the process when an array's size overflows, even if one of its axes is empty."""
    if math.prod(max(1, size) for size in shape if isinstance(size, int | np.integer)) > SIZE_LIMIT:
        raise ValueError(f"{name} must have at most {SIZE_LIMIT} elements; got {tuple(shape)}")


def padded_shape(shape: Sequence[int], low: Sequence[int], high: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(sum, zip(shape, low, high, strict=True)))
