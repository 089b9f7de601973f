"""Moves transposes past elementwise operations and sums, so that those that cancel meet.

`vmap` leaves many such pairs, for which XLA needs no copy, but a fused loop would.
"""

from collections.abc import Sequence

import numpy as np

from jax_gradops._program.codegen.instructions import ELEMENTWISE, is_elementwise
from jax_gradops._program.ir.builder import Builder, is_in_order
from jax_gradops._program.ir.graph import Node, Value
from jax_gradops._program.ir.patterns import Op, rule
from jax_gradops._program.ir.views import RESHAPES, is_broadcast, is_reshape, same_axes

_TRANSPOSED = Op("transpose", "x", name="inner")


def _order(transpose: Node) -> Sequence[int]:
    return transpose.params["permutation"]


def _inverse(order: Sequence[int]) -> list[int]:
    return np.argsort(order).tolist()


@rule(Op("transpose", _TRANSPOSED))
def merge(build: Builder, outer: Node, inner: Node, x: Value) -> Value:
    return build.transpose(x, (_order(inner)[axis] for axis in _order(outer)))


@rule(Op("transpose", Op("broadcast_in_dim", "x", where=is_broadcast, name="inner")))
def ahead_of_broadcast(build: Builder, transpose: Node, inner: Node, x: Value) -> Value | None:
    if is_reshape(inner):
        return None
    places = [_order(transpose).index(axis) for axis in inner.params["broadcast_dimensions"]]
    ordered = build.transpose(x, np.argsort(places))
    return build.broadcast(ordered, transpose.result.shape, sorted(places))


@rule(Op("transpose", Op("dot_general", "a", "b", name="product")))
def into_product(
    build: Builder, transpose: Node, product: Node, a: Value, b: Value
) -> Value | None:
    """As JAX writes a dense layer's gradient. XLA would swap the factors too."""
    summed, batch = product.params["dimension_numbers"]
    is_plain = a.ndim == b.ndim == product.result.ndim == 2 and not batch[0]
    is_private = len(product.result.readers) == 1
    if not (is_plain and is_private) or _order(transpose) != (1, 0) or product.twins:
        return None
    precision = product.params["precision"] and product.params["precision"][::-1]
    params = {"dimension_numbers": (summed[::-1], batch), "precision": precision}
    return build.again(product, b, a, shape=transpose.result.shape, **params)


@rule(Op("transpose", "x"))
def as_reshape(build: Builder, transpose: Node, x: Value) -> Value | None:
    return x if is_in_order(x.shape, _order(transpose)) else None


@rule(Op(RESHAPES, _TRANSPOSED, where=is_reshape))
def past_reshape(build: Builder, reshape: Node, inner: Node, x: Value) -> Value | None:
    shape = reshape.result.shape
    if (places := same_axes(inner.result.shape, shape)) is None:
        return None
    # The result's axes, in the order in which they lie in `x`.
    lying = [places[axis] for axis in _inverse(_order(inner)) if axis in places]
    order = [*(axis for axis in range(len(shape)) if axis not in lying), *lying]
    return build.transpose(build.reshape(x, [shape[axis] for axis in order]), _inverse(order))


@rule(Op("reduce_sum", _TRANSPOSED))
def past_sum(build: Builder, total: Node, inner: Node, x: Value) -> Value:
    order, axes = _order(inner), total.params["axes"]
    kept = [source for axis, source in enumerate(order) if axis not in axes]
    sums = build.sum(x, sorted(order[axis] for axis in axes))
    return build.transpose(sums, map(sorted(kept).index, kept))


@rule(
    Op(ELEMENTWISE, where=lambda node: any(v.producer.kind == "transpose" for v in node.operands))
)
def past_elementwise(build: Builder, node: Node) -> Value | None:
    """If all of its whole operands are transposed alike. The other rules then cancel those."""
    shape, whole = node.result.shape, []
    for value in node.operands:
        source = value.producer.operands[0] if is_broadcast(value.producer) else value
        if source.size == node.result.size:
            whole.append(value.producer)
    if not is_elementwise(node) or any(maker.kind != "transpose" for maker in whole):
        return None
    if len({tuple(a for a in _inverse(_order(m)) if shape[a] != 1) for m in whole}) != 1:
        return None
    undo = _inverse(_order(whole[0]))
    operands = [build.transpose(value, undo) if value.ndim else value for value in node.operands]
    moved = build.again(node, *operands, shape=[shape[axis] for axis in undo])
    return build.transpose(moved, _order(whole[0]))


RULES = (
    merge,
    ahead_of_broadcast,
    into_product,
    as_reshape,
    past_reshape,
    past_sum,
    past_elementwise,
)
