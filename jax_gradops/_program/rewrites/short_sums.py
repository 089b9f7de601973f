"""Writes a sum over a few long rows as additions. XLA's reduction takes 30 times as long there."""

from functools import reduce

import jax
from jax import lax

from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Node, Value
from jax_gradops._program.ir.patterns import Op, rule
from jax_gradops._program.ir.views import coverage_of_sum
from jax_gradops._program.schedule.cost import FREE_BYTES
from jax_gradops._program.schedule.streaming import Streaming

MOST_ROWS, _LEAST_COLUMNS = 16, 2**12


@rule(Op("reduce_sum", "terms"))
def add_slices(build: Builder, total: Node, terms: Value) -> Value | None:
    if terms.dtype != "float32" or total.twins or build.graph.shards:
        return None
    match coverage_of_sum(total):
        case ((rows, False), (columns, True)) if (
            0 < rows <= MOST_ROWS and columns >= _LEAST_COLUMNS
        ):
            # XLA's library streams what a sum reads, but not what slices do.
            is_free = build.graph.analysis(Streaming).added_bytes(terms) <= FREE_BYTES
            return build.call(sum_of_rows, [terms], rows) if is_free else None
    return None


def sum_of_rows(rows: int, terms: jax.Array) -> jax.Array:
    matrix = terms.reshape(rows, -1)
    return reduce(lax.add, (lax.slice_in_dim(matrix, row, row + 1) for row in range(rows)))
