"""Computes with NumPy the weights and indices that `jax.image.resize` makes from its sizes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jax_gradops._core.jax_internals import is_in_image_resize
from jax_gradops._program.ir.graph import Graph, Node, Value
from jax_gradops._program.ir.views import constant_of, is_broadcast, is_reshape

_MOST_ELEMENTS = 2**24
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "abs", "sin", "sign", "square")},
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative, "and": np.bitwise_and},
    **{"max": np.maximum, "min": np.minimum, "eq": np.equal, "ne": np.not_equal},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    "sinpi": lambda x: np.where(x == np.round(x), 0, np.sin(np.pi * x.astype(float))),
    "convert_element_type": np.asarray,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}


def array_of(graph: Graph, value: Value) -> np.ndarray | None:
    """None if it is not constant, or takes an operation that is not known here."""
    known = graph.memo("weights of resizes")
    if value not in known:
        array = _evaluate(graph, value)
        known[value] = None if array is None else np.asarray(array).astype(value.dtype, copy=False)
    return known[value]


def _evaluate(graph: Graph, value: Value) -> Any:
    if value.literal is not None:
        return None if value.ndim else np.asarray(value.literal, value.dtype)
    if value.size > _MOST_ELEMENTS or not (value.producer.equation and _is_known(value.producer)):
        return None
    operands = []
    for operand in value.producer.operands:
        if (array := array_of(graph, operand)) is None:
            return None
        operands.append(array)
    with np.errstate(all="ignore"):
        return _compute(value.producer, operands)


def _is_known(node: Node) -> bool:
    names = ("iota", "transpose", "reduce_sum", "div", "floor", "integer_pow", *_FUNCTIONS)
    is_known = node.primitive.name in names or is_reshape(node) or is_broadcast(node)
    # A scalar may be shared with the rest of the program.
    return is_known and (
        node.result.size == 1
        or is_in_image_resize(node.equation)
        or constant_of(node.result) is not None
    )


def _compute(node: Node, operands: list[np.ndarray]) -> Any:
    name, params, shape = node.primitive.name, node.params, node.result.shape
    if is_reshape(node):
        return operands[0].reshape(shape)
    match name:
        case "iota":
            return np.indices(shape)[params["dimension"]]
        case "broadcast_in_dim":
            new = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
            return np.broadcast_to(np.expand_dims(operands[0], new), shape)
        case "transpose":
            return operands[0].transpose(params["permutation"])
        case "reduce_sum":
            return operands[0].sum(params["axes"])
        case "integer_pow":
            return operands[0] ** params["y"]
        case "div":
            return None if node.result.dtype.kind in "iu" else operands[0] / operands[1]
        case "floor":  # Near a whole number, XLA's own rounding decides.
            (x,) = operands
            return np.floor(x) if (abs(x - np.round(x)) > 1e-6 * abs(x)).all() else None
    return _FUNCTIONS[name](*operands)
