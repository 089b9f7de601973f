"""Keeps twins equal where their route alone does not: see `twins.py`."""

from dataclasses import replace

from jax import lax

from jax_gradops._program.codegen.instructions import is_elementwise
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Graph, Node, Value
from jax_gradops._program.ir.patterns import Op, rewrite, rule
from jax_gradops._program.ir.views import RESHAPES, before_reshapes, is_kernel, is_reshape
from jax_gradops._program.twins import groups_of_twins

_LAYERS = Op("gradops_conv_forward gradops_conv_input_grad")


def agree_on_methods(program: Graph) -> None:
    """Twin layers that differ, as in the size of their batch, get the direct method.

    The last bits of Winograd's depend on the shapes.
    """
    direct = set()
    for nodes in groups_of_twins(program).values():
        layers = [node for node in nodes if node.kind in _LAYERS.kinds]
        if len({(layer.params["options"], layer.operands[0].shape) for layer in layers}) > 1:
            direct.update(layers)

    @rule(_LAYERS, needs=Freedom.KEEP_SHAPES)
    def make_direct(build: Builder, layer: Node) -> Value | None:
        options = replace(layer.params["options"], precision=lax.Precision.HIGHEST)
        return build.again(layer, *layer.operands, options=options) if layer in direct else None

    for graph in program.with_bodies() if direct else ():
        rewrite(graph, [make_direct])


@rule(Op(RESHAPES, "x", where=is_reshape), needs=Freedom.RESHAPE)
def hide_reshape(build: Builder, reshape: Node, x: Value) -> Value | None:
    """Hides our results' shapes from XLA's twin sums, whose order they would change."""
    if reshape.result not in build.graph.analysis(_read_for_twin_sums):
        return None
    if not is_kernel(before_reshapes(x).producer):
        return None
    return build.node(
        lax.optimization_barrier_p, [reshape.result.type], build.again(reshape, x)
    ).result


def _read_for_twin_sums(graph: Graph) -> set[Value]:
    """What those sums read, and the elementwise nodes that lead to them."""
    leading: set[Value] = set()
    read: set[Value] = set()
    for node in reversed(graph.nodes):
        is_sum, leads = (
            node.kind == "reduce_sum" and node.twins,
            not leading.isdisjoint(node.results),
        )
        if is_sum or (leads and is_elementwise(node)):
            leading.update(node.operands)
            read.update(node.operands)
        elif leads and is_reshape(node):
            leading.update(node.operands)
    return read
