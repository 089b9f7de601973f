"""Replaces calls by their bodies wherever XLA would, and opens the other bodies as graphs."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Var

from jax_gradops._core import jax_internals
from jax_gradops._dropin.jaxprs import CONTROL_FLOW, unwrapped
from jax_gradops._program.ir import jaxprs
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Graph, Node, Value
from jax_gradops._program.ir.patterns import Op, rewrite, rule
from jax_gradops._program.ir.views import constant_of
from jax_gradops._program.rewrites.explicit_mesh import keeps_types, make_automatic
from jax_gradops._program.rewrites.jnp_pad import take_jnp_pad


def open_calls(program: Graph) -> None:
    for graph in program.with_bodies():
        rewrite(graph, [take_jnp_pad, inline_call])
        # Rules leave opaque nodes alone, so those may keep their explicit types.
        is_converted = make_automatic(graph)
        if _has_plain_types([n for n in graph.nodes if not (is_converted and keeps_types(n))]):
            can_divide = graph.is_on_one_device or graph.shards
            graph.freedom = Freedom.FULL if can_divide else Freedom.RESHAPE
        for node in filter(_can_be_opened, graph.nodes):
            node.bodies = [_opened(jaxpr, node, graph) for jaxpr in jaxprs.jaxprs_of(node)]


@rule(Op(" ".join(jaxprs.BODIES)), needs=Freedom.KEEP_SHAPES)
def inline_call(build: Builder, call: Node) -> list[Value] | None:
    closed = _body_that_runs_once(call)
    if closed is None or not jax_internals.has_plain_effects(call.effects):
        return None
    operands = call.operands[call.kind == "cond" :]
    if call.kind == "scan":  # Its operands have an axis for its one step.
        shapes = (own.aval.shape for own in unwrapped(closed).invars)
        operands = [*map(build.reshape, operands, shapes)]
    return write_out(build, call, closed, operands)


def write_out(build: Builder, call: Node, closed: Any, operands: Sequence[Value]) -> list[Value]:
    """The results of a call's body, as new nodes."""
    scope = call.equation.source_info.name_stack
    if call.primitive.name == "jit":
        scope = scope.extend(f"jit({call.params['name']})")

    def copy(equation: Any, operands: list[Value]) -> list[Value]:
        source = equation.source_info.replace(name_stack=scope + equation.source_info.name_stack)
        results = [Var(own.aval) for own in equation.outvars]
        build.made.append(jaxprs.node_of(equation.replace(source_info=source), operands, results))
        return build.made[-1].results

    return jaxprs.evaluate_call(closed, operands, copy)


def _body_that_runs_once(call: Node) -> Any:
    params = call.params
    match call.kind:
        case "jit" if says_nothing_to_xla(call):
            return params["jaxpr"]
        # Otherwise a barrier keeps XLA from using the forward pass's values again.
        case "remat2" if not (params["differentiated"] and np.any(params["prevent_cse"])):
            return params["jaxpr"]
        case "scan" if params["length"] == 1 and _has_plain_types([call]):
            return params["jaxpr"]
        case "cond" if "branches_platforms" not in params:
            index = constant_of(call.operands[0])
            return None if index is None else params["branches"][index]
    return params["call_jaxpr"] if call.kind in jaxprs.CALLS else None


def says_nothing_to_xla(jit: Node) -> bool:
    shardings = (*jit.params["in_shardings"], *jit.params["out_shardings"])
    layouts = (*jit.params["in_layouts"], *jit.params["out_layouts"])
    is_unspecified = all(map(jax_internals.is_unspecified, shardings))
    return is_unspecified and not any(layouts) and not jit.params["compiler_options_kvs"]


def _can_be_opened(node: Node) -> bool:
    # JAX traces such a loop again as it lowers it, which rewritten equations do not allow.
    is_retraced = node.kind == "while" and node.params["cond_jaxpr"].effects
    return node.kind in jaxprs.BODIES and not is_retraced


def _opened(jaxpr: Any, node: Node, outer: Graph) -> Graph:
    body = jaxprs.to_graph(jaxpr)
    body.in_control_flow = outer.in_control_flow or node.primitive in CONTROL_FLOW
    body.is_on_one_device, body.shards = outer.is_on_one_device, outer.shards
    if node.kind == "while":
        body.donors = dict(enumerate(body.inputs[node.params["body_nconsts"] :]))
    if node.kind == "scan":
        first, count = jaxprs.count_scan_operands(node)
        body.donors = dict(enumerate(body.inputs[first:][:count]))
    if node.kind == "shard_map":
        body.shards = None
        arrays = (value.type for value in body.inputs if isinstance(value.type, ShapedArray))
        body.is_on_one_device = any(array.sharding.mesh.are_all_axes_manual for array in arrays)
    return body


def _has_plain_types(nodes: Sequence[Node]) -> bool:
    """Whether no size is symbolic and no sharding explicit."""
    types = {value.type for node in nodes for value in (*node.operands, *node.results)}
    for array in (own for own in types if isinstance(own, ShapedArray)):
        spec = array.sharding.spec
        is_sharded = any(spec) or spec.unreduced or spec.reduced
        if is_sharded or any(map(jax.export.is_symbolic_dim, array.shape)):
            return False
    return True
