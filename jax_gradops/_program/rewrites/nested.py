"""Makes one of a broadcast of a broadcast, or of a sum of a sum.

`repeat` and Equinox's group norm take one axis after another. A loop would store what lies between.
"""

import math

from jax_gradops._program.codegen.instructions import ELEMENTWISE, is_elementwise, is_reduction
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Node, Value
from jax_gradops._program.ir.patterns import Op, private, rule
from jax_gradops._program.ir.views import Coverage, before_broadcast, coverage_of, coverage_of_sum
from jax_gradops._program.ir.walks import coverage_by_axis
from jax_gradops._program.schedule import regions


def _within(outer: Coverage, inner: Coverage) -> Coverage | None:
    """An array's coverage of the largest, given the middle one's. None unless their axes divide."""
    parts = coverage_by_axis(inner, [size if is_kept else 1 for size, is_kept in outer])
    if parts is None:
        return None
    # An axis that the middle array lacks has no parts, and stays as it is.
    return coverage_of(a for axis, part in zip(outer, parts, strict=True) for a in part or [axis])


def _is_plain_sum(node: Node) -> bool:
    return is_reduction(node) and not node.twins and node.operands[0].size > 0


_INNER_SUM = Op("reduce_sum", "terms", where=_is_plain_sum, name="inner")


@rule(Op("reduce_sum", private(_INNER_SUM), where=_is_plain_sum))
def join_sums(build: Builder, total: Node, inner: Node, terms: Value) -> Value | None:
    coverage = _within(coverage_of_sum(inner), coverage_of_sum(total))
    if not coverage or inner.result.size < regions.LEAST_ELEMENTS:
        return None
    summed = (axis for axis, (_, is_kept) in enumerate(coverage) if not is_kept)
    return build.sum(build.reshape(terms, [size for size, _ in coverage]), summed)


@rule(Op(ELEMENTWISE, where=is_elementwise))
def join_broadcasts(build: Builder, node: Node) -> Value | None:
    operands = [_broadcast_at_once(build, value, node.result.shape) for value in node.operands]
    return build.again(node, *operands) if build.made else None


def _broadcast_at_once(build: Builder, value: Value, shape: tuple[int, ...]) -> Value:
    middle, outer = before_broadcast(value, shape)
    if not outer or middle.size < regions.LEAST_ELEMENTS or not math.prod(shape):
        return value
    source, inner = before_broadcast(middle, middle.shape)
    if not inner or not (coverage := _within(outer, inner)):
        return value
    small = build.reshape(source, [size if has else 1 for size, has in coverage])
    return build.reshape(build.broadcast(small, [size for size, _ in coverage]), shape)
