"""Follows a part of an array back through the slices, transposes and broadcasts that made it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from jax_gradops._program.ir.graph import Value
from jax_gradops._program.ir.views import is_reshape
from jax_gradops._program.ir.walks import Walk, merged


class View(NamedTuple):
    """Some elements of an array: from the `first`, a walk along each of the view's own axes."""

    source: Value
    first: int
    axes: tuple[Walk, ...]

    @property
    def steps(self) -> tuple[int, ...] | None:
        """If each axis has only one."""
        is_strided = all(len(axis) <= 1 for axis in self.axes)
        return tuple(axis[0][1] if axis else 0 for axis in self.axes) if is_strided else None

    def moved(
        self, source: Value, walk: Iterable[tuple[int, int]], first: int = 0
    ) -> "View | None":
        """In another array, over which this walk gives the present one's elements in order."""
        loops = merged(walk)[::-1]
        # For each of the walk's loops, the elements in one of its turns, and the last turn in use.
        units = [1, *accumulate((length for length, _ in loops), int.__mul__)][:-1]
        turns = [
            self.first // unit % length for unit, (length, _) in zip(units, loops, strict=True)
        ]
        first += sum(turn * step for turn, (_, step) in zip(turns, loops, strict=True))
        axes = []
        for axis in self.axes:
            pending, parts = list(axis), []
            while pending:
                length, step = pending.pop()
                if step == 0:
                    parts.append((length, 0))
                    continue
                i = sum(unit <= step for unit in units) - 1
                (most, new_step), (each, rest) = loops[i], divmod(step, units[i])
                if (length - 1) * each >= most:
                    if most % each or length % (most // each):
                        return None
                    pending.append((length // (most // each), most * units[i]))
                    length = most // each
                turns[i] += (length - 1) * each
                if rest or turns[i] >= most:
                    return None
                parts.append((length, each * new_step))
            axes.append(merged(parts[::-1]))
        return View(source, first, tuple(axes))


def strided(source: Value, sizes: Sequence[int], steps: Sequence[int]) -> View:
    return View(source, 0, tuple(merged([axis]) for axis in zip(sizes, steps, strict=True)))


def strides_of(shape: Sequence[int]) -> list[int]:
    """In elements. They are 0 along axes of size 1, which may be broadcast."""
    return [math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)]


def walk_behind(value: Value) -> tuple[Walk, int] | None:
    """If it only picks elements of its producer's operand: the walk over that, and its start."""
    node = value.producer
    if is_reshape(node):
        return [(value.size, 1)], 0
    if node.kind not in ("transpose", "broadcast_in_dim", "slice", "split", "tile"):
        return None
    params, shape = node.params, node.operands[0].shape
    steps, first = strides_of(shape), 0
    match node.kind:
        case "transpose":
            steps = [steps[axis] for axis in params["permutation"]]
        case "broadcast_in_dim":
            kept = dict(zip(params["broadcast_dimensions"], steps, strict=True))
            steps = [kept.get(axis, 0) for axis in range(value.ndim)]
        case "slice":
            first = sum(a * b for a, b in zip(steps, params["start_indices"], strict=True))
            steps = [
                a * b for a, b in zip(steps, params["strides"] or [1] * len(shape), strict=True)
            ]
        case "split":
            first = sum(params["sizes"][: node.results.index(value)]) * steps[params["axis"]]
        case "tile":
            axes = zip(params["reps"], shape, steps, strict=True)
            return [loop for count, *own in axes for loop in ((count, 0), (own[0], own[1]))], 0
    return [(size, int(step)) for size, step in zip(value.shape, steps, strict=True)], int(first)


def views_behind(view: View | None) -> Iterator[View]:
    """Itself, and then the same elements in each earlier array that they can be found in."""
    while view:
        yield view
        behind = walk_behind(view.source)
        view = behind and view.moved(view.source.producer.operands[0], *behind)
