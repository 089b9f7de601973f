"""Moves transposes past elementwise operations and sums, so that those that cancel meet.

`vmap` leaves many such pairs, for which XLA needs no copy, but a fused loop would.
"""

import numpy as np
from jax.extend.core import primitives

from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, rewrite
from jax_gradops._program.loops.operations import is_elementwise
from jax_gradops._program.views import is_broadcast, is_reshape, same_axes

Order = tuple[int, ...]


def cancel_transposes(graph: Graph) -> Graph:
    if not any(equation.primitive is primitives.transpose_p for equation in graph.equations):
        return graph
    return rewrite(graph, _move)


def _move(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
    if equation.primitive is primitives.transpose_p:
        # Random keys are not plain arrays.
        if not isinstance(equation.outvars[0].aval.dtype, np.dtype):
            return None
        return [_transposed(editor, equation.invars[0], equation.params["permutation"])]
    inner = [editor.producer(value, primitives.transpose_p) for value in equation.invars]
    if not any(own and isinstance(own.outvars[0].aval.dtype, np.dtype) for own in inner):
        return None
    if inner[0] and is_reshape(equation):
        return _past_reshape(editor, equation, inner[0])
    if inner[0] and equation.primitive is primitives.reduce_sum_p:
        return _past_sum(editor, equation, inner[0])
    return _past_elementwise(editor, equation, inner) if is_elementwise(equation) else None


def _inverse(order: Order) -> Order:
    return tuple(np.argsort(order).tolist())


def _transposed(editor: Editor, value: Value, order: Order) -> Value:
    """The transpose, merged with one that made `value`, or done before a broadcast that did."""
    if not value.aval.ndim:
        return value
    inner = editor.producer(value)
    if inner and inner.primitive is primitives.transpose_p:
        return editor.transpose(inner.invars[0], (inner.params["permutation"][a] for a in order))
    if inner and is_broadcast(inner) and not is_reshape(inner):
        places = [order.index(axis) for axis in inner.params["broadcast_dimensions"]]
        small = editor.transpose(inner.invars[0], np.argsort(places))
        return editor.broadcast(small, [value.aval.shape[a] for a in order], sorted(places))
    return editor.transpose(value, order)


def _past_reshape(editor: Editor, equation: JaxprEqn, inner: JaxprEqn) -> list[Value] | None:
    shape = equation.outvars[0].aval.shape
    places = same_axes(equation.invars[0].aval.shape, shape)
    if places is None:
        return None
    # The result's axes, in the order in which they lie in the transpose's operand.
    lying = [places[axis] for axis in _inverse(inner.params["permutation"]) if axis in places]
    order = (*(axis for axis in range(len(shape)) if axis not in lying), *lying)
    source = editor.reshape(inner.invars[0], [shape[axis] for axis in order])
    return [editor.transpose(source, _inverse(order))]


def _past_sum(editor: Editor, equation: JaxprEqn, inner: JaxprEqn) -> list[Value]:
    order, axes = inner.params["permutation"], equation.params["axes"]
    total = editor.sum(inner.invars[0], sorted(order[axis] for axis in axes))
    kept = [source for axis, source in enumerate(order) if axis not in axes]
    return [editor.transpose(total, map(sorted(kept).index, kept))]


def _past_elementwise(
    editor: Editor, equation: JaxprEqn, inner: list[JaxprEqn | None]
) -> list[Value] | None:
    result = equation.outvars[0].aval
    whole = [
        transpose
        for value, transpose in zip(equation.invars, inner, strict=True)
        if _own_size(editor, value) == result.size
    ]
    orders = [transpose.params["permutation"] for transpose in whole if transpose]
    if not orders or len(orders) < len(whole):
        return None
    if len({tuple(a for a in _inverse(order) if result.shape[a] != 1) for order in orders}) > 1:
        return None
    undo = _inverse(orders[0])
    operands = [_transposed(editor, value, undo) for value in equation.invars]
    moved = editor.new_value([result.shape[axis] for axis in undo], result.dtype)
    editor.keep(equation.replace(operands, [moved]))
    return [editor.transpose(moved, orders[0])]


def _own_size(editor: Editor, value: Value) -> int:
    """Before any broadcast."""
    inner = editor.producer(value)
    return inner.invars[0].aval.size if inner and is_broadcast(inner) else value.aval.size
