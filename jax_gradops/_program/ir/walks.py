"""Tells how an array's elements lie in another, from which it was only moved.

A *walk* is nested loops that read the elements in order: the length of each loop, outermost first,
and its step in the source. So the transpose of a 2x3 matrix is `[(3, 1), (2, 3)]`.
"""

import math
from collections.abc import Iterable, Sequence

from jax_gradops._program.ir.graph import Node, Value
from jax_gradops._program.ir.views import Coverage, is_broadcast, is_reshape

Walk = list[tuple[int, int]]


def moves_behind(value: Value, kinds: Sequence[str]) -> list[Node]:
    """The reshapes and nodes of these kinds that lead to the value, the earliest first."""
    moves = []
    while (node := value.producer).kind in kinds or is_reshape(node):
        moves.append(node)
        value = node.operands[0]
    return moves[::-1]


def walk_of(moves: Sequence[Node]) -> Walk | None:
    """Of the last one's result over the first one's operand, if there is any."""
    walk = merged([(moves[0].operands[0].size, 1)])
    for move in moves:
        if is_reshape(move) or move.kind == "convert_element_type":
            continue
        axes, params = _by_axis(walk, move.operands[0].shape), move.params
        if axes is None:
            return None
        if move.kind == "transpose":
            axes = [axes[axis] for axis in params["permutation"]]
        elif move.kind == "rev":
            for axis in params["dimensions"]:
                axes[axis] = [(length, -step) for length, step in axes[axis]]
        elif move.kind == "tile":
            axes = [[(count, 0), *axis] for count, axis in zip(params["reps"], axes, strict=True)]
        elif is_broadcast(move):
            kept = dict(zip(params["broadcast_dimensions"], axes, strict=True))
            axes = [kept.get(axis) or [(size, 0)] for axis, size in enumerate(params["shape"])]
        else:
            return None
        walk = merged(loop for axis in axes for loop in axis)
    return walk


def merged(loops: Iterable[tuple[int, int]]) -> Walk:
    """In the fewest loops, so that equal walks compare equal."""
    walk: Walk = []
    for length, step in loops:
        if length > 1 and walk and walk[-1][1] == length * step:
            walk[-1] = (walk[-1][0] * length, step)
        elif length > 1:
            walk.append((length, step))
    return walk


def coverage_by_axis(coverage: Coverage, shape: Sequence[int]) -> list[Coverage] | None:
    """Its parts within each axis of another shape for the larger array, if they divide so."""
    # To be broadcast along an axis is to take steps of 0.
    axes = _by_axis([(size, int(has)) for size, has in coverage], shape)
    return None if axes is None else [tuple((n, step > 0) for n, step in axis) for axis in axes]


def _by_axis(walk: Walk, shape: Sequence[int]) -> list[Walk] | None:
    """The loops within each axis, unless one straddles two axes unevenly."""
    if 0 in shape:
        return None
    left, axes = walk[::-1], []
    for size in shape:
        axis: Walk = []
        while (wanted := size // math.prod(length for length, _ in axis)) > 1:
            length, step = left.pop()
            taken = min(length, wanted)
            if length % taken or wanted % taken:
                return None
            axis.append((taken, step * length // taken))
            if length > taken:
                left.append((length // taken, step))
        axes.append(axis)
    return axes
