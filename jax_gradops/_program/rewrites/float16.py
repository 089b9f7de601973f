"""Keeps in float32 the sums that float16 may not hold, where the program divides or widens them."""

import numpy as np

from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Node, Value
from jax_gradops._program.ir.patterns import Op, either, reshaped, rule
from jax_gradops._program.rewrites.averages import is_sum


def _gives_float16(node: Node) -> bool:
    return node.result.dtype == np.float16


def _takes_float16(node: Node) -> bool:
    return node.operands[0].dtype == np.float16


_WINDOW_SUM = reshaped(
    either(
        Op("reduce_window_sum", name="total"),
        Op("gradops_avg_pool", where=is_sum, name="total"),
        # As a takeover writes one that it leaves to XLA.
        Op(
            "convert_element_type",
            Op("reduce_window_sum", Op("convert_element_type", where=_takes_float16), name="total"),
        ),
    )
)


def _unrounded(build: Builder, total: Node, shape: tuple[int, ...]) -> Value:
    wide = total.result
    if _gives_float16(total):
        wide = build.again(total, build.convert(total.operands[0], "float32"), dtype="float32")
    return build.reshape(build.convert(wide, "float32"), shape)


def _divided(build: Builder, division: Node, *operands: Value) -> Value:
    wide = (build.convert(value, "float32") for value in operands)
    return build.convert(build.again(division, *wide, dtype="float32"), np.float16)


@rule(Op("div", "x", Op("reduce_sum", name="total"), where=_gives_float16), Freedom.KEEP_SHAPES)
def divide_by_wide_count(build: Builder, division: Node, x: Value, total: Node) -> Value:
    """The gradient of a maximum divides by the number of ties."""
    return _divided(build, division, x, _unrounded(build, total, total.result.shape))


@rule(Op("div", _WINDOW_SUM, "divisor", where=_gives_float16), Freedom.KEEP_SHAPES)
def divide_wide_window_sum(build: Builder, division: Node, total: Node, divisor: Value) -> Value:
    return _divided(build, division, _unrounded(build, total, division.operands[0].shape), divisor)


@rule(Op("convert_element_type", _WINDOW_SUM, where=_takes_float16), Freedom.KEEP_SHAPES)
def widen_window_sum(build: Builder, conversion: Node, total: Node) -> Value | None:
    if conversion.result.dtype not in (np.float32, np.float64):
        return None
    return build.convert(_unrounded(build, total, conversion.result.shape), conversion.result.dtype)
