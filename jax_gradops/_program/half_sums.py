"""Takes sums of half types in float32. XLA rounds after every term, so 4,096 ones make 256."""

import jax.numpy as jnp
from jax.extend.core import primitives

from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, rewrite
from jax_gradops._program.views import is_reshape

_HALF_TYPES = (jnp.bfloat16, jnp.float16)


def widen_half_sums(graph: Graph) -> Graph:
    return rewrite(graph, _widen)


def _widen(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
    if equation.primitive is not primitives.reduce_sum_p or is_reshape(equation):
        return None
    (terms,) = equation.invars
    if terms.aval.dtype not in _HALF_TYPES:
        return None
    total = editor.repeat(equation, editor.convert(terms, "float32"), dtype="float32")
    return [editor.convert(total, terms.aval.dtype)]
