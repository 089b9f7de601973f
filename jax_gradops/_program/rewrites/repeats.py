"""Writes the gradient of `repeat`, a sum over short inner axes, as additions of parts.

The loop that needs it then reads those parts where they lie, as in a U-Net's backward pass.
"""

import math
from collections.abc import Iterator
from functools import reduce

import jax
from jax import lax

from jax_gradops._program.codegen.instructions import is_reduction
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Node, Value
from jax_gradops._program.ir.patterns import Op, rule
from jax_gradops._program.ir.views import (
    Coverage,
    before_reshapes,
    coverage_of,
    coverage_of_sum,
    is_kernel,
    readers_of,
)
from jax_gradops._program.schedule import regions, through_views

# Enough for a volume that is doubled along each axis.
_MOST_PARTS = 8


@rule(Op("reduce_sum", "terms"))
def add_parts(build: Builder, total: Node, terms: Value) -> Value | None:
    # `repeat` takes one axis at a time, so the last of its sums stands for all.
    if not _is_plain_sum(total) or any(map(_is_plain_sum, readers_of(total.result))):
        return None
    coverage: Coverage | None = coverage_of_sum(total)
    while coverage and _is_plain_sum(inner := before_reshapes(terms).producer):
        if len(readers_of(inner.result)) > 1:
            return None
        coverage, terms = _one_after_another(coverage_of_sum(inner), coverage), inner.operands[0]
    if not coverage or not _is_from_kernel(terms) or total.result.size < regions.LEAST_ELEMENTS:
        return None
    (_, keeps_first), (run, keeps_last) = coverage[0], coverage[-1]
    is_short = terms.size <= _MOST_PARTS * total.result.size
    if not (keeps_first and keeps_last and is_short and run >= through_views.LEAST_RUN):
        return None
    return build.call(_sum_of_parts, [terms], coverage)


def _is_plain_sum(node: Node) -> bool:
    is_sum = node.kind == "reduce_sum" and is_reduction(node)
    return is_sum and not node.twins and node.result.size < node.operands[0].size


def _is_from_kernel(value: Value) -> bool:
    """Then it is in memory. Anything else is best summed as it is computed."""
    while (node := before_reshapes(value).producer).kind in ("split", "slice"):
        value = node.operands[0]
    return is_kernel(node)


def _one_after_another(first: Coverage, second: Coverage) -> Coverage | None:
    """Of a sum of a sum, if the second's axes divide the first's."""
    axes, left = [], list(second[::-1])
    for wanted, is_kept in first:
        if not is_kept:
            axes.append((wanted, False))
        while is_kept and wanted > 1:
            size, has = left.pop()
            taken = math.gcd(size, wanted)
            if taken != min(size, wanted):
                return None
            left += [(size // taken, has)] * (size > taken)
            axes.append((taken, has))
            wanted //= taken
    return coverage_of(axes)


def _sum_of_parts(coverage: Coverage, terms: jax.Array) -> jax.Array:
    def parts(array: jax.Array, axis: int) -> Iterator[jax.Array]:
        if axis == len(coverage):
            yield array.astype("float32")
            return
        size, is_kept = coverage[axis]
        for part in [array] if is_kept else lax.split(array, [1] * size, axis):
            yield from parts(part, axis + 1)

    whole = terms.reshape([size for size, _ in coverage])
    return reduce(lax.add, parts(whole, 0)).astype(terms.dtype)
