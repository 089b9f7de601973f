"""Turns a product with a mask into a select wherever XLA does, so NaN and inf behind it give 0.

A mask is a bool that was converted to a float. XLA's simplifier selects if it finds the conversion
right at the product. It first moves a product of two broadcasts ahead of them, and drops `* 1`. It
does not select in bfloat16, which it has widened by then. Whether it sees through a reshape, a
slice or the like depends on what is next to that, so here those always keep a mask.
"""

import numpy as np
from jax.extend.core import primitives

from jax_gradops._program.codegen.instructions import is_elementwise
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Graph, Node, Value
from jax_gradops._program.ir.jaxprs import count_scan_operands
from jax_gradops._program.ir.patterns import Op, rule
from jax_gradops._program.ir.views import (
    constant_of,
    is_broadcast,
    is_reshape,
    long_axes,
    same_axes,
)

_TYPES = (np.float32, np.float16)
# The operand that changes nothing. It may also stand first, except in the last three.
_NEUTRAL = {"mul": 1, "add": 0, "add_any": 0, "sub": 0, "div": 1, "pow": 1}
# XLA divides by one of these, or by a broadcast, by multiplying with its reciprocal.
_INVERTED = ("sqrt", "rsqrt", "exp", "pow")
_MOVES = ("broadcast_in_dim", "transpose", "slice", "rev", "concatenate", "stack")
# How far a value is followed back to a broadcast. It keeps the pass linear.
_MOST_FOLLOWED = 200


@rule(Op("mul", "mask", "other"))
def select_for_product(build: Builder, product: Node, mask: Value, other: Value) -> Value | None:
    masks = build.graph.analysis(_find_masks)
    if mask.producer.kind == other.producer.kind == "neg":
        mask, other = mask.producer.operands[0], other.producer.operands[0]
    if mask not in masks or product.result in masks or not _axes_of(other) <= _axes_of(mask):
        return None
    return _select(build, mask, other, product.result.shape)


@rule(Op("div", "mask", "divisor"))
def select_for_quotient(build: Builder, div: Node, mask: Value, divisor: Value) -> Value | None:
    masks = build.graph.analysis(_find_masks)
    if mask not in masks or div.result in masks or not _axes_of(divisor) <= _axes_of(mask):
        return None
    if _axes_of(divisor) == _axes_of(mask) and divisor.producer.kind not in _INVERTED:
        return None
    reciprocal = build.again(div, build.constant(1, mask.dtype), divisor, shape=divisor.shape)
    return _select(build, mask, reciprocal, div.result.shape)


def _is_inner_product(dot: Node) -> bool:
    """Of two arrays of one shape. XLA writes that as a product and a sum."""
    lhs, rhs = dot.operands
    (summed, others), (batch, other_batch) = dot.params["dimension_numbers"]
    is_alike = (lhs.shape, summed, batch) == (rhs.shape, others, other_batch)
    has_no_free_axes = [*batch] == [axis for axis in range(lhs.ndim) if axis not in summed]
    return is_alike and has_no_free_axes and lhs.dtype == rhs.dtype == dot.result.dtype


@rule(Op("dot_general", where=_is_inner_product))
def select_for_inner_product(build: Builder, dot: Node) -> Value | None:
    for mask, other in (dot.operands, dot.operands[::-1]):
        if mask in build.graph.analysis(_find_masks) and _axes_of(other) <= _axes_of(mask):
            terms = _select(build, mask, other, other.shape)
            return build.sum(terms, sorted(dot.params["dimension_numbers"][0][0]))
    return None


@rule(Op("scan", where=lambda scan: not 0 < scan.params["unroll"] < scan.params["length"]))
def pass_masks_into_unrolled_scan(build: Builder, scan: Node) -> None:
    """XLA sees no loop there. So the body converts such a constant to bools and back."""
    (body,), (constants, _) = scan.bodies, count_scan_operands(scan)
    for outer, given in zip(scan.operands[:constants], body.inputs, strict=False):
        if outer in build.graph.analysis(_find_masks) and (readers := list(given.readers)):
            inner = Builder(body, scan)
            mask = inner.convert(inner.convert(given, bool), given.dtype)
            for reader in readers:
                reader.read_instead(given, mask)
            body.commit([*inner.made, *body.nodes])


RULES = (
    select_for_product,
    select_for_quotient,
    select_for_inner_product,
    pass_masks_into_unrolled_scan,
)


def _find_masks(graph: Graph) -> dict[Value, list[Value]]:
    """Each mask, with those that it was made from: none, if it was converted from bools."""
    masks: dict[Value, list[Value]] = {}
    for node in graph.nodes:
        if node.kind == "convert_element_type" and node.operands[0].dtype == bool:
            if node.result.dtype in _TYPES and constant_of(node.result) is None:
                masks[node.result] = []
        elif not masks.keys().isdisjoint(node.operands):
            parts = _parts_kept_by(node)
            if parts and all(part in masks for part in parts):
                masks[node.result] = parts
    return masks


def _parts_kept_by(node: Node) -> list[Value]:
    """The operands whose elements its result has, beside zeros."""
    kind, (first, *others) = node.kind, node.operands
    if kind in _MOVES or is_reshape(node) or (kind == "integer_pow" and node.params["y"] == 1):
        return node.operands
    if kind == "select_n" and (chosen := constant_of(first)) is not None:
        return [others[int(chosen)]]
    if kind in (*_NEUTRAL, "pad") and constant_of(others[0]) == _NEUTRAL.get(kind, 0):
        return [first]
    is_neutral_first = kind in ("mul", "add", "add_any") and constant_of(first) == _NEUTRAL[kind]
    return others if is_neutral_first else []


def _bools_of(build: Builder, mask: Value) -> Value:
    """Does to bools what was done to the masks that this one was made from."""
    parts, known = build.graph.analysis(_find_masks), build.graph.memo("bools of masks")
    pending = [mask]
    while pending:
        if missing := [part for part in parts[pending[-1]] if part not in known]:
            pending += missing
        elif (value := pending.pop()) not in known:
            bools = [known[part] for part in parts[value]] or value.producer.operands
            known[value] = _on_bools(build, value.producer, bools)
    return known[mask]


def _on_bools(build: Builder, node: Node, bools: list[Value]) -> Value:
    if is_reshape(node):
        return build.reshape(bools[0], node.result.shape)
    if node.kind in (*_MOVES, "pad"):
        fill = [build.constant(False, bool)] * (node.kind == "pad")
        return build.again(node, *bools, *fill, dtype=bool)
    return build.broadcast(bools[0], node.result.shape)


def _select(build: Builder, mask: Value, kept: Value, shape: tuple[int, ...]) -> Value:
    operands = _bools_of(build, mask), build.constant(0, kept.dtype), kept
    return build.add(primitives.select_n_p, shape, *(build.broadcast(v, shape) for v in operands))


def _axes_of(value: Value) -> set[int]:
    """Those along which it is not just broadcast."""
    return {axis for axis in long_axes(value.shape) if _varies(value, axis)}


def _varies(value: Value, axis: int) -> bool:
    pending, seen = [(value, axis)], set()
    for value, axis in pending:
        if (value, axis) in seen or not value.ndim or value.shape[axis] == 1:
            continue
        seen.add((value, axis))
        node = value.producer
        if len(seen) > _MOST_FOLLOWED:
            return True
        if is_elementwise(node):
            pending += ((operand, axis) for operand in node.operands)
        elif node.kind == "transpose":
            pending.append((node.operands[0], node.params["permutation"][axis]))
        elif is_broadcast(node):
            kept = enumerate(node.params["broadcast_dimensions"])
            pending += ((node.operands[0], own) for own, place in kept if place == axis)
        elif is_reshape(node):
            (source,) = node.operands
            places = same_axes(value.shape, source.shape)
            pending += ((source, a) for a in ([places[axis]] if places else range(source.ndim)))
        else:
            return True
    return False
