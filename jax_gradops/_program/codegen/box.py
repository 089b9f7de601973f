"""Fits the arrays of a loop into its box of planes, rows and columns.

A loop runs through its elements in memory order, so reshapes mean nothing to it. What matters of an
array is its `Coverage`. Where the box cannot express that, the loop gets a larger array: XLA
broadcasts an operand first, or finishes a sum afterwards.
"""

from typing import NamedTuple

from jax_gradops._ops.loop.code import ALL_AXES, COLUMNS, PLANES, ROWS
from jax_gradops._program.ir.views import Coverage
from jax_gradops._program.ir.walks import coverage_by_axis

Sizes = tuple[int, int, int]


class Fit(NamedTuple):
    """How an array enters a box."""

    axes: int
    # Two shapes of one rank: the array's, and that of what the loop reads or writes for it.
    in_program: tuple[int, ...]
    in_loop: tuple[int, ...]

    @property
    def is_exact(self) -> bool:
        return self.in_program == self.in_loop


def fit(coverage: Coverage, sizes: Sizes, is_sum: bool) -> Fit:
    groups = coverage_by_axis(coverage, sizes)
    spans = [any(has for _, has in group) for group in groups or ()]
    # The handler has no sum along the planes alone.
    if groups is None or (is_sum and spans[1] and spans[2]):
        own = tuple(size if has else 1 for size, has in coverage)
        return Fit(ALL_AXES, own, tuple(size for size, _ in coverage))
    parts = [(*part, span) for group, span in zip(groups, spans, strict=True) for part in group]
    return Fit(
        PLANES * spans[0] + ROWS * spans[1] + COLUMNS * spans[2],
        tuple(size if has else 1 for size, has, _ in parts),
        tuple(size if span else 1 for size, _, span in parts),
    )
