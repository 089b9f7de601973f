"""Lets loops write their results into a concatenation that must be stored, as for a layer."""

import math
from collections import defaultdict
from itertools import accumulate

from jax_gradops._ops.loop.code import ALL_AXES, MOST_RESULTS, Attributes
from jax_gradops._ops.loop.primitives import fused_loop_p
from jax_gradops._program.codegen.instructions import is_elementwise
from jax_gradops._program.ir.batches import count_shards, is_batch_first
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import GIVEN, Graph, Node, Value
from jax_gradops._program.ir.views import before_reshapes, is_kernel, readers_of
from jax_gradops._program.schedule.boxes import copying_loop, with_box
from jax_gradops._program.schedule.streaming import Streaming, bytes_of
from jax_gradops._program.schedule.through_views import LEAST_RUN, find_unstored, is_repeat_in_place

# For each of a loop's results that is a part, where it starts in the concatenation's first line.
_Starts = dict[Value, int]


def write_concatenations(graph: Graph) -> None:
    unstored = find_unstored(graph)
    stored = [n for n in graph.nodes if n.kind == "concatenate" and n.result not in unstored]
    room = graph.analysis(Streaming).allowance if stored else 0
    for join in stored:
        lines = _count_lines(join)
        if lines and is_batch_first(graph, join.result) and lines % count_shards(graph) == 0:
            room -= _write(graph, join, lines, room)


def is_part(value: Value) -> bool:
    """Whether it is only needed for a concatenation, all of whose parts loops could write."""
    join, *others = readers_of(value) or [value.producer]
    if others or join.kind != "concatenate" or not _count_lines(join):
        return False
    makers = (before_reshapes(part).producer for part in join.operands)
    return all(is_elementwise(own) or is_kernel(own) for own in makers)


def _count_lines(join: Node) -> int:
    """Each has a run from every part. Zero if one of those is too short for a loop."""
    lines = math.prod(join.result.shape[: join.params["dimension"]])
    return lines * all(part.size >= LEAST_RUN * lines for part in join.operands)


def _write(graph: Graph, join: Node, lines: int, room: float) -> int:
    """One loop after another gets the array, and fills in its parts.

    A part that others read too, such as a U-Net's skip, is written twice. The whole array must then
    exist that early, so `room` limits its bytes. Returns how many of those it has taken.
    """
    may_share = bytes_of(join.result) <= room
    made: dict[Node, _Starts] = defaultdict(dict)
    copied, starts = [], accumulate((part.size // lines for part in join.operands), initial=0)
    extra = 0  # A repeat has to be written somewhere, so it adds nothing to these elements.
    for part, start in zip(map(before_reshapes, join.operands), starts, strict=False):
        if _can_be_written(graph, part, join, lines) and (may_share or not _is_shared(part)):
            made[part.producer][part] = start
        elif is_kernel(part.producer) or part.producer.kind == GIVEN:
            copied.append((part, start))
            extra += part.size
        elif is_repeat_in_place(part):
            copied.append((part, start))
        else:  # XLA may compute it as it joins.
            return 0
    if 2 * extra > join.result.size:
        return 0
    taken = bytes_of(join.result) * any(_is_shared(part) for own in made.values() for part in own)
    build, so_far = Builder(graph, join), list[Value]()
    writers = {loop: made[loop] for loop in graph.nodes if loop in made}
    for part, start in copied:
        loop = copying_loop(build, part, (1, 1, part.size), part.dtype)
        writers[loop] = {loop.result: start}
    for loop, parts in writers.items():
        so_far = [_with_parts(build, loop, parts, join.result, lines, so_far)]
    build.replace([join, *writers], join.results, so_far)
    graph.sort()
    return taken


def _is_shared(part: Value) -> bool:
    return len(readers_of(part)) > 1


def _can_be_written(graph: Graph, part: Value, join: Node, lines: int) -> bool:
    loop = part.producer
    joins = [reader for reader in readers_of(part) if reader.kind == "concatenate"]
    if loop.primitive is not fused_loop_p or joins != [join]:
        return False
    if len(loop.results) + sum(map(_is_shared, loop.results)) > MOST_RESULTS and _is_shared(part):
        return False
    attributes = loop.params["loop"]
    is_whole = part.size == math.prod(attributes.sizes) and not attributes.parts
    is_divided_alike = loop.params["shards"] == graph.shards
    return is_whole and is_divided_alike and bool(_boxed(loop, part.size // lines))


def _boxed(loop: Node, width: int) -> Attributes | None:
    """With a box whose rows or planes are a part's lines."""
    attributes = loop.params["loop"]
    planes, rows, columns = attributes.sizes
    elements = planes * rows * columns
    if columns >= LEAST_RUN and width in (columns, rows * columns, elements):
        return attributes
    columns = columns if columns >= LEAST_RUN and width % columns == 0 else width
    sizes = elements // width, width // columns, columns
    return with_box(loop, sizes if width > columns else (1, sizes[0], columns))


def _with_parts(
    build: Builder, loop: Node, parts: _Starts, whole: Value, lines: int, so_far: list[Value]
) -> Value:
    """Makes the loop anew, with the concatenation as its last result, which this returns."""
    width, line = next(iter(parts)).size // lines, whole.size // lines
    attributes = _boxed(loop, width)
    assert attributes is not None
    _, rows, columns = attributes.sizes
    if width == columns:
        steps = line, rows * line
    else:
        steps = columns, line if width == rows * columns else rows * columns
    others = [value for value in loop.results if value not in parts or _is_shared(value)]
    twice = [value for value in others if value in parts]
    numbers = [
        (others.index(value), 0, 0, 0) if value in others else (len(others), parts[value], *steps)
        for value in loop.results
    ] + [(len(others), parts[value], *steps) for value in twice]
    again = tuple(attributes.result_values[loop.results.index(value)] for value in twice)
    attributes = attributes._replace(
        result_values=attributes.result_values + again,
        axes=attributes.axes + (ALL_AXES,) * len(twice),
        parts=sum(numbers, ()),
        carried=len(so_far),
    )
    *made, joined = build.changed(
        loop,
        [*loop.operands, *so_far],
        loop=attributes,
        in_place=((len(loop.operands), len(others)),) * len(so_far),
        fused=(*loop.params["fused"], "concatenate"),
        types=(*(value.type for value in others), build.type(whole.shape, whole.dtype)),
    )
    for old, new in zip(others, made, strict=True):
        old.replace_by(new)
    return joined
