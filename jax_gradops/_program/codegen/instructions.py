"""The elementwise primitives that a loop can run, each in terms of its instructions."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_gradops._ops.loop.code import Code, Op
from jax_gradops._program.ir.graph import Node

_BOOL, _INT32, _FLOAT32 = map(np.dtype, (bool, np.int32, np.float32))
_ROUNDINGS = {
    np.dtype(jnp.bfloat16): Op.ROUND_TO_BFLOAT16,
    np.dtype("float16"): Op.ROUND_TO_FLOAT16,
}
FLOATS = frozenset({_FLOAT32, *_ROUNDINGS})
_LARGEST_POWER = 16
_MOST_COEFFICIENTS = 16

# From the code, the node and the values of its operands, the value of its result.
_Write = Callable[..., int]


def _single(operation: int) -> _Write:
    return lambda code, node, *values: code(operation, *values)


def _swapped(operation: int) -> _Write:
    return lambda code, node, x, y: code(operation, y, x)


def _same_bits(code: Code, node: Node, x: int) -> int:
    return x


def _reciprocal(code: Code, x: int) -> int:
    return code(Op.DIVIDE, code.number(1), x)


def _power(code: Code, node: Node, x: int) -> int:
    exponent, factors = node.params["y"], []
    for bit in reversed(f"{abs(exponent):b}"):
        factors += [x] * int(bit)
        x = code(Op.MULTIPLY, x, x)
    power = reduce(partial(code, Op.MULTIPLY), factors) if factors else code.number(1)
    return power if exponent >= 0 else _reciprocal(code, power)


def _polynomial(code: Code, node: Node, x: int, *coefficients: int) -> int:
    return reduce(lambda y, c: code(Op.ADD, code(Op.MULTIPLY, y, x), c), reversed(coefficients))


def _one_minus_square(code: Code, node: Node, x: int) -> int:
    one = code.number(1)
    return code(Op.MULTIPLY, code(Op.ADD, one, x), code(Op.SUBTRACT, one, x))


def _multiply_add(code: Code, node: Node, a: int, b: int, c: int) -> int:
    return code(Op.ADD, code(Op.MULTIPLY, a, b), c)


def _sign(code: Code, node: Node, x: int) -> int:
    """Zeros and NaN stay as they are."""
    zero = code.number(0)
    at_most_one = code(Op.SELECT, code(Op.LESS, zero, x), x, code.number(1))
    return code(Op.SELECT, code(Op.LESS, x, zero), at_most_one, code.number(-1))


def _convert(code: Code, node: Node, x: int) -> int:
    source, target = node.operands[0].dtype, node.result.dtype
    if source == _BOOL:
        return code(Op.AND, x, code.number(1))
    return code(Op.NOT, code(Op.EQUAL, x, code.number(0))) if target == _BOOL else x


# Those that take many times as long as a product.
FUNCTIONS = {
    "exp": Op.EXP,
    "expm1": Op.EXPM1,
    "log": Op.LOG,
    "log1p": Op.LOG1P,
    "logistic": Op.LOGISTIC,
    "tanh": Op.TANH,
    "erf": Op.ERF,
    "erfc": Op.ERFC,
}
# Of floats, with a result that a half type must round.
_ARITHMETIC: dict[str, _Write] = {
    **{name: _single(operation) for name, operation in FUNCTIONS.items()},
    "add": _single(Op.ADD),
    "add_any": _single(Op.ADD),
    "sub": _single(Op.SUBTRACT),
    "mul": _single(Op.MULTIPLY),
    "div": _single(Op.DIVIDE),
    "sqrt": _single(Op.SQRT),
    "rsqrt": lambda code, node, x: _reciprocal(code, code(Op.SQRT, x)),
    "square": lambda code, node, x: code(Op.MULTIPLY, x, x),
    "integer_pow": _power,
    "polynomial": _polynomial,
    "one_minus_square": _one_minus_square,
    "fmuladd": _multiply_add,
}
# In these XLA's last bits may differ from ours: even in a sum, which it fuses with a product.
ROUNDING = frozenset(_ARITHMETIC)
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
_EXACT: dict[str, _Write] = {
    "sign": _sign,
    "neg": _single(Op.NEGATE),
    "abs": _single(Op.ABS),
    "max": _single(Op.MAXIMUM),
    "min": _single(Op.MINIMUM),
    "clamp": lambda code, node, low, x, high: code(Op.MINIMUM, code(Op.MAXIMUM, x, low), high),
    "eq": _single(Op.EQUAL),
    "ne": lambda code, node, x, y: code(Op.NOT, code(Op.EQUAL, x, y)),
    "lt": _single(Op.LESS),
    "le": _single(Op.LESS_OR_EQUAL),
    "gt": _swapped(Op.LESS),
    "ge": _swapped(Op.LESS_OR_EQUAL),
    "is_finite": lambda code, node, x: code(Op.LESS, code(Op.ABS, x), code.number(np.inf)),
}
# Newer versions of JAX mask a float's bits in the derivative of erfc.
_BITWISE: dict[str, _Write] = {"and": _single(Op.AND), "or": _single(Op.OR), "not": _single(Op.NOT)}
_WRITERS: dict[str, _Write] = {
    **_ARITHMETIC,
    **_EXACT,
    **_BITWISE,
    "select_n": _single(Op.SELECT),
    "convert_element_type": _convert,
    "bitcast_convert_type": _same_bits,
}
ELEMENTWISE = " ".join(_WRITERS)


def is_elementwise(node: Node) -> bool:
    """Whether a loop can run it."""
    if (name := node.kind) not in _WRITERS:
        return False
    operands, result = [value.dtype for value in node.operands], node.result.dtype
    if name in _BITWISE:
        return result in (_BOOL, _INT32)
    if name == "select_n":
        return len(operands) == 3 and operands[0] == _BOOL and result in {*FLOATS, _BOOL}
    if name == "convert_element_type":
        return operands[0] != result and {operands[0], result} <= {*FLOATS, _BOOL}
    if name == "bitcast_convert_type":
        return {operands[0], result} == {_FLOAT32, _INT32}
    if abs(node.params.get("y", 0)) > _LARGEST_POWER or len(operands) > _MOST_COEFFICIENTS:
        return False
    return FLOATS.issuperset(operands) and result in {*FLOATS, _BOOL}


def is_reduction(node: Node) -> bool:
    """Whether it is a sum or a maximum along axes that a loop can take."""
    is_known = node.kind in ("reduce_sum", "reduce_max") and node.result.dtype in FLOATS
    return is_known and node.result.size != node.operands[0].size


def write(code: Code, node: Node, values: Sequence[int], dtype: np.dtype) -> int:
    """Adds the instructions that give the node's result, rounded to `dtype`."""
    value = _WRITERS[node.kind](code, node, *values)
    # Always, so that a value is the same whether it is stored or computed again.
    rounds = node.kind in _ARITHMETIC or node.kind == "convert_element_type"
    return rounded(code, value, dtype) if rounds else value


def rounded(code: Code, value: int, dtype: np.dtype) -> int:
    return code(_ROUNDINGS[dtype], value) if dtype in _ROUNDINGS else value


def count_instructions(node: Node, dtype: np.dtype) -> int:
    """The most that `write` adds, with one for each operand."""
    code, count = Code(), len(node.operands)
    write(code, node, range(-count, 0), dtype)
    return len(code) + count


def bits_of(constant: Any) -> int:
    """Of a NumPy scalar, as a loop holds it."""
    if constant.dtype == _BOOL:
        return 0xFFFFFFFF * bool(constant)
    return int((constant if constant.dtype == _INT32 else np.float32(constant)).view(np.uint32))
