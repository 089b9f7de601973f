"""Writes out the convolutions and pools that get our kernels, so that later rewrites can see in."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import jax

from jax_gradops._backend import route
from jax_gradops._dropin import registry
from jax_gradops._dropin.equation import Equation, Replacement
from jax_gradops._dropin.jaxprs import equations_in, unwrapped, with_equations
from jax_gradops._dropin.translation import choose
from jax_gradops._program.bodies import Body
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, rewrite
from jax_gradops._program.inline import inline_calls, splice
from jax_gradops._program.twins import Twins


def write_out_takeovers(bodies: Sequence[Body], twins: Twins) -> None:
    """Twins get our kernel if any one of them does."""

    @cache
    def kernels_for(equation: Equation, in_control_flow: bool, timed: bool) -> Any:
        run = choose("cpu", replace(equation, in_control_flow=in_control_flow), timed)
        if isinstance(run, str):
            return None
        jaxpr = traced(run, equation.operands)
        is_ours = any(inner.primitive in route.SPECS for inner, _ in equations_in(jaxpr))
        return jaxpr if is_ours else None

    def written(body: Body, required: set[int]) -> Graph:
        def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
            if not isinstance(registry.ENTRIES.get(equation.primitive), registry.Takeover):
                return None
            timed = twins.expression_of(equation) not in required
            jaxpr = kernels_for(Equation.from_jaxpr(equation), body.place.in_control_flow, timed)
            return None if jaxpr is None else write_out(editor, jaxpr, equation.invars)

        return rewrite(body.graph, rule)

    for body in bodies:
        body.graph = written(body, set())
    groups = twins.among(bodies).items()
    if ours := {key for key, own in groups if any(e.primitive in route.SPECS for _, e in own)}:
        for body in bodies:
            body.graph = written(body, ours)


@lru_cache(maxsize=4096)
def traced(run: Replacement, types: tuple[Any, ...]) -> Any:
    """Without the types' meshes, since the body of a `shard_map` is edited from outside."""
    closed = jax.make_jaxpr(run)(*(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in types))
    # Flat, so that `write_out` gives every value the type of its place.
    flat = inline_calls(Graph(unwrapped(closed).eqns, unwrapped(closed).outvars))
    return with_equations(closed, flat.equations, flat.outputs)


def write_out(editor: Editor, jaxpr: Any, operands: Sequence[Value]) -> list[Value]:
    origin = editor.origin

    def placed(inner: JaxprEqn, inputs: list[Value]) -> JaxprEqn:
        results = [editor.new_value(v.aval.shape, v.aval.dtype) for v in inner.outvars]
        return inner.replace(inputs, results, source_info=origin.source_info, ctx=origin.ctx)

    return splice(editor, jaxpr, operands, placed)
