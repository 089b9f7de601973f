"""Joins a sum over windows with the division that makes it an average.

Our kernel then divides as it sums, and a float16 sum cannot overflow on the way.
"""

from dataclasses import replace

import numpy as np
from jax.extend.core import JaxprEqn, primitives

from jax_gradops._ops.pool.primitives import avg_grad_p, avg_p
from jax_gradops._program.graph import Editor, Graph, Value, rewrite
from jax_gradops._program.views import before_reshapes, constant_of, sole_source


def fold_divisions(graph: Graph, may_reshape: bool) -> Graph:
    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if may_reshape and equation.primitive is avg_grad_p and _is_sum(equation):
            return _into_gradient(editor, equation)
        if equation.primitive is not primitives.div_p:
            return None
        folded = _into_pool(editor, equation, graph) if may_reshape else None
        return folded or _in_float32(editor, equation)

    return rewrite(graph, rule)


def _is_sum(pool: JaxprEqn) -> bool:
    return pool.params["options"].divisor == 1


def _divided(editor: Editor, pool: JaxprEqn, x: Value, division: JaxprEqn) -> Value | None:
    divisor = constant_of(editor, division.invars[1])
    if divisor is None or not 1 <= float(divisor) < np.inf:
        return None
    x = editor.reshape(x, pool.invars[0].aval.shape)
    return editor.repeat(pool, x, options=replace(pool.params["options"], divisor=float(divisor)))


def _into_pool(editor: Editor, division: JaxprEqn, graph: Graph) -> list[Value] | None:
    sums, result = division.invars[0], division.outvars[0].aval
    pool = editor.producer(sole_source(editor, graph, sums), avg_p)
    if not (pool and _is_sum(pool) and sums.aval.size == result.size):
        return None
    average = _divided(editor, pool, pool.invars[0], division)
    return None if average is None else [editor.reshape(average, result.shape)]


def _into_gradient(editor: Editor, pool: JaxprEqn) -> list[Value] | None:
    division = editor.producer(before_reshapes(editor, pool.invars[0]), primitives.div_p)
    if not division or division.invars[0].aval.size != pool.invars[0].aval.size:
        return None
    gradient = _divided(editor, pool, division.invars[0], division)
    return None if gradient is None else [gradient]


def _in_float32(editor: Editor, division: JaxprEqn) -> list[Value] | None:
    sums, divisor = division.invars
    if sums.aval.dtype != np.float16:
        return None
    pool = editor.producer(before_reshapes(editor, sums))
    if pool and pool.primitive is primitives.convert_element_type_p:
        pool = editor.producer(pool.invars[0], primitives.reduce_window_sum_p)
    if not pool or pool.primitive not in (avg_p, primitives.reduce_window_sum_p):
        return None
    wide = editor.repeat(pool, editor.convert(pool.invars[0], "float32"), dtype="float32")
    operands = editor.reshape(wide, sums.aval.shape), editor.convert(divisor, "float32")
    return [editor.convert(editor.repeat(division, *operands, dtype="float32"), np.float16)]
