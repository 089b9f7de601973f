"""Computes once what a graph computes twice, as XLA would. Loops would hide that from it."""

from collections.abc import Hashable

import jax
import numpy as np

from jax_gradops._program.codegen.instructions import ELEMENTWISE, FLOATS, is_elementwise
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Node, Value
from jax_gradops._program.ir.patterns import COMMUTATIVE, Op, rule
from jax_gradops._program.ir.views import constant_of

_OTHERS = "reduce_sum reshape squeeze broadcast_in_dim transpose"


@rule(
    Op(f"{ELEMENTWISE} {_OTHERS}", where=lambda n: is_elementwise(n) or n.kind in _OTHERS.split())
)
def share_duplicate(build: Builder, node: Node) -> Value | None:
    operands = (frozenset if node.kind in COMMUTATIVE else tuple)(map(_identity_of, node.operands))
    key = node.kind, operands, *node.params.items(), node.result.type
    first = build.graph.memo("first results").setdefault(key, node.result)
    return None if first is node.result else first


@rule(Op("square", "x"))
def drop_square_of_zero(build: Builder, square: Node, x: Value) -> Value | None:
    """optax adds one to each term of a norm, which would tie all tensors' loops together."""
    zero = constant_of(x) if x.dtype in FLOATS else None
    return x if zero == 0 and not np.signbit(zero) else None


def _identity_of(value: Value) -> Hashable:
    if value.literal is None:
        return value
    if value.ndim or isinstance(value.literal, jax.Array):
        return id(value.literal)
    return value.type, np.asarray(value.literal).tobytes()
