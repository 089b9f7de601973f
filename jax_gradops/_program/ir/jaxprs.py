"""Turns a jaxpr into a graph, and back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal, Primitive, Var, no_effects, primitives

from jax_gradops._backend.ffi import PREFIX
from jax_gradops._core.jax_internals import is_annotated
from jax_gradops._dropin.jaxprs import evaluate, unwrapped, with_equations
from jax_gradops._dropin.vocabulary import is_understood
from jax_gradops._program.ir.graph import OPAQUE, RETURN, Graph, Node, Value, remove_unused

CALLS = ["closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"]
# The parameter that holds bodies, by primitive. Others, such as a reduction's, are never opened.
BODIES = {
    "while": "body_jaxpr",
    "cond": "branches",
    **dict.fromkeys(["scan", "remat2", "shard_map", "jit"], "jaxpr"),
    **dict.fromkeys(CALLS, "call_jaxpr"),
}


def jaxprs_of(node: Node) -> Sequence[Any]:
    """The bodies of a primitive in `BODIES`, as JAX gave them."""
    own = node.params[BODIES[node.primitive.name]]
    return own if node.primitive is primitives.cond_p else [own]


def count_scan_operands(scan: Node) -> tuple[int, int]:
    """Its constants, and its carried values. The scanned ones come last, and have one more axis."""

    def count_unscanned(outside: Sequence[Value], inside: Sequence[Any]) -> int:
        return sum(a.ndim == Value(b).ndim for a, b in zip(outside, inside, strict=True))

    body = unwrapped(scan.params["jaxpr"])
    carried = count_unscanned(scan.results, body.outvars)
    return count_unscanned(scan.operands, body.invars) - carried, carried


def kind_of(primitive: Primitive, params: Mapping[str, Any]) -> str:
    is_known = primitive.name.startswith(PREFIX) or is_understood(primitive, params)
    return primitive.name if is_known else OPAQUE


def node_of(equation: Any, operands: list[Value], results: Sequence[Any]) -> Node:
    """`results` are JAX's variables."""
    primitive, params = equation.primitive, equation.params
    kind = OPAQUE if is_annotated(equation) else kind_of(primitive, params)
    values = list(map(Value, results))
    return Node(kind, operands, values, primitive, params, equation.effects, equation)


def evaluate_call(
    closed: Any, operands: Sequence[Value], run: Callable[[Any, list[Value]], Sequence[Value]]
) -> list[Value]:
    """Its results, if `run` gives each equation's. Its constants become literals."""
    jaxpr = unwrapped(closed)
    constants = [Literal(closed.consts[i], own.aval) for i, own in enumerate(jaxpr.constvars)]
    return evaluate(jaxpr, [*map(Value, constants), *operands], run, Value)


def to_graph(closed: Any) -> Graph:
    """With no body opened."""
    jaxpr, nodes = unwrapped(closed), []

    def add(equation: Any, operands: list[Value]) -> list[Value]:
        nodes.append(node_of(equation, operands, equation.outvars))
        return nodes[-1].results

    inputs = list(map(Value, jaxpr.invars))
    end = Node(RETURN, evaluate(jaxpr, [*map(Value, jaxpr.constvars), *inputs], add, Value))
    remove_unused(nodes)
    return Graph(closed, inputs, [node for node in nodes if not node.is_removed], end)


def to_equation(node: Node) -> Any:
    # XLA knows no other way to wait for a value than to take it as an operand.
    operands, results = ([value.atom for value in own] for own in (node.awaited, node.results))
    return node.equation.replace(operands, results, node.primitive, dict(node.params), node.effects)


def to_jaxpr(graph: Graph) -> Any:
    equations: list[Any] = []
    arrays: dict[Value, Any] = {}

    def atom_of(value: Value, reader: Any) -> Any:
        # JAX would write a constant array into the module again for each of its readers.
        if value not in arrays and len(value.readers) > 1 and np.ndim(value.literal):
            arrays[value] = Var(value.type)
            copy = reader.replace([value.atom], [arrays[value]], primitives.copy_p, {}, no_effects)
            equations.append(copy)
        return arrays.get(value, value.atom)

    for node in graph.nodes:
        equation = to_equation(node)
        if bodies := tuple(map(to_jaxpr, node.bodies)):
            equation.params[BODIES[node.kind]] = bodies if node.kind == "cond" else bodies[0]
        equations.append(equation.replace([atom_of(value, equation) for value in node.awaited]))
    return with_equations(graph.jaxpr, equations, [value.atom for value in graph.end.operands])
