"""Computes once what a graph computes twice, as XLA would. Loops would hide that from it."""

from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.extend.core import Literal

from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, Var, rewrite
from jax_gradops._program.loops.operations import is_elementwise

_OTHERS = ("reduce_sum", "reshape", "squeeze", "broadcast_in_dim", "transpose")


def share_duplicates(graph: Graph) -> Graph:
    made: dict[Hashable, Sequence[Var]] = {}

    def rule(editor: Editor, equation: JaxprEqn) -> Sequence[Value] | None:
        if not (equation.primitive.name in _OTHERS or is_elementwise(equation)):
            return None
        operands = tuple(map(_identity_of, equation.invars))
        key = equation.primitive, operands, *equation.params.items(), equation.outvars[0].aval
        first = made.setdefault(key, equation.outvars)
        return None if first is equation.outvars else first

    return rewrite(graph, rule)


def _identity_of(value: Value) -> Hashable:
    if not isinstance(value, Literal):
        return value
    if isinstance(value.val, jax.Array) or np.ndim(value.val):
        return id(value.val)
    return value.aval, np.asarray(value.val).tobytes()
