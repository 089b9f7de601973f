"""A loop's program. `xla_ffi/ops/loop/call.h` defines the format, which is a stored one."""

import enum
from typing import Any, NamedTuple

import numpy as np

MOST_OPERANDS, MOST_RESULTS, MOST_INSTRUCTIONS = 48, 16, 512
MOST_PIECES, MOST_PIECE_AXES = 96, 7

Op = enum.IntEnum(
    "Op",
    "OPERAND CONSTANT NEGATE ABS SQRT EXP EXPM1 LOG LOG1P LOGISTIC TANH ERF ERFC ROUND_TO_BFLOAT16 "
    "ROUND_TO_FLOAT16 NOT ADD SUBTRACT MULTIPLY DIVIDE MAXIMUM MINIMUM EQUAL LESS LESS_OR_EQUAL "
    "AND OR SELECT THREEFRY UNIFORM ADD_INTEGERS PLACE",
    start=0,
)
# An array's axes in the box are a sum of these.
PLANES, ROWS, COLUMNS = 4, 2, 1
ALL_AXES = PLANES | ROWS | COLUMNS


class Attributes(NamedTuple):
    """Those of the handler."""

    sizes: tuple[int, int, int]
    axes: tuple[int, ...]  # of each operand, and then of each result
    code: tuple[int, ...]
    result_values: tuple[int, ...]
    maxima: tuple[int, ...] = ()  # the results that are not sums
    # For views: how many pieces each operand has, and where those lie.
    pieces: tuple[int, ...] = ()
    walks: tuple[int, ...] = ()
    # For results that are parts of their buffers: see `call.h`.
    parts: tuple[int, ...] = ()
    carried: int = 0

    @property
    def buffers(self) -> tuple[int, ...]:
        """For each result, its place among the call's."""
        return self.parts[::4] or tuple(range(len(self.result_values)))

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value}


class Code:
    """Collects instructions. Each gives a value, which is its place; equal ones share a place."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, ...], int] = {}
        self.operands: list[Any] = []

    def __len__(self) -> int:
        return len(self._places)

    def __call__(self, operation: int, first: int = 0, second: int = 0, third: int = 0) -> int:
        return self._places.setdefault((operation, first, second, third), len(self._places))

    def read(self, array: Any) -> int:
        """Makes it the next of the `operands`."""
        self.operands.append(array)
        return self(Op.OPERAND, len(self.operands) - 1)

    def number(self, value: float) -> int:
        return self(Op.CONSTANT, int(np.float32(value).view(np.uint32)))

    def integers(self) -> tuple[int, ...]:
        return tuple(int(number) for instruction in self._places for number in instruction)
