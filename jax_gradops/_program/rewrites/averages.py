"""Joins a sum over windows with the division that makes it an average.

Our kernel then divides as it sums, and a float16 sum cannot overflow on the way.
"""

from dataclasses import replace

import numpy as np

from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Node, Value
from jax_gradops._program.ir.patterns import Op, private, reshaped, rule
from jax_gradops._program.ir.views import constant_of


def is_sum(pool: Node) -> bool:
    return pool.params["options"].divisor == 1


@rule(Op("div", private(Op("gradops_avg_pool", "x", where=is_sum, name="pool"))), Freedom.RESHAPE)
def divide_in_pool(build: Builder, division: Node, pool: Node, x: Value) -> Value | None:
    return _dividing(build, pool, x, division)


@rule(
    Op("gradops_avg_pool_grad", reshaped(Op("div", "dy", name="division")), where=is_sum),
    Freedom.RESHAPE,
)
def divide_in_gradient(build: Builder, pool: Node, division: Node, dy: Value) -> Value | None:
    return _dividing(build, pool, dy, division)


def _dividing(build: Builder, pool: Node, operand: Value, division: Node) -> Value | None:
    dividend, divisor = division.operands[0], constant_of(division.operands[1])
    if division.twins or dividend.size != division.result.size:
        return None
    if divisor is None or not 1 <= float(divisor) < np.inf:
        return None
    options = replace(pool.params["options"], divisor=float(divisor))
    return build.again(pool, build.reshape(operand, pool.operands[0].shape), options=options)
