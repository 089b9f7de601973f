"""Lets loops write their results into a concatenation that must be stored, as for a layer."""

import math
from collections import defaultdict
from itertools import accumulate
from typing import Any

from jax_gradops._ops.loop.code import ALL_AXES, Attributes, Code, Op
from jax_gradops._ops.loop.primitives import fused_loop_p
from jax_gradops._program.codegen.instructions import is_elementwise
from jax_gradops._program.ir.batches import count_shards, is_batch_first
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import GIVEN, Graph, Node, Value
from jax_gradops._program.ir.views import before_reshapes, is_kernel, readers_of
from jax_gradops._program.schedule.boxes import with_box
from jax_gradops._program.schedule.through_views import LEAST_RUN, find_unstored, is_repeat_in_place

# For each of a loop's results that is a part, where it starts in the concatenation's first line.
_Starts = dict[Value, int]


def write_concatenations(graph: Graph) -> None:
    unstored = find_unstored(graph)
    stored = [n for n in graph.nodes if n.kind == "concatenate" and n.result not in unstored]
    for join in stored:
        lines = _count_lines(join)
        if lines and is_batch_first(graph, join.result) and lines % count_shards(graph) == 0:
            _write(graph, join, lines)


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


def _write(graph: Graph, join: Node, lines: int) -> None:
    """One loop after another gets the array, and fills in its parts."""
    made: dict[Node, _Starts] = defaultdict(dict)
    copied, starts = [], accumulate((part.size // lines for part in join.operands), initial=0)
    extra = 0  # A repeat has to be written somewhere, so it adds nothing to these elements.
    for part, start in zip(map(before_reshapes, join.operands), starts, strict=False):
        if _can_be_written(graph, part, join, lines):
            made[part.producer][part] = start
        elif is_kernel(part.producer) or part.producer.kind == GIVEN:
            copied.append((part, start))
            extra += part.size
        elif is_repeat_in_place(part):
            copied.append((part, start))
        else:  # XLA may compute it as it joins.
            return
    if 2 * extra > join.result.size:
        return
    build, so_far = Builder(graph, join), list[Value]()
    writers = {loop: made[loop] for loop in graph.nodes if loop in made}
    for part, start in copied:
        loop = _copy(build, part)
        writers[loop] = {loop.result: start}
    for loop, parts in writers.items():
        so_far = [_with_parts(build, loop, parts, join.result, lines, so_far)]
    join.result.replace_by(*so_far)
    for node in (join, *writers):
        node.remove()
    graph.nodes += build.made
    graph.sort()


def _can_be_written(graph: Graph, part: Value, join: Node, lines: int) -> bool:
    loop = part.producer
    if loop.primitive is not fused_loop_p or readers_of(part) != [join]:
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


def _copy(build: Builder, part: Value) -> Node:
    code = Code()
    value = code(Op.OPERAND, 0)
    loop = Attributes((1, 1, part.size), (ALL_AXES, ALL_AXES), code.integers(), (value,))
    types = (build.type(part.shape, part.dtype),)
    params = {"in_place": (), "fused": (), "types": types, "shards": build.graph.shards}
    return build.node(fused_loop_p, types, part, loop=loop, **params)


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
    others = [value for value in loop.results if value not in parts]
    numbers = (
        (len(others), parts[value], *steps) if value in parts else (others.index(value), 0, 0, 0)
        for value in loop.results
    )
    types = (*(value.type for value in others), build.type(whole.shape, whole.dtype))
    params: dict[str, Any] = {
        "loop": attributes._replace(parts=sum(numbers, ()), carried=len(so_far)),
        "in_place": ((len(loop.operands), len(others)),) * len(so_far),
        "fused": (*loop.params["fused"], "concatenate"),
        "types": types,
    }
    new = build.node(fused_loop_p, types, *loop.operands, *so_far, **{**loop.params, **params})
    new.equation, new.twins = loop.equation, loop.twins
    for old, value in zip(others, new.results, strict=False):
        old.replace_by(value)
    return new.results[-1]
