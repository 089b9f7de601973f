"""Writes out the convolutions and pools that get our kernels, so that later passes can see in."""

from collections.abc import Container
from functools import cache, partial

from jax_gradops._dropin import registry
from jax_gradops._dropin.equation import Equation, StridesForXla
from jax_gradops._dropin.translation import choose
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Graph, Node, Value
from jax_gradops._program.ir.patterns import Op, Rule, rewrite, rewrite_nodes
from jax_gradops._program.ir.views import is_kernel
from jax_gradops._program.twins import Twins, groups_of_twins


def equation_of(node: Node, in_control_flow: bool = False) -> Equation:
    operands, items = tuple(value.type for value in node.operands), tuple(node.params.items())
    return Equation(node.primitive, operands, node.result.type, items, False, in_control_flow)


def leave_to_xla(graph: Graph, nodes: Container[Node]) -> None:
    """Unless a twin of one gets our kernel."""

    def mark(build: Builder, node: Node) -> Value:
        strides = StridesForXla(node.params["window_strides"])
        return build.again(node, *node.operands, window_strides=strides)

    rewrite_nodes(graph, nodes, mark)


def write_out_takeovers(program: Graph) -> None:
    """Twins get our kernel if any one of them does."""
    taken = (p.name for p, own in registry.ENTRIES.items() if isinstance(own, registry.Takeover))
    pattern, chosen = Op(" ".join(taken)), cache(partial(choose, "cpu"))

    def write_out(required: Container[Twins], build: Builder, node: Node) -> Value | None:
        run = chosen(equation_of(node, build.graph.in_control_flow), node.twins not in required)
        result = None if isinstance(run, str) else build.call(run, node.operands)
        return result if any(map(is_kernel, build.made)) else None

    def run_with(required: Container[Twins]) -> None:
        for graph in program.with_bodies():
            rewrite(graph, [Rule(pattern, partial(write_out, required), Freedom.RESHAPE)])

    run_with(())
    if ours := {t for t, nodes in groups_of_twins(program).items() if any(map(is_kernel, nodes))}:
        run_with(ours)
