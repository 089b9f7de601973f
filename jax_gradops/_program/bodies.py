"""A program as a tree of graphs: its own, and those of its control flow and checkpoints."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax

from jax_gradops._dropin.jaxprs import CONTROL_FLOW, unwrapped, with_equations
from jax_gradops._program.graph import Graph, JaxprEqn, is_ordinary
from jax_gradops._program.inline import inline_calls
from jax_gradops._program.repeats import as_repeat

# The parameter that holds bodies, by primitive. Others, such as a reduction's, stay as they are.
_BODIES = {
    "while": "body_jaxpr",
    "cond": "branches",
    **dict.fromkeys(["scan", "remat2", "shard_map", "jit"], "jaxpr"),
    **dict.fromkeys(
        ["closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"
    ),
}


@dataclass(frozen=True)
class Place:
    """Where a body stands in its program."""

    is_on_one_device: bool
    in_control_flow: bool = False


@dataclass(eq=False)
class Body:
    """While the pass runs, it stands for its jaxpr among an equation's parameters."""

    jaxpr: Any
    place: Place
    graph: Graph


def opened(closed: Any, place: Place) -> Body:
    """With calls inlined, at every depth."""
    jaxpr = unwrapped(closed)
    known = as_repeat if place.is_on_one_device else None
    flat = inline_calls(Graph(jaxpr.eqns, jaxpr.outvars), known)
    equations = [_with_opened_bodies(equation, place) for equation in flat.equations]
    return Body(closed, place, Graph(equations, flat.outputs))


def _with_opened_bodies(equation: JaxprEqn, place: Place) -> JaxprEqn:
    name = _BODIES.get(equation.primitive.name)
    if not name or not is_ordinary(equation.replace(effects=frozenset())):
        return equation
    # JAX traces such a loop again as it lowers it, which rewritten equations do not allow.
    if equation.primitive.name == "while" and equation.params["cond_jaxpr"].effects:
        return equation
    if equation.primitive in CONTROL_FLOW:
        place = replace(place, in_control_flow=True)
    own = equation.params[name]
    if equation.primitive.name == "shard_map":
        types = (value.aval for value in own.invars)
        meshes = (t.sharding.mesh for t in types if isinstance(t, jax.core.ShapedArray))
        place = replace(place, is_on_one_device=any(m.are_all_axes_manual for m in meshes))
    bodies = tuple(opened(b, place) for b in own) if isinstance(own, tuple) else opened(own, place)
    return equation.replace(params=equation.params | {name: bodies})


def bodies_of(equation: JaxprEqn) -> list[Body]:
    own = equation.params.get(_BODIES.get(equation.primitive.name, ""), ())
    return [b for b in (own if isinstance(own, tuple) else [own]) if isinstance(b, Body)]


def all_bodies(body: Body) -> Iterator[Body]:
    yield body
    for equation in body.graph.equations:
        for inner in bodies_of(equation):
            yield from all_bodies(inner)


def closed(body: Body) -> Any:
    """The jaxpr of the body as it now is."""
    equations = []
    for equation in body.graph.equations:
        if jaxprs := tuple(map(closed, bodies_of(equation))):
            name = _BODIES[equation.primitive.name]
            own = jaxprs if isinstance(equation.params[name], tuple) else jaxprs[0]
            equation = equation.replace(params=equation.params | {name: own})
        equations.append(equation)
    return with_equations(body.jaxpr, equations, body.graph.outputs)
