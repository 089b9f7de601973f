"""Writes out the convolutions and pools that get our kernels, so that later rewrites can see in."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jax_gradops._backend import route
from jax_gradops._dropin import registry
from jax_gradops._dropin.equation import Equation, Replacement
from jax_gradops._dropin.translation import choose, equations_in
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, rewrite
from jax_gradops._program.inline import inline_calls, splice


def write_out_takeovers(graph: Graph, in_control_flow: bool, operations: int) -> Graph:
    @cache
    def body_for(equation: Equation) -> Any:
        run = choose(
            "cpu", replace(equation, in_control_flow=in_control_flow, operations=operations)
        )
        if isinstance(run, str):
            return None
        body = traced(run, equation.operands)
        is_ours = any(inner.primitive in route.SPECS for inner, _ in equations_in(body.jaxpr))
        return body if is_ours else None

    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if not isinstance(registry.ENTRIES.get(equation.primitive), registry.Takeover):
            return None
        body = body_for(Equation.from_jaxpr(equation))
        return None if body is None else write_out(editor, body, equation.invars)

    return rewrite(graph, rule)


@lru_cache(maxsize=4096)
def traced(run: Replacement, types: tuple[Any, ...]) -> Any:
    """Without the types' meshes, since the body of a `shard_map` is edited from outside."""
    body: Any = jax.make_jaxpr(run)(*(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in types))
    # Flat, so that `write_out` gives every value the type of its place.
    flat = inline_calls(Graph(body.jaxpr.eqns, body.jaxpr.outvars))
    jaxpr = body.jaxpr.replace(eqns=list(flat.equations), outvars=list(flat.outputs))
    return ClosedJaxpr(jaxpr, body.consts)


def write_out(editor: Editor, body: Any, operands: Sequence[Value]) -> list[Value]:
    origin = editor.origin

    def placed(inner: JaxprEqn, inputs: list[Value]) -> JaxprEqn:
        results = [editor.new_value(v.aval.shape, v.aval.dtype) for v in inner.outvars]
        return inner.replace(inputs, results, source_info=origin.source_info, ctx=origin.ctx)

    return splice(editor, body, operands, placed)
