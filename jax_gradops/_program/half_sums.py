"""Takes sums of half types in float32. XLA rounds after every term, so 4,096 ones make 256."""

import math
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from jax_gradops._dropin.equation import Equation
from jax_gradops._dropin.jaxprs import unwrapped
from jax_gradops._dropin.translation import choose
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, Var, rewrite
from jax_gradops._program.views import is_reshape

_HALF_TYPES = (jnp.bfloat16, jnp.float16)
_SCATTERS = {"scatter-add": lax.add, "scatter-sub": lax.sub}


def widen_half_sums(graph: Graph) -> Graph:
    unrounded: dict[Var, Value] = {}

    def wide(editor: Editor, value: Value) -> Value:
        is_known = isinstance(value, Var) and value in unrounded
        return unrounded[value] if is_known else editor.convert(value, "float32")

    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        dtype = getattr(equation.outvars[0].aval, "dtype", None) if equation.outvars else None
        if dtype not in _HALF_TYPES:
            return None
        # The gradient of a maximum divides by the number of ties, which float16 may not hold.
        divisor = equation.invars[1] if equation.primitive is primitives.div_p else None
        is_quotient = dtype == jnp.float16 and isinstance(divisor, Var) and divisor in unrounded
        if not (is_quotient or _is_sum(equation)):
            return None
        operands = [wide(editor, v) if v.aval.dtype == dtype else v for v in equation.invars]
        combine = _SCATTERS.get(equation.primitive.name)
        params = {"update_jaxpr": _in_float32(combine)} if combine else {}
        total = editor.repeat(equation, *operands, dtype="float32", **params)
        rounded = editor.convert(total, dtype)
        if equation.primitive is primitives.reduce_sum_p:
            unrounded[rounded] = total
        return [rounded]

    return rewrite(graph, rule)


def _is_sum(equation: JaxprEqn) -> bool:
    match equation.primitive.name:
        case "reduce_sum":
            return not is_reshape(equation)
        case "cumsum":
            return True
        case "scatter-add" | "scatter-sub":
            is_one_index = math.prod(equation.invars[1].aval.shape[:-1]) == 1
            return not (equation.params["unique_indices"] or is_one_index)
        case "reduce_window_sum":
            # A takeover widens those that it could serve, even where it leaves them to XLA.
            return isinstance(choose("cpu", Equation.from_jaxpr(equation)), str)
    return False


@cache
def _in_float32(combine: Any) -> Any:
    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    return unwrapped(jax.make_jaxpr(combine)(scalar, scalar))
