"""Writes the gradient of `repeat`, a sum over short inner axes, as additions of parts.

The loop that needs it then reads those parts where they lie, as in a U-Net's backward pass.
"""

from collections.abc import Iterator
from functools import reduce

import jax
from jax import lax

from jax_gradops._program.codegen.instructions import is_reduction
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Node, Value
from jax_gradops._program.ir.patterns import Op, rule
from jax_gradops._program.ir.views import Coverage, before_reshapes, coverage_of_sum, is_kernel
from jax_gradops._program.schedule import regions, through_views

# Enough for a volume that is doubled along each axis.
_MOST_PARTS = 8


@rule(Op("reduce_sum", "terms"))
def add_parts(build: Builder, total: Node, terms: Value) -> Value | None:
    if not is_reduction(total) or total.twins or total.result.size < regions.LEAST_ELEMENTS:
        return None
    coverage = coverage_of_sum(total)
    (_, keeps_first), (run, keeps_last) = coverage[0], coverage[-1]
    is_short = 0 < terms.size <= _MOST_PARTS * total.result.size
    if not (keeps_first and keeps_last and is_short and run >= through_views.LEAST_RUN):
        return None
    return build.call(_sum_of_parts, [terms], coverage) if _is_from_kernel(terms) else None


def _is_from_kernel(value: Value) -> bool:
    """Then it is in memory. Anything else is best summed as it is computed."""
    while (node := before_reshapes(value).producer).kind in ("split", "slice"):
        value = node.operands[0]
    return is_kernel(node)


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
