"""Replaces calls of `jit` and of functions with custom derivatives by their bodies."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jax.extend.core import Literal, primitives

from jax_gradops._program.graph import (
    Editor,
    Graph,
    JaxprEqn,
    Rule,
    Value,
    Var,
    is_ordinary,
    rewrite,
)

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}


def inline_calls(graph: Graph, known: Rule | None = None) -> Graph:
    """`known` may give the results of a call that it recognises as a whole."""
    return rewrite(graph, partial(_inline, known))


def _inline(known: Rule | None, editor: Editor, equation: JaxprEqn) -> Sequence[Value] | None:
    if equation.primitive.name not in _CALLS or not _says_nothing_to_xla(equation.params):
        return None
    body = equation.params.get("call_jaxpr") or equation.params["jaxpr"]
    if body.effects:
        return None
    if known:
        outer, editor.origin = editor.origin, equation
        results, editor.origin = known(editor, equation), outer
        if results:
            return results
    scope = equation.source_info.name_stack
    if equation.primitive is primitives.jit_p:
        scope = scope.extend(f"jit({equation.params['name']})")

    def placed(inner: JaxprEqn, operands: list[Value]) -> JaxprEqn:
        source = inner.source_info.replace(name_stack=scope + inner.source_info.name_stack)
        return inner.replace(operands, [Var(v.aval) for v in inner.outvars], source_info=source)

    return splice(editor, body, equation.invars, placed, known)


def _says_nothing_to_xla(params: dict[str, Any]) -> bool:
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    layouts = (*params.get("in_layouts", ()), *params.get("out_layouts", ()))
    unspecified = all(type(sharding).__name__ == "UnspecifiedValue" for sharding in shardings)
    return unspecified and not any(layouts) and not params.get("compiler_options_kvs")


def splice(
    editor: Editor,
    closed: Any,
    operands: Sequence[Value],
    placed: Callable[[JaxprEqn, list[Value]], JaxprEqn],
    known: Rule | None = None,
) -> list[Value]:
    """Adds a closed jaxpr's equations, as `placed` copies them, and returns its outputs."""
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.invars, operands, strict=True))
    for variable, constant in zip(jaxpr.constvars, closed.consts, strict=True):
        # One equation, so that the module holds the constant once.
        values[variable] = Var(variable.aval)
        editor.define([values[variable]], primitives.copy_p, Literal(constant, variable.aval))

    def current(atoms: Sequence[Value]) -> list[Value]:
        return [atom if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for inner in jaxpr.eqns:
        equation = placed(inner, current(inner.invars))
        results = _inline(known, editor, equation) if is_ordinary(equation) else None
        if results is None:
            editor.keep(equation)
        values.update(
            zip(inner.outvars, equation.outvars if results is None else results, strict=True)
        )
    return current(jaxpr.outvars)
