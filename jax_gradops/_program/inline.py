"""Replaces calls by their bodies, wherever XLA would do so."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.extend.core import Literal, primitives

from jax_gradops._dropin.jaxprs import unwrapped
from jax_gradops._program.graph import (
    Editor,
    Graph,
    JaxprEqn,
    Rule,
    Value,
    Var,
    has_plain_types,
    is_ordinary,
    rewrite,
)
from jax_gradops._program.views import constant_of

# Those that name no operand, and so hold wherever their equation stands.
_PLAIN_EFFECTS = {
    "DebugEffect",
    "OrderedDebugEffect",
    "IOEffect",
    "OrderedIOEffect",
    "NamedAxisEffect",
}


def inline_calls(graph: Graph, known: Rule | None = None) -> Graph:
    """`known` may give the results of a call that it recognises as a whole."""
    return rewrite(graph, partial(_inline, known), _may_be_inlined)


def _may_be_inlined(equation: JaxprEqn) -> bool:
    if not equation.effects:
        return is_ordinary(equation)
    are_plain = all(type(effect).__name__ in _PLAIN_EFFECTS for effect in equation.effects)
    return are_plain and is_ordinary(equation.replace(effects=frozenset()))


def _inline(known: Rule | None, editor: Editor, equation: JaxprEqn) -> Sequence[Value] | None:
    body = _body_that_runs_once(editor, equation)
    if body is None:
        return None
    outer, editor.origin = editor.origin, equation
    if results := known and known(editor, equation):
        editor.origin = outer
        return results
    scope = equation.source_info.name_stack
    if equation.primitive is primitives.jit_p:
        scope = scope.extend(f"jit({equation.params['name']})")

    def placed(inner: JaxprEqn, operands: list[Value]) -> JaxprEqn:
        source = inner.source_info.replace(name_stack=scope + inner.source_info.name_stack)
        return inner.replace(operands, [Var(v.aval) for v in inner.outvars], source_info=source)

    def shaped(values: Sequence[Value], like: Sequence[Value]) -> Sequence[Value]:
        """A scan's operands and results have an axis for its one step."""
        if equation.primitive is not primitives.scan_p:
            return values
        results = [Var(own.aval) for own in like]
        for value, result in zip(values, results, strict=True):
            params = {"new_sizes": result.aval.shape, "dimensions": None, "sharding": None}
            editor.define([result], primitives.reshape_p, value, **params)
        return results

    operands = equation.invars[equation.primitive is primitives.cond_p :]
    made = splice(editor, body, shaped(operands, unwrapped(body).invars), placed, known)
    results, editor.origin = shaped(made, equation.outvars), outer
    return results


def _body_that_runs_once(editor: Editor, equation: JaxprEqn) -> Any:
    params = equation.params
    match equation.primitive.name:
        case "closed_call" | "eval_jaxpr" | "custom_jvp_call" | "custom_vjp_call":
            return params["call_jaxpr"]
        case "jit" if _says_nothing_to_xla(params):
            return params["jaxpr"]
        # Otherwise a barrier keeps XLA from using the forward pass's values again.
        case "remat2" if not (params["differentiated"] and np.any(params["prevent_cse"])):
            return params["jaxpr"]
        case "scan" if params["length"] == 1 and has_plain_types([equation]):
            return params["jaxpr"]
        case "cond" if "branches_platforms" not in params:
            index = constant_of(editor, equation.invars[0])
            return None if index is None else params["branches"][index]
    return None


def _says_nothing_to_xla(params: dict[str, Any]) -> bool:
    shardings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    unspecified = all(type(sharding).__name__ == "UnspecifiedValue" for sharding in shardings)
    return unspecified and not any(layouts) and not params["compiler_options_kvs"]


def splice(
    editor: Editor,
    closed: Any,
    operands: Sequence[Value],
    placed: Callable[[JaxprEqn, list[Value]], JaxprEqn],
    known: Rule | None = None,
) -> list[Value]:
    """Adds a jaxpr's equations, as `placed` copies them, and returns its outputs."""
    jaxpr = unwrapped(closed)
    values = dict(zip(jaxpr.invars, operands, strict=True))
    for place, variable in enumerate(jaxpr.constvars):
        # One equation, so that the module holds the constant once.
        values[variable], constant = Var(variable.aval), closed.consts[place]
        editor.define([values[variable]], primitives.copy_p, Literal(constant, variable.aval))

    def current(atoms: Sequence[Value]) -> list[Value]:
        return [atom if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for inner in jaxpr.eqns:
        equation = placed(inner, current(inner.invars))
        results = _inline(known, editor, equation) if _may_be_inlined(equation) else None
        if results is None:
            editor.keep(equation)
        values.update(
            zip(inner.outvars, equation.outvars if results is None else results, strict=True)
        )
    return current(jaxpr.outvars)
