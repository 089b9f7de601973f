"""Fits the arrays of a loop into its box of planes, rows and columns.

A loop runs through its elements in memory order, so reshapes mean nothing to it. What matters of an
array is its `Pattern`. One that the box cannot express is widened: XLA repeats an operand first,
or finishes a sum afterwards.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from jax_gradops._ops.loop.code import COLUMNS, PLANES, ROWS
from jax_gradops._program.views import Pattern

Sizes = tuple[int, int, int]

# Costs, in the time that a loop takes to read one element: for each element that XLA repeats or
# sums and for its call, for each row of an array without columns, and to start an array on a plane.
_WIDENED, _XLA_CALL, _ROW, _PLANE = 3, 8000, 12, 400
# A task's rows share the cost of an array without rows.
_SHARING_ROWS = 64


class Fit(NamedTuple):
    """How an array enters a box."""

    axes: int
    # The shapes, of one rank, of the array as it is and as the loop has it.
    own: tuple[int, ...]
    wide: tuple[int, ...]


def fit(pattern: Pattern, sizes: Sizes, is_sum: bool) -> Fit:
    groups = _cut(pattern, sizes)
    if groups is not None:
        spans = [any(has for _, has in group) for group in groups]
        # The handler has no sum along the planes alone.
        if not (is_sum and spans[1] and spans[2]):
            wide = (s if span else 1 for g, span in zip(groups, spans, strict=True) for s, _ in g)
            own = (size if has else 1 for group in groups for size, has in group)
            axes = sum(
                bit for bit, span in zip((PLANES, ROWS, COLUMNS), spans, strict=True) if span
            )
            return Fit(axes, tuple(own), tuple(wide))
    own = (size if has else 1 for size, has in pattern)
    return Fit(PLANES | ROWS | COLUMNS, tuple(own), tuple(size for size, _ in pattern))


def _cut(pattern: Pattern, sizes: Sizes) -> list[list[tuple[int, bool]]] | None:
    """The pattern's axes within each of the box's, if they divide so."""
    left, groups = list(pattern[::-1]), []
    for wanted in sizes:
        group = []
        while wanted > 1:
            size, has = left.pop()
            taken = min(size, wanted)
            if size % taken or wanted % taken:
                return None
            if size > taken:
                left.append((size // taken, has))
            group.append((taken, has))
            wanted //= taken
        groups.append(group)
    return groups


def cost(pattern: Pattern, is_sum: bool, sizes: Sizes) -> float:
    """Beyond that of reading every element once."""
    planes, rows, columns = sizes
    axes, own, wide = fit(pattern, sizes, is_sum)
    cost = _PLANE * planes + (0 if own == wide else _XLA_CALL + _WIDENED * math.prod(wide))
    if axes & ROWS and not axes & COLUMNS:
        return cost + _ROW * planes * rows
    if axes & COLUMNS and not axes & ROWS and (is_sum or rows > 1 or not axes & PLANES):
        return cost + _WIDENED * planes * columns * -(rows // -_SHARING_ROWS)
    return cost


@lru_cache(maxsize=4096)
def choose_box(elements: int, arrays: tuple[tuple[Pattern, bool], ...]) -> Sizes:
    """The best sizes for arrays with these patterns, each with whether it is a sum."""
    edges = {1, elements}
    for pattern, _ in arrays:
        edges.update(math.prod(size for size, _ in pattern[i:]) for i in range(len(pattern)))
    boxes = [
        (elements // plane, plane // row, row)
        for plane in sorted(edges, reverse=True)
        for row in sorted(edges, reverse=True)
        if plane % row == 0
    ]
    return min(boxes, key=lambda sizes: sum(cost(*array, sizes) for array in arrays))


def reorders_sum(operand: Pattern, total: Pattern) -> bool:
    """Whether a loop with this operand would add in another order than one with the sum alone."""
    sizes = choose_box(math.prod(size for size, _ in total), ((total, True),))
    axes, own, wide = fit(operand, sizes, is_sum=False)
    # The handler cuts its tasks otherwise if any array has columns and no rows.
    is_first_such = (
        axes & (ROWS | COLUMNS) == COLUMNS and not fit(total, sizes, True).axes & COLUMNS
    )
    return own != wide or is_first_such
