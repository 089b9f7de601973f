"""Checks what every pass must leave true. The tests run it after each."""

from collections import Counter

from jax.core import ShapedArray

from jax_gradops._dropin.jaxprs import unwrapped
from jax_gradops._program.ir.graph import GIVEN, Graph, Node, Value


def verify(graph: Graph) -> None:
    """Raises `AssertionError` for the first fault in the graph itself, apart from its bodies."""
    jaxpr, defined = unwrapped(graph.jaxpr), set[Value]()
    given = {*jaxpr.constvars, *jaxpr.invars}
    reads = Counter((value, node) for node in (*graph.nodes, graph.end) for value in node.awaited)
    for node in (*graph.nodes, graph.end):
        what = f"{node.primitive or node.kind} of {', '.join(str(v.type) for v in node.operands)}"
        for value in node.awaited:
            is_given = value.literal is not None or value.atom in given
            is_ready = is_given if value.producer.kind == GIVEN else value in defined
            _require(is_ready, f"{what} reads a value that no earlier node of its graph makes")
        _require(all(v.producer is node for v in node.results), f"{what} has another's result")
        _require(node is graph.end or not node.is_unused(), f"{what} is not used")
        defined.update(node.results)
    known = Counter((v, node) for v in defined | {v for v, _ in reads} for node in v.readers)
    _require(known == reads, "a value's list of readers is out of date")
    outputs = [_type(value.type) for value in graph.end.operands]
    _require(outputs == [_type(own.aval) for own in jaxpr.outvars], "an output's type has changed")
    for node in graph.nodes:
        _check_types(node)


def _check_types(node: Node) -> None:
    """By the primitive's own rule, for what a pass has made."""
    is_jaxs = node.primitive is node.equation.primitive and node.params is node.equation.params
    has_mesh = any(not value.type.sharding.mesh.empty for value in node.results if value.shape)
    if is_jaxs or has_mesh:
        return
    operands = (ShapedArray(value.shape, value.dtype) for value in node.operands)
    wanted, _ = node.primitive.abstract_eval(*operands, **node.params)
    wanted = list(map(_type, wanted if node.primitive.multiple_results else [wanted]))
    got = [_type(value.type) for value in node.results]
    _require(got == wanted, f"{node.primitive} gives {wanted}, but its node has {got}")


def _type(own: object) -> tuple[object, object]:
    return getattr(own, "shape", None), getattr(own, "dtype", None)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)
