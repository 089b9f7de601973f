"""Runs the rewrites over a jaxpr, and over the bodies of its control flow."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

from jax_gradops._dropin.translation import CONTROL_FLOW, count_operations
from jax_gradops._program.averages import fold_divisions
from jax_gradops._program.biases import fold_biases
from jax_gradops._program.flips import fold_flips
from jax_gradops._program.graph import Graph, JaxprEqn, is_ordinary
from jax_gradops._program.half_sums import widen_half_sums
from jax_gradops._program.inline import inline_calls
from jax_gradops._program.loops.fuse import fuse_loops
from jax_gradops._program.loops.in_place import work_in_place
from jax_gradops._program.ordering import order_gradients
from jax_gradops._program.padding import fold_padding
from jax_gradops._program.patches import copy_patches
from jax_gradops._program.products import take_products
from jax_gradops._program.repeats import as_repeat, fold_repeats
from jax_gradops._program.takeovers import write_out_takeovers
from jax_gradops._program.transposes import cancel_transposes

# The parameters that hold bodies, by primitive. Others, such as a reduction's, stay as they are.
_BODIES = {
    "scan": ("jaxpr",),
    "while": ("body_jaxpr",),
    "cond": ("branches",),
    "remat2": ("jaxpr",),
    "checkpoint": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "jit": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}


@dataclass(frozen=True)
class _Place:
    """Where a jaxpr stands in its program."""

    operations: int
    is_on_one_device: bool
    in_control_flow: bool = False


def optimise(jaxpr: Jaxpr, devices: int) -> Jaxpr:
    """For a whole CPU program. If there is nothing to gain, the result is `jaxpr` itself."""
    operations = count_operations(jaxpr)
    return _optimise(jaxpr, _Place(operations, devices == 1)) if operations else jaxpr


def _optimise(jaxpr: Any, place: _Place) -> Any:
    flat = inline_calls(
        Graph(jaxpr.eqns, jaxpr.outvars), as_repeat if place.is_on_one_device else None
    )
    graph = _rewrite(_with_optimised_bodies(flat, place), place)
    if graph is flat:
        return jaxpr
    return jaxpr.replace(eqns=list(graph.equations), outvars=list(graph.outputs))


def _rewrite(graph: Graph, place: _Place) -> Graph:
    is_plain = _has_plain_types(graph)
    graph = fold_padding(widen_half_sums(graph), is_plain)
    if not is_plain:
        return fold_divisions(graph, may_reshape=False)
    graph = copy_patches(graph)
    graph = write_out_takeovers(graph, place.in_control_flow, place.operations)
    graph = fold_divisions(graph, may_reshape=True)
    # XLA could not split the rest among devices.
    if place.is_on_one_device:
        for step in (
            fold_repeats,
            take_products,
            fold_flips,
            cancel_transposes,
            fold_biases,
            fuse_loops,
            order_gradients,
            work_in_place,
        ):
            graph = step(graph)
    return graph


def _has_plain_types(graph: Graph) -> bool:
    """Whether no size is symbolic and no sharding explicit."""
    values = chain.from_iterable((*e.invars, *e.outvars) for e in graph.equations)
    for array in {value.aval for value in values if isinstance(value.aval, jax.core.ShapedArray)}:
        spec = array.sharding.spec
        is_sharded = any(spec) or spec.unreduced or spec.reduced
        if is_sharded or any(map(jax.export.is_symbolic_dim, array.shape)):
            return False
    return True


def _with_optimised_bodies(graph: Graph, place: _Place) -> Graph:
    equations = [_with_bodies(equation, place) for equation in graph.equations]
    is_same = all(new is old for new, old in zip(equations, graph.equations, strict=True))
    return graph if is_same else Graph(equations, graph.outputs)


def _with_bodies(equation: JaxprEqn, place: _Place) -> JaxprEqn:
    names = _BODIES.get(equation.primitive.name)
    if not names or not is_ordinary(equation.replace(effects=frozenset())):
        return equation
    # JAX traces such a loop again as it lowers it, which rewritten equations do not allow.
    if equation.primitive.name == "while" and equation.params["cond_jaxpr"].effects:
        return equation
    if equation.primitive in CONTROL_FLOW:
        place = replace(place, in_control_flow=True)
    if equation.primitive.name == "shard_map":
        types = (value.aval for value in equation.params["jaxpr"].invars)
        meshes = (own.sharding.mesh for own in types if isinstance(own, jax.core.ShapedArray))
        place = replace(place, is_on_one_device=any(m.are_all_axes_manual for m in meshes))

    def optimised(body: Any) -> Any:
        if isinstance(body, tuple):
            bodies = tuple(map(optimised, body))
            return (
                body if all(new is old for new, old in zip(bodies, body, strict=True)) else bodies
            )
        if not isinstance(body, ClosedJaxpr):
            return _optimise(body, place)
        inner = _optimise(body.jaxpr, place)
        return body if inner is body.jaxpr else ClosedJaxpr(inner, body.consts)

    bodies = {name: optimised(equation.params[name]) for name in names}
    if all(body is equation.params[name] for name, body in bodies.items()):
        return equation
    return equation.replace(params=equation.params | bodies)
