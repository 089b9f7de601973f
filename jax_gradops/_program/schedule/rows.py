"""Chains the loops that pass over the same rows, as those of a softmax or a layer norm do.

Between them stand operations on one number for each row, which become loops of the chain too.
"""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from jax_gradops._ops.chain.primitives import MOST_LINKS
from jax_gradops._ops.loop.code import MOST_RESULTS, ROWS, Attributes, Code, Op
from jax_gradops._ops.loop.primitives import fused_loop_p
from jax_gradops._program.codegen import instructions
from jax_gradops._program.codegen.box import Sizes
from jax_gradops._program.ir.batches import count_shards, is_batch_first
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Graph, Node, Value
from jax_gradops._program.ir.views import (
    before_aliases,
    before_reshapes,
    constant_of,
    is_reshape,
    is_widening,
    readers_of,
)
from jax_gradops._program.schedule import cost
from jax_gradops._program.schedule.boxes import BY_ROW, with_box
from jax_gradops._program.schedule.buffers import donors_by_value
from jax_gradops._program.schedule.emit_chain import emit_chain
from jax_gradops._program.schedule.streaming import bytes_of, xla_may_cancel

# On each device. A band is some rows, and many cores need many bands.
LEAST_ROWS = 64
_MOST_SEARCHED = 256


def chain_rows(graph: Graph) -> None:
    for first in [node for node in graph.nodes if _starts_a_chain(graph, node)]:
        if first.is_removed:
            continue
        planes, rows, columns = first.params["loop"].sizes
        nodes = _passes_from(graph, first, planes * rows, columns)
        groups = _grouped(nodes)
        fits = 1 < len(groups) <= MOST_LINKS and all(len(own) <= MOST_RESULTS for own in groups)
        whole = (v for node in nodes for v in node.results if v.size == planes * rows * columns)
        written = [value for value in whole if not set(readers_of(value)) <= set(nodes)]
        # Loops that stay apart can write a second array in place, which gains as much.
        if fits and len(written) <= 1 and not _overwrites_a_donor(graph, nodes, written):
            emit_chain(graph, [_link(graph, own, planes * rows) for own in groups])
            graph.sort()


def _overwrites_a_donor(graph: Graph, nodes: list[Node], written: list[Value]) -> bool:
    """A chain reads it reshaped, so XLA would copy it first."""
    read = {before_aliases(value) for node in nodes for value in node.operands}
    return any(graph.analysis(donors_by_value).get(value) in read for value in written)


def _starts_a_chain(graph: Graph, loop: Node) -> bool:
    if loop.primitive is not fused_loop_p:
        return False
    planes, rows, columns = loop.params["loop"].sizes
    rows, devices = planes * rows, count_shards(graph)
    if rows < LEAST_ROWS * devices or rows % devices or columns == 1:
        return False
    attributes, largest = _in_rows(graph, loop, rows), max(map(bytes_of, loop.operands), default=0)
    has_row_sum = attributes is not None and BY_ROW in attributes.axes[len(loop.operands) :]
    return has_row_sum and cost.chain_gain(largest, 0) > 0


def _in_rows(graph: Graph, loop: Node, rows: int) -> Attributes | None:
    """With each device's rows as a plane. None unless it is a loop that can be cut into bands."""
    if loop.primitive is not fused_loop_p or loop.params["shards"] != graph.shards:
        return None
    columns, devices = math.prod(loop.params["loop"].sizes) // rows, count_shards(graph)
    attributes = with_box(loop, (devices, rows // devices, columns))
    # Each band would count its random bits from zero.
    if attributes is None or "random_bits" in loop.params["fused"]:
        return None
    for place, result in enumerate(loop.results):
        # Bands add up their sums, in float32.
        can_be_added = result.dtype == np.float32 and place not in attributes.maxima
        if not (attributes.axes[len(loop.operands) + place] & ROWS or can_be_added):
            return None
    return attributes


def _passes_from(graph: Graph, first: Node, rows: int, columns: int) -> list[Node]:
    """The loops that wait for no sum over all rows, and what stands between them."""
    start = graph.nodes.index(first)
    # What is known band by band; what only once all bands have run; and the arrays in the cache.
    made, late, cached = set[Value](), set[Value](), set[Value]()
    found, needed = list[Node](), set[Node]()
    for node in graph.nodes[start : start + _MOST_SEARCHED]:
        reads = set(map(before_reshapes, node.awaited))
        if is_reshape(node) or (found and reads.isdisjoint(made) and reads.isdisjoint(late)):
            continue
        loop = _in_rows(graph, node, rows)
        whole = {value for value in (*reads, *node.results) if value.size == rows * columns}
        if loop and loop.sizes[2] == columns:
            fits = not found or not cached.isdisjoint(whole)
        else:
            fits = loop.sizes[2] == 1 if loop else _is_by_row(graph, node, rows)
        pairs = zip(node.operands, loop.axes if loop else (), strict=False)
        uncut = (before_reshapes(value) for value, axes in pairs if not axes & ROWS)
        if not (fits and reads.isdisjoint(late) and made.isdisjoint(uncut)):
            late.update(node.results)
            continue
        found.append(node)
        needed.update([node] if whole else [])
        cached |= whole
        for place, result in enumerate(node.results, len(node.operands)):
            (late if loop and not loop.axes[place] & ROWS else made).add(result)
    for node in (own for own in reversed(found) if own in needed):
        needed.update(before_reshapes(value).producer for value in node.operands)
    return [node for node in found if node in needed]


def _is_by_row(graph: Graph, node: Node, rows: int) -> bool:
    """Whether it is XLA's, on a number for each row, and a loop would give the same."""
    if not instructions.is_elementwise(node) or node.twins or xla_may_cancel(node):
        return False
    # XLA does not round what it widens at once.
    is_unrounded = is_widening(node) and instructions.is_elementwise(node.operands[0].producer)
    fits = node.result.size == rows and all(value.size in (1, rows) for value in node.operands)
    return fits and not is_unrounded and is_batch_first(graph, node.result)


def _grouped(nodes: Sequence[Node]) -> list[list[Node]]:
    """Each loop alone, and XLA's neighbouring nodes together."""
    groups = groupby(nodes, lambda node: node if node.primitive is fused_loop_p else None)
    return [list(own) for _, own in groups]


def _link(graph: Graph, nodes: list[Node], rows: int) -> Node:
    """Puts a loop with the chain's rows in their place."""
    build, devices = Builder(graph, nodes[0]), count_shards(graph)
    if attributes := _in_rows(graph, nodes[0], rows):
        operands, results, fused = nodes[0].operands, nodes[0].results, nodes[0].params["fused"]
    else:
        operands, results, attributes = _as_loop(nodes, (devices, rows // devices, 1))
        fused = tuple(node.primitive.name for node in nodes)
    link = build.loop(attributes, (value.type for value in results), operands, fused=fused)
    build.replace(nodes, results, link.results)
    return link


def _as_loop(nodes: list[Node], box: Sizes) -> tuple[list[Value], list[Value], Attributes]:
    """Its operands, its results, and its code."""
    code, places = Code(), dict[Value, int]()
    for node in nodes:
        reads = list(map(before_reshapes, node.operands))
        for value in (own for own in reads if own not in places):
            if (constant := constant_of(value)) is not None:
                places[value] = code(Op.CONSTANT, instructions.bits_of(constant))
            else:
                places[value] = code.read(value)
        inputs = [places[value] for value in reads]
        places[node.result] = instructions.write(code, node, inputs, node.result.dtype)
    results = [node.result for node in nodes if not set(readers_of(node.result)) <= set(nodes)]
    values = tuple(places[value] for value in results)
    axes = tuple(BY_ROW * (value.size > 1) for value in (*code.operands, *results))
    return code.operands, results, Attributes(box, axes, code.integers(), values)
