"""Spares the gradient of a variance a pass over its data.

Where a norm computes `mean((x - m) ** 2)`, as `jnp.var` and Equinox do, the gradient for `m` is
`sum(-factor * (x - m))`. The factor comes from other sums, which this one must wait for. With the
factor outside, the loop that sums the squares can sum the deviations too.
"""

import jax
import numpy as np

from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Node, Value
from jax_gradops._program.ir.patterns import Op, rule
from jax_gradops._program.ir.views import constant_of, is_broadcast, is_square, readers_of


def _is_deviation(value: Value) -> bool:
    """Or twice one. Its sum cannot overflow unless its squares already do."""
    node = value.producer
    if node.kind == "mul" and constant_of(node.operands[0]) == 2:
        node = node.operands[1].producer
    return node.kind == "sub" and any(map(is_square, readers_of(node.result)))


def _factored(
    alike: tuple[int, ...], axes: tuple[int, ...], factor: jax.Array, terms: jax.Array
) -> jax.Array:
    return -(factor * terms.sum(alike, keepdims=True)).sum(axes)


@rule(Op("reduce_sum", Op("neg", Op("mul", "factor", "terms"))))
def take_factor_out(build: Builder, total: Node, factor: Value, terms: Value) -> Value | None:
    if total.twins or terms.dtype != np.float32 or not _is_deviation(terms):
        return None
    shape = factor.shape or (1,) * terms.ndim
    if is_broadcast(spread := factor.producer):
        (factor,) = spread.operands
        sizes = dict(zip(spread.params["broadcast_dimensions"], factor.shape, strict=True))
        shape = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    axes = tuple(map(int, total.params["axes"]))
    alike = tuple(axis for axis in axes if shape[axis] < terms.shape[axis])
    if not alike or terms.shape != total.operands[0].shape:
        return None
    return build.call(_factored, [build.reshape(factor, shape), terms], alike, axes)
