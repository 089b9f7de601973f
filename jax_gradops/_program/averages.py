"""Joins a sum over windows with the division that makes it an average.

Our kernel then divides as it sums, and a float16 sum cannot overflow on the way.
"""

from dataclasses import replace

import numpy as np
from jax.extend.core import primitives

from jax_gradops._ops.pool.primitives import avg_grad_p, avg_p
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, rewrite
from jax_gradops._program.twins import Twins
from jax_gradops._program.views import before_reshapes, constant_of, sole_source


def fold_divisions(graph: Graph, twins: Twins, may_reshape: bool) -> Graph:
    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if may_reshape and equation.primitive is avg_grad_p and _is_sum(equation):
            return _into_gradient(editor, equation, twins)
        if equation.primitive is primitives.convert_element_type_p:
            dtype = equation.outvars[0].aval.dtype
            wide = (
                _unrounded(editor, equation.invars[0])
                if dtype in (np.float32, np.float64)
                else None
            )
            return None if wide is None else [editor.convert(wide, dtype)]
        if equation.primitive is not primitives.div_p:
            return None
        may_fold = may_reshape and equation not in twins
        folded = _into_pool(editor, equation, graph) if may_fold else None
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


def _into_gradient(editor: Editor, pool: JaxprEqn, twins: Twins) -> list[Value] | None:
    division = editor.producer(before_reshapes(editor, pool.invars[0]), primitives.div_p)
    if not division or division in twins:
        return None
    if division.invars[0].aval.size != pool.invars[0].aval.size:
        return None
    gradient = _divided(editor, pool, division.invars[0], division)
    return None if gradient is None else [gradient]


def _in_float32(editor: Editor, division: JaxprEqn) -> list[Value] | None:
    if (sums := _unrounded(editor, division.invars[0])) is None:
        return None
    divisor = editor.convert(division.invars[1], "float32")
    return [editor.convert(editor.repeat(division, sums, divisor, dtype="float32"), np.float16)]


def _unrounded(editor: Editor, sums: Value) -> Value | None:
    """If these are float16 sums over windows, the same in float32."""
    if sums.aval.dtype != np.float16:
        return None
    pool = editor.producer(before_reshapes(editor, sums))
    if pool and pool.primitive is primitives.convert_element_type_p:
        # The takeover has widened the sum, and rounded it again.
        total = editor.producer(pool.invars[0], primitives.reduce_window_sum_p)
        widening = total and editor.producer(total.invars[0], primitives.convert_element_type_p)
        if not widening or widening.invars[0].aval.dtype != np.float16:
            return None
        return editor.reshape(editor.convert(pool.invars[0], "float32"), sums.aval.shape)
    if not pool or pool.primitive not in (avg_p, primitives.reduce_window_sum_p):
        return None
    if pool.primitive is avg_p and not _is_sum(pool):
        return None
    wide = editor.repeat(pool, editor.convert(pool.invars[0], "float32"), dtype="float32")
    return editor.reshape(wide, sums.aval.shape)
