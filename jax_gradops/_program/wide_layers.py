"""Gives a bfloat16 layer a float32 result if the program widens it at once, as XLA does.

A layer whose widened result is summed, as by a norm, keeps its type: the other would double the
memory of mixed precision, and rule out the bfloat16 dot instructions.
"""

import jax.numpy as jnp
from jax.extend.core import primitives

from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, Var, rewrite
from jax_gradops._program.views import is_reshape, is_widening

_LAYERS = (primitives.conv_general_dilated_p, primitives.dot_general_p)


def widen_layers(graph: Graph) -> Graph:
    unrounded: dict[Var, Value] = {}

    def is_summed(value: Var) -> bool:
        readers = filter(None, graph.readers[value])
        return any(
            is_summed(r.outvars[0]) if is_reshape(r) else r.primitive is primitives.reduce_sum_p
            for r in readers
        )

    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if is_widening(equation) and isinstance(source := equation.invars[0], Var):
            return [unrounded[source]] if source in unrounded else None
        if equation.primitive not in _LAYERS:
            return None
        if any(v.aval.dtype != jnp.bfloat16 for v in (*equation.invars, *equation.outvars)):
            return None
        readers = filter(None, graph.readers[equation.outvars[0]])
        widened = [reader.outvars[0] for reader in readers if is_widening(reader)]
        if not widened or any(map(is_summed, widened)):
            return None
        operands = (editor.convert(value, "float32") for value in equation.invars)
        wide = editor.repeat(equation, *operands, dtype="float32", preferred_element_type=None)
        rounded = editor.convert(wide, jnp.bfloat16)
        unrounded[rounded] = wide
        return [rounded]

    return rewrite(graph, rule) if any(map(is_widening, graph.equations)) else graph
