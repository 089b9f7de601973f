"""Keeps in float32 the sums that float16 may not hold, where the program divides or widens them.

Also leaves to XLA the float16 layers that are too small a part of their program to gain anything.
"""

from dataclasses import replace

import numpy as np

from jax_gradops._dropin import costs, thresholds
from jax_gradops._ops.conv.xla_time import count_work
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Graph, Node, Value
from jax_gradops._program.ir.patterns import Op, either, reshaped, rewrite_nodes, rule
from jax_gradops._program.ir.views import is_reshape
from jax_gradops._program.rewrites.averages import is_sum
from jax_gradops._program.rewrites.takeovers import equation_of, leave_to_xla
from jax_gradops._program.schedule import cost

_GRADIENTS = ("gradops_conv_input_grad", "gradops_conv_weight_grad")
# Of the time that all other float16 operations would take at best.
_MINOR_SHARE = 0.25


def _gives_float16(node: Node) -> bool:
    return node.result.dtype == np.float16


def _takes_float16(node: Node) -> bool:
    return node.operands[0].dtype == np.float16


_WINDOW_SUM = reshaped(
    either(
        Op("reduce_window_sum", name="total"),
        Op("gradops_avg_pool", where=is_sum, name="total"),
        # As a takeover writes one that it leaves to XLA.
        Op(
            "convert_element_type",
            Op("reduce_window_sum", Op("convert_element_type", where=_takes_float16), name="total"),
        ),
    )
)


def _unrounded(build: Builder, total: Node, shape: tuple[int, ...]) -> Value:
    wide = total.result
    if _gives_float16(total):
        wide = build.again(total, build.convert(total.operands[0], "float32"), dtype="float32")
    return build.reshape(build.convert(wide, "float32"), shape)


def _divided(build: Builder, division: Node, *operands: Value) -> Value:
    wide = (build.convert(value, "float32") for value in operands)
    return build.convert(build.again(division, *wide, dtype="float32"), np.float16)


@rule(Op("div", "x", Op("reduce_sum", name="total"), where=_gives_float16), Freedom.KEEP_SHAPES)
def divide_by_wide_count(build: Builder, division: Node, x: Value, total: Node) -> Value:
    """The gradient of a maximum divides by the number of ties."""
    return _divided(build, division, x, _unrounded(build, total, total.result.shape))


@rule(Op("div", _WINDOW_SUM, "divisor", where=_gives_float16), Freedom.KEEP_SHAPES)
def divide_wide_window_sum(build: Builder, division: Node, total: Node, divisor: Value) -> Value:
    return _divided(build, division, _unrounded(build, total, division.operands[0].shape), divisor)


@rule(Op("convert_element_type", _WINDOW_SUM, where=_takes_float16), Freedom.KEEP_SHAPES)
def widen_window_sum(build: Builder, conversion: Node, total: Node) -> Value | None:
    if conversion.result.dtype not in (np.float32, np.float64):
        return None
    return build.convert(_unrounded(build, total, conversion.result.shape), conversion.result.dtype)


def leave_minor_layers(program: Graph) -> None:
    """XLA runs a float16 layer in float32, and fuses the conversions into the loops round it.

    Round our kernel it makes other loops, some of them scalar and several times slower.
    """
    for graph in program.with_bodies(Freedom.FULL):
        made = {n: v for n in graph.nodes for v in n.results if v.dtype == np.float16}
        layers = {node for node in made if node.kind == "conv_general_dilated"}
        works = (count_work(equation_of(layer, graph.in_control_flow)) for layer in layers)
        time = sum(costs.xla_time({**own, "layer_bonus": 0}, thresholds.THREADS) for own in works)
        others = sum(v.size for n, v in made.items() if n not in layers and not is_reshape(n))
        if layers and time < _MINOR_SHARE * cost.XLA_MOVE * others:
            gradients = {node for node in made if _is_gradient_of(layers, node)}
            leave_to_xla(graph, layers)
            rewrite_nodes(graph, gradients, _with_xla)


def _is_gradient_of(layers: set[Node], node: Node) -> bool:
    """Judged by sizes. These became ours as they were traced, and XLA is slow at grouped ones."""
    if node.kind not in _GRADIENTS or node.twins:
        return False
    options, sizes = node.params["options"], {v.size for v in (*node.operands, node.result)}
    is_plain = options.groups == 1 and options.implementation is None
    return is_plain and any(sizes == {v.size for v in (*n.operands, n.result)} for n in layers)


def _with_xla(build: Builder, layer: Node) -> Value:
    options = replace(layer.params["options"], implementation="xla")
    return build.again(layer, *layer.operands, options=options)
