"""Lets loops read slices, concatenations, repeats and transposes where their elements lie."""

import math
from itertools import chain, takewhile

from jax_gradops._ops.loop.code import ALL_AXES, MOST_PIECE_AXES, MOST_PIECES
from jax_gradops._program.ir.batches import depths_in, is_batch_first
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Graph, Node, Value
from jax_gradops._program.ir.patterns import Op, rewrite, rule
from jax_gradops._program.ir.strides import View, strided, views_behind, walk_behind
from jax_gradops._program.ir.views import before_reshapes, is_kernel, is_reshape, readers_of

_LOOP = "gradops_fused_loop"
# XLA copies shorter runs faster than a loop stages them.
LEAST_RUN = 16


def read_through_views(graph: Graph) -> None:
    unstored = find_unstored(graph)

    @rule(Op(_LOOP, where=lambda loop: not loop.params["loop"].pieces))
    def with_views(build: Builder, loop: Node) -> list[Value] | None:
        attributes, views, room = loop.params["loop"], [], MOST_PIECES
        count = len(loop.operands) - attributes.carried
        devices = loop.params["shards"].devices if graph.shards else 1
        for operand, axes in zip(loop.operands[:count], attributes.axes, strict=False):
            pieces = _pieces_of(before_reshapes(operand), unstored) if axes == ALL_AXES else []
            fits = len(pieces) <= room and all(_is_divided(graph, own, devices) for own in pieces)
            views.append(pieces if fits else [])
            room -= len(views[-1])
        if not any(views):
            return None
        operands = [
            own[0].source if own else v for v, own in zip(loop.operands, views, strict=False)
        ]
        operands += (piece.source for own in views for piece in own[1:])
        walks = tuple(n for own in views for piece in own for n in _numbers(piece, devices))
        viewing = attributes._replace(pieces=tuple(map(len, views)), walks=walks)
        in_place = tuple((i + len(operands) - count, own) for i, own in loop.params["in_place"])
        operands += loop.operands[count:]
        return build.changed(loop, operands, loop=viewing, in_place=in_place)

    rewrite(graph, [with_views])


def is_part_in_place(value: Value) -> bool:
    """Whether it is a result of a split that a loop could read as a view."""
    return value.producer.kind == "split" and bool(_pieces_of(value, {value}))


def is_repeat_in_place(value: Value) -> bool:
    """Whether it repeats a kernel's result, and a loop could read it as a view."""
    behind = views_behind(strided(value, [value.size], [1]))
    *copies, source = (view.source for view in behind)
    is_private = all(len(readers_of(own)) == 1 for own in copies if own.size > source.size)
    is_repeat = is_kernel(source.producer) and source.size < value.size and is_private
    pieces = _pieces_of(value, set(copies)) if is_repeat else []
    return any(before_reshapes(piece.source) is source for piece in pieces)


def find_unstored(graph: Graph) -> set[Value]:
    """The copies that nothing but loops would need."""
    unstored: set[Value] = set()
    for node in reversed(graph.nodes):
        for value in node.results:
            is_copy = value.size and (node.kind == "concatenate" or walk_behind(value))
            if is_copy and all(r.kind == _LOOP or _is_spared(r, unstored) for r in value.readers):
                unstored.add(value)
    return unstored


def _is_spared(node: Node, unstored: set[Value]) -> bool:
    return bool(node.results) and unstored.issuperset(node.results)


def _pieces_of(value: Value, unstored: set[Value]) -> list[View]:
    """Each has two axes: the lines, and the run in one. None, if it is best read as it is."""
    if value not in unstored:
        return []
    if value.producer.kind == "concatenate":
        lines = math.prod(value.shape[: value.producer.params["dimension"]])
        pieces = _parts_of(value, lines, unstored)
    else:
        flat = _unstored_behind(strided(value, [value.size], [1]), unstored)
        lined = (View(v.source, v.first, (v.axes[0][:-1], v.axes[0][-1:])) for v in flat[1:])
        pieces = list(filter(_is_piece, lined))[-1:]
    return pieces if all(map(_is_piece, pieces)) else []


def _parts_of(value: Value, lines: int, unstored: set[Value]) -> list[View]:
    pieces, pending = [], [value]
    while pending:
        part = before_reshapes(pending.pop())
        node, width = part.producer, part.size // lines
        is_joined = part in unstored and node.kind == "concatenate"
        if is_joined and math.prod(part.shape[: node.params["dimension"]]) == lines:
            pending += (own for own in reversed(node.operands) if own.size)
            continue
        found = _unstored_behind(strided(part, [lines, width], [width, 1]), unstored)
        pieces.append(next(filter(_is_piece, reversed(found)), found[0]))
    return pieces


def _unstored_behind(view: View, unstored: set[Value]) -> list[View]:
    """As far back as the first array that is in memory anyway."""
    views = list(views_behind(view))
    spared = takewhile(lambda v: v.source in unstored or is_reshape(v.source.producer), views)
    return views[: len(list(spared)) + 1]


def _is_piece(view: View) -> bool:
    lines, run = view.axes
    is_run = len(run) == 1 and run[0][0] >= LEAST_RUN and run[0][1] == 1
    return is_run and len(lines) <= MOST_PIECE_AXES


def _is_divided(graph: Graph, piece: View, devices: int) -> bool:
    """Whether each device finds its lines in its own part of the array."""
    if devices == 1:
        return not graph.shards or piece.source not in graph.analysis(depths_in)
    (size, step), *inner = piece.axes[0] or [(1, 0)]
    end = piece.first + sum((n - 1) * own for n, own in (*inner, *piece.axes[1]))
    is_even = size * step == piece.source.size and size % devices == 0 and end < step
    return is_even and is_batch_first(graph, piece.source)


def _numbers(piece: View, devices: int) -> list[int]:
    ((size, step), *inner), ((width, _),) = piece.axes[0] or [(1, 0)], piece.axes[1]
    return [piece.first, width, 1 + len(inner), size // devices, step, *chain(*inner)]
