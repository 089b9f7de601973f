"""The one rewrite of a CUDA program: a depthwise layer's gradients become one call.

In `lax` they are two convolutions and a sum, which have in common only that they read `dy`.
"""

from typing import Any

from jax_gradops._dropin.jaxprs import unwrapped
from jax_gradops._ops.conv import together
from jax_gradops._ops.conv.primitives import input_grad_p, weight_grad_p
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import OPAQUE, Graph, Node, Value
from jax_gradops._program.ir.jaxprs import to_graph, to_jaxpr
from jax_gradops._program.ir.views import before_reshapes, coverage_of, coverage_of_sum, readers_of

_WITH_DW = (weight_grad_p, together.BOTH)


def join_gradients(jaxpr: Any, platform: str) -> Any:
    """For one jaxpr, without its bodies. If there is nothing to join, the result is `jaxpr`."""
    if not any(equation.primitive in _WITH_DW for equation in unwrapped(jaxpr).eqns):
        return jaxpr
    graph = to_graph(jaxpr)
    for node in [own for own in graph.nodes if own.primitive in _WITH_DW and own.kind != OPAQUE]:
        _join(graph, node, platform)
    return to_jaxpr(graph) if graph.edits else jaxpr


def _join(graph: Graph, node: Node, platform: str) -> None:
    options = node.params["options"]
    if node.primitive is together.BOTH:
        (dy, w, x), results = node.operands, [*node.results]
    elif other := _input_grad_beside(node):
        (x, dy), w, results = node.operands, other.operands[1], [other.result, node.result]
    else:
        return
    if not together.has_one_kernel(platform, options, dy.type, w.type, x.type):
        return
    # Such as weights that were updated with dw before dx is taken.
    earlier = graph.ancestors(value.producer for value in (w, x))
    if any(result.producer in earlier for result in results):
        return
    build, types = Builder(graph, node), [result.type for result in results]
    total = _sum_for_each_channel(dy, 2 if options.channels_first else dy.ndim - 1)
    if total and total not in earlier and results[1].shape[0] == 1:
        results.append(total.result)
        types.append(build.type((1, total.result.size), dy.dtype))
    elif node.primitive is together.BOTH:
        return
    primitive = together.WITH_BIAS if len(results) == 3 else together.BOTH
    joined = build.node(primitive, types, dy, w, x, options=options)
    build.replace((old.producer for old in results), results, joined.results)
    graph.sort()


def _input_grad_beside(weight_grad: Node) -> Node | None:
    (x, dy), dw = weight_grad.operands, weight_grad.result
    for node in readers_of(before_reshapes(dy)):
        if node.primitive is input_grad_p and node.kind != OPAQUE and len(node.operands) == 2:
            (source, w), dx = node.operands, node.result
            is_same_dy = before_reshapes(source) is before_reshapes(dy) and source.shape == dy.shape
            shapes = (dx.shape[0], *x.shape[1:]), (dx.shape[0], *w.shape[1:])
            if is_same_dy and node.params == weight_grad.params and shapes == (dx.shape, dw.shape):
                return node
    return None


def _sum_for_each_channel(dy: Value, channels: int) -> Node | None:
    wanted = coverage_of((size, axis == channels) for axis, size in enumerate(dy.shape))
    sums = (node for node in readers_of(before_reshapes(dy)) if node.kind == "reduce_sum")
    return next((node for node in sums if coverage_of_sum(node) == wanted), None)
