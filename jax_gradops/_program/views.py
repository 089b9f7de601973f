"""Sees through equations that compute nothing: reshapes in all their forms, and constants."""

import math
from collections.abc import Iterable
from itertools import groupby, pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, primitives

from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, is_ordinary

# How an array is repeated to, or summed from, a larger one: the larger one's axes, outermost first,
# each with whether the array has it. Neighbours that agree are merged, so a reshape keeps it.
Pattern = tuple[tuple[int, bool], ...]

_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "slice"}
# Not `pvary`: an equation's operands must go on varying along the same axes of a `shard_map`.
_COPIES = {"copy", "name", "stop_gradient", "convert_element_type"}


def is_reshape(equation: JaxprEqn) -> bool:
    """Whether its result has the elements of its operand, in their order."""
    name, params = equation.primitive.name, equation.params
    if not (name in _RESHAPES or name in _COPIES) or not is_ordinary(equation):
        return False
    operand, result = equation.invars[0].aval, equation.outvars[0].aval
    if (operand.size, operand.dtype) != (result.size, result.dtype):
        return False
    if name == "reshape":
        return params["dimensions"] is None
    return name != "broadcast_in_dim" or is_broadcast(equation)


def is_broadcast(equation: JaxprEqn) -> bool:
    """Whether it repeats its operand without transposing it."""
    if equation.primitive is not primitives.broadcast_in_dim_p or not is_ordinary(equation):
        return False
    axes = list(equation.params["broadcast_dimensions"])
    return axes == sorted(axes)


def is_widening(equation: JaxprEqn) -> bool:
    """Whether it takes bfloat16 to float32. XLA does not round a result that it widens so."""
    if equation.primitive is not primitives.convert_element_type_p or not is_ordinary(equation):
        return False
    types = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    return types == (jnp.bfloat16, jnp.float32)


def is_square(equation: JaxprEqn) -> bool:
    name, operands = equation.primitive.name, equation.invars
    is_product = name == "mul" and operands[0] is operands[1]
    return is_product or name == "square" or (name == "integer_pow" and equation.params["y"] == 2)


def before_reshapes(editor: Editor, value: Value) -> Value:
    while (equation := editor.producer(value)) and is_reshape(equation):
        value = equation.invars[0]
    return value


def sole_source(editor: Editor, graph: Graph, value: Value) -> Value | None:
    """The value before any reshape, unless something else reads it too."""
    while (equation := editor.producer(value)) and len(graph.readers.get(value, ())) == 1:
        if not is_reshape(equation):
            return value
        value = equation.invars[0]
    return None


def pattern_of(axes: Iterable[tuple[int, bool]]) -> Pattern:
    longer = ((size, has) for size, has in axes if size != 1)
    runs = groupby(longer, key=lambda axis: axis[1])
    return tuple((math.prod(size for size, _ in run), has) for has, run in runs)


def before_broadcast(
    editor: Editor, value: Value, shape: tuple[int, ...]
) -> tuple[Value, Pattern | None]:
    """For an operand of an elementwise equation of `shape`. None if it is not repeated."""
    source, own = before_reshapes(editor, value), value.aval.shape or (1,) * len(shape)
    if own == shape:
        inner = editor.producer(source)
        if not (inner and is_broadcast(inner)):
            return source, None
        (small,), shape = inner.invars, inner.params["shape"]
        sizes = dict(zip(inner.params["broadcast_dimensions"], small.aval.shape, strict=True))
        source, own = (
            before_reshapes(editor, small),
            tuple(sizes.get(a, 1) for a in range(len(shape))),
        )
    return source, pattern_of((size, size == had) for size, had in zip(shape, own, strict=True))


def long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def same_axes(source: tuple[int, ...], target: tuple[int, ...]) -> dict[int, int] | None:
    """Where each longer axis goes, in a reshape that only adds and drops axes of size 1."""
    before, after = long_axes(source), long_axes(target)
    if [source[axis] for axis in before] != [target[axis] for axis in after]:
        return None
    return dict(zip(before, after, strict=True))


def constant_of(editor: Editor, value: Value) -> Any:
    """The NumPy scalar that every element equals, or None if that is not plain to see."""
    dtypes = [value.aval.dtype]
    while equation := editor.producer(value):
        if equation.primitive.name not in {*_COPIES, "pvary"} and not (
            is_broadcast(equation) or is_reshape(equation)
        ):
            return None
        value = equation.invars[0]
        dtypes.append(value.aval.dtype)
    if not isinstance(value, Literal) or np.ndim(value.val):
        return None
    # NumPy and XLA disagree on floats that no integer can hold.
    if not all(isinstance(dtype, np.dtype) for dtype in dtypes) or any(
        after.kind in "iu" and before.kind not in "iub" for after, before in pairwise(dtypes)
    ):
        return None
    constant = np.asarray(value.val)
    with np.errstate(over="ignore"):
        for dtype in reversed(dtypes):
            constant = constant.astype(dtype)
    return constant[()]
