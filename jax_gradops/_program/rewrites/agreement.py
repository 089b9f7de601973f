"""Keeps twins equal where their route alone does not: see `twins.py`."""

from dataclasses import replace

from jax import lax

from jax_gradops._program.codegen.instructions import is_elementwise
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Graph, Node, Value
from jax_gradops._program.ir.patterns import Op, rewrite_nodes, rule
from jax_gradops._program.ir.views import RESHAPES, before_reshapes, is_kernel, is_reshape
from jax_gradops._program.twins import groups_of_twins

_LAYERS = ("gradops_conv_forward", "gradops_conv_input_grad")


def agree_on_methods(program: Graph) -> None:
    """Twin layers that differ, as in the size of their batch, get the direct method.

    The last bits of Winograd's depend on the shapes.
    """
    direct = set()
    for nodes in groups_of_twins(program).values():
        layers = [node for node in nodes if node.kind in _LAYERS]
        if len({(layer.params["options"], layer.operands[0].shape) for layer in layers}) > 1:
            direct.update(layers)
    for graph in program.with_bodies():
        rewrite_nodes(graph, direct, _make_direct, needs=Freedom.KEEP_SHAPES)


def _make_direct(build: Builder, layer: Node) -> Value:
    options = replace(layer.params["options"], precision=lax.Precision.HIGHEST)
    return build.again(layer, *layer.operands, options=options)


@rule(Op(RESHAPES, "x", where=is_reshape), needs=Freedom.RESHAPE)
def hide_reshape(build: Builder, reshape: Node, x: Value) -> Value | None:
    """Hides our results' shapes from XLA's twin sums, whose order they would change."""
    if reshape.result not in build.graph.analysis(_read_for_twin_sums):
        return None
    if not is_kernel(before_reshapes(x).producer):
        return None
    reshaped = build.again(reshape, x)
    return build.node(lax.optimization_barrier_p, [reshape.result.type], reshaped).result


def _read_for_twin_sums(graph: Graph) -> set[Value]:
    """What those sums read, and the elementwise nodes that lead to them."""
    leading: set[Value] = set()
    read: set[Value] = set()
    for node in reversed(graph.nodes):
        is_sum = node.kind == "reduce_sum" and node.twins
        leads = not leading.isdisjoint(node.results)
        if is_sum or (leads and is_elementwise(node)):
            leading.update(node.operands)
            read.update(node.operands)
        elif leads and is_reshape(node):
            leading.update(node.operands)
    return read
