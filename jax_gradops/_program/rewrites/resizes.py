"""Gives `jax.image.resize` and its gradient our kernel.

JAX multiplies by a dense matrix for each axis, or for "nearest" gathers and scatters.
"""

import math
from typing import NamedTuple

import numpy as np

from jax_gradops._backend.route import NATIVE_DTYPES
from jax_gradops._core.jax_internals import is_annotated, is_in_image_resize
from jax_gradops._ops.resize.primitives import resize_p
from jax_gradops._ops.resize.taps import TapOptions, Taps, picking, taps_of
from jax_gradops._program.ir.batches import is_batch_first
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Graph, Node, Value
from jax_gradops._program.ir.patterns import rewrite_nodes
from jax_gradops._program.ir.views import constant_of
from jax_gradops._program.rewrites.resize_weights import array_of
from jax_gradops._program.twins import find_split_twins

LEAST_ELEMENTS = 2**12
_MOST_AXES, _LEAST_LAST_AXIS = 3, 64


class _Resize(NamedTuple):
    x: Value
    taps: dict[int, Taps]  # by the axes of `x`
    order: list[int]  # which of those each of the result's is
    nodes: list[Node]


def take_resizes(program: Graph) -> None:
    graphs = list(program.with_bodies(Freedom.FULL))
    found = {node: own for graph in graphs for node, own in _resizes_in(graph).items()}
    while split := find_split_twins(program, {n for own in found.values() for n in own.nodes}):
        found = {node: own for node, own in found.items() if split.isdisjoint(own.nodes)}

    def as_kernel(build: Builder, last: Node) -> Value:
        _, taps, order, nodes = found[last]
        x = _image_of(build.graph, nodes[0])
        first, end = min(taps), max(taps) + 1
        axes = [
            taps.get(a) or picking(x.shape[a], np.arange(x.shape[a])) for a in range(first, end)
        ]
        options = TapOptions(None, tuple(axes))
        images, channels = math.prod(x.shape[:first]), math.prod(x.shape[end:])
        given = build.reshape(x, (1, images, *x.shape[first:end], channels))
        y = build.add(resize_p, (1, images, *options.output_size, channels), given, options=options)
        y = build.reshape(y, (*x.shape[:first], *options.output_size, *x.shape[end:]))
        return build.transpose(y, order)

    for graph in graphs:
        rewrite_nodes(graph, found, as_kernel)


def _resizes_in(graph: Graph) -> dict[Node, _Resize]:
    """By their last nodes. Those along one axis each are joined."""
    found: dict[Node, _Resize] = {}
    for node in graph.nodes:
        if (own := _along_one_axis(graph, node)) is None:
            continue
        while (move := own.x.producer).kind == "transpose":
            own = _after(_Resize(move.operands[0], {}, move.params["permutation"], [move]), own)
        earlier = found.get(own.x.producer)
        is_private = all(len(_image_of(graph, later).readers) == 1 for later in own.nodes)
        if earlier and is_private:
            both = _after(earlier, own)
            if len(both.taps) > len(earlier.taps) and max(both.taps) - min(both.taps) < _MOST_AXES:
                del found[own.x.producer]
                own = both
        found[node] = own
    return {node: own for node, own in found.items() if _gains(graph, own)}


def _after(first: _Resize, second: _Resize) -> _Resize:
    taps = first.taps | {first.order[axis]: own for axis, own in second.taps.items()}
    order = [first.order[axis] for axis in second.order]
    return _Resize(first.x, taps, order, first.nodes + second.nodes)


def _gains(graph: Graph, resize: _Resize) -> bool:
    is_divided = not graph.shards or (is_batch_first(graph, resize.x) and min(resize.taps) > 0)
    # Along the last axis the kernel takes single elements, so XLA wins on a short one.
    last = resize.x.ndim - 1
    is_slower = (
        last in resize.taps
        and resize.nodes[-1].kind == "dot_general"
        and min(resize.x.shape[last], len(resize.taps[last].starts)) < _LEAST_LAST_AXIS
    )
    is_large = max(resize.x.size, resize.nodes[-1].result.size) >= LEAST_ELEMENTS
    return is_divided and is_large and not is_slower


def _image_of(graph: Graph, node: Node) -> Value:
    if node.kind == "dot_general":
        return node.operands[array_of(graph, node.operands[1]) is None]
    return node.operands[-1 if node.kind == "scatter-add" else 0]


def _along_one_axis(graph: Graph, node: Node) -> _Resize | None:
    name, params = node.primitive.name, node.params
    is_known = node.kind in ("dot_general", "scatter-add") or name == "gather"
    if not is_known or not is_in_image_resize(node.equation) or is_annotated(node.equation):
        return None
    x, numbers = _image_of(graph, node), params["dimension_numbers"]
    side = int(name == "dot_general" and x is node.operands[1])
    table, order = array_of(graph, node.operands[1 - side]), list(range(x.ndim))
    dtypes = {x.dtype, node.result.dtype}
    if table is None or table.ndim != 2 or not x.size * node.result.size:
        return None
    if len(dtypes) > 1 or x.dtype not in NATIVE_DTYPES or node.result.ndim != x.ndim:
        return None
    if name == "dot_general":
        summed, batch = numbers
        if batch[0] or len(summed[0]) != 1:
            return None
        (axis,), matrix = summed[side], table if summed[1 - side] == (1,) else table.T
        outputs, inputs = np.nonzero(matrix)
        taps = taps_of(matrix.shape, outputs, inputs, matrix[outputs, inputs].astype(np.float64))
        order.insert(0 if side else x.ndim - 1, order.pop(axis))
        return _Resize(x, {axis: taps}, order, [node])
    # Each has the axes that are whole, that are picked from and that are indexed, and no others.
    whole, picked, indexed, *batched = numbers
    if len(picked) != 1 or picked != indexed or any(batched) or {*whole, *picked} != {*order}:
        return None
    (axis,), (source, *_) = picked, node.operands
    is_inside = table.min() >= 0 and table.max() < source.shape[axis]
    others = (x.shape[a] == node.result.shape[a] for a in whole)
    if not (is_inside and all(others)) or (name != "gather" and constant_of(source) != 0):
        return None
    taps = picking(source.shape[axis], table[:, 0])
    return _Resize(x, {axis: taps if name == "gather" else taps.transposed}, order, [node])
