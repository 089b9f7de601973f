"""Sees through nodes that compute nothing: reshapes in any form, broadcasts and constants."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives

from jax_gradops._backend import route
from jax_gradops._program.ir.graph import Node, Value

# How an array is broadcast to, or summed from, a larger one: the larger one's axes, outermost
# first, each with whether the array has it. Neighbours that agree are merged, so reshapes keep it.
Coverage = tuple[tuple[int, bool], ...]

# Not `pvary`: a node's operands must go on varying along the same axes of a `shard_map`.
_COPIES = "copy name stop_gradient convert_element_type"
# The kinds of node that may be reshapes.
RESHAPES = f"reshape squeeze broadcast_in_dim reduce_sum slice {_COPIES}"
_RESHAPES, _KEEPING_CONSTANTS = frozenset(RESHAPES.split()), frozenset([*_COPIES.split(), "pvary"])
_JOINED = ("gradops_fused_loop", "gradops_chain", "gradops_product_chain")


def is_kernel(node: Node) -> bool:
    """Whether it calls one of ours."""
    return node.primitive in route.SPECS or node.kind in _JOINED


def is_reshape(node: Node) -> bool:
    """Whether its result has the elements of its operand, in their order."""
    if node.kind not in _RESHAPES:
        return False
    operand, result = node.operands[0], node.result
    if (operand.size, operand.dtype) != (result.size, result.dtype):
        return False
    if node.kind == "reshape":
        return node.params["dimensions"] is None
    return node.kind != "broadcast_in_dim" or is_broadcast(node)


def is_broadcast(node: Node) -> bool:
    """Whether it broadcasts its operand without transposing it."""
    if node.kind != "broadcast_in_dim":
        return False
    axes = list(node.params["broadcast_dimensions"])
    return axes == sorted(axes)


def is_widening(node: Node) -> bool:
    """Whether it takes bfloat16 to float32. XLA does not round a result that it widens so."""
    is_to_float32 = node.kind == "convert_element_type" and node.result.dtype == "float32"
    return is_to_float32 and node.operands[0].dtype == jnp.bfloat16


def is_square(node: Node) -> bool:
    if node.kind == "mul":
        return node.operands[0] is node.operands[1]
    return node.kind == "square" or (node.kind == "integer_pow" and node.params["y"] == 2)


def before_reshapes(value: Value) -> Value:
    while is_reshape(value.producer):
        value = value.producer.operands[0]
    return value


def is_alias(node: Node) -> bool:
    """Whether XLA gives its result the operand's buffer. Explicit meshes add opaque copies."""
    return is_reshape(node) or node.primitive is primitives.copy_p


def before_aliases(value: Value) -> Value:
    while is_alias(value.producer):
        value = value.producer.operands[0]
    return value


def readers_of(value: Value) -> list[Node]:
    """Those that read it under any shape, other than the reshapes themselves."""
    readers = list(value.readers)
    for reader in readers:
        if is_reshape(reader):
            readers += reader.result.readers
    return [reader for reader in readers if not is_reshape(reader)]


def coverage_of(axes: Iterable[tuple[int, bool]]) -> Coverage:
    runs = groupby((axis for axis in axes if axis[0] != 1), key=lambda axis: axis[1])
    return tuple((math.prod(size for size, _ in run), has) for has, run in runs)


def coverage_of_sum(total: Node) -> Coverage:
    sizes = enumerate(total.operands[0].shape)
    return coverage_of((size, axis not in total.params["axes"]) for axis, size in sizes)


def before_broadcast(value: Value, shape: tuple[int, ...]) -> tuple[Value, Coverage | None]:
    """For an operand of an elementwise node of this shape. None if it is not broadcast."""
    source, own = before_reshapes(value), value.shape or (1,) * len(shape)
    if own == shape:
        if not is_broadcast(broadcast := source.producer):
            return source, None
        (small,), shape = broadcast.operands, source.shape
        sizes = dict(zip(broadcast.params["broadcast_dimensions"], small.shape, strict=True))
        source, own = before_reshapes(small), tuple(sizes.get(a, 1) for a in range(len(shape)))
    return source, coverage_of((size, size == had) for size, had in zip(shape, own, strict=True))


def long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def same_axes(source: Sequence[int], target: Sequence[int]) -> dict[int, int] | None:
    """Where each long axis goes, in a reshape that only adds and drops axes of size 1."""
    before, after = long_axes(source), long_axes(target)
    if [source[axis] for axis in before] != [target[axis] for axis in after]:
        return None
    return dict(zip(before, after, strict=True))


def free_axes(product: Node, side: int) -> list[int]:
    """Those of one factor of a `dot_general` that the other lacks."""
    summed, batch = product.params["dimension_numbers"]
    return [a for a in range(product.operands[side].ndim) if a not in (*summed[side], *batch[side])]


def result_axes(product: Node) -> list[dict[int, int]]:
    """For each axis of its result, which axis that is in the first factor and in the second."""
    _, batch = product.params["dimension_numbers"]
    shared = [dict(enumerate(pair)) for pair in zip(*batch, strict=True)]
    return shared + [{side: axis} for side in (0, 1) for axis in free_axes(product, side)]


def constant_of(value: Value) -> Any:
    """The NumPy scalar that every element equals, or None if that is not plain to see."""
    dtypes = [value.dtype]
    node = value.producer
    while node.kind in _KEEPING_CONSTANTS or is_broadcast(node) or is_reshape(node):
        value = node.operands[0]
        node = value.producer
        dtypes.append(value.dtype)
    if value.literal is None or value.ndim or not all(isinstance(d, np.dtype) for d in dtypes):
        return None
    # NumPy and XLA disagree on floats that no integer can hold.
    if any(after.kind in "iu" and before.kind not in "iub" for after, before in pairwise(dtypes)):
        return None
    constant = np.asarray(value.literal)
    with np.errstate(over="ignore"):
        for dtype in reversed(dtypes):
            constant = constant.astype(dtype)
    return constant[()]
