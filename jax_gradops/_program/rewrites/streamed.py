"""Leaves to XLA the convolutions, pools and pads whose kernels would store what it streams."""

import jax
import jax.numpy as jnp

from jax_gradops._dropin import costs, registry, thresholds
from jax_gradops._dropin.equation import Equation
from jax_gradops._dropin.translation import choose, timed_steps, translate
from jax_gradops._ops.pad.copies import CopyPadOptions
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Graph, Node, Value
from jax_gradops._program.ir.patterns import rewrite_nodes
from jax_gradops._program.rewrites.takeovers import equation_of, leave_to_xla
from jax_gradops._program.schedule import cost
from jax_gradops._program.schedule.streaming import Streaming, bytes_of, is_product

_LAYERS = "conv_general_dilated"
_POOLS = "reduce_window_sum reduce_window_max reduce_window_min"
_PADS = "gradops_pad_repeat"


def leave_streamed(program: Graph) -> None:
    for graph in program.with_bodies(Freedom.FULL):
        layers, pools = (_large_takeovers(graph, kinds) for kinds in (_LAYERS, _POOLS))
        # A layer and its pool are a network's, where speed is worth the array between them.
        left = _storing_too_much(graph, layers, kernels=pools)
        leave_to_xla(graph, left | _storing_too_much(graph, pools, kernels=layers - left))


def leave_streamed_pads(program: Graph) -> None:
    """Of those that no layer has taken in. XLA makes their operand as it copies it."""
    for graph in program.with_bodies(Freedom.FULL):
        pads = {node for node in graph.nodes if node.kind == _PADS and _is_large(node)}
        if pads := {pad for pad in pads if pad.params["options"].implementation is None}:
            xla = Streaming(graph, joins=pads)
            left = {pad for pad in pads if xla.added_bytes(pad.operands[0]) > xla.room(pad)}
            rewrite_nodes(graph, left, _concatenate)


def _is_large(node: Node) -> bool:
    return sum(map(bytes_of, (*node.operands, node.result))) > cost.FREE_BYTES


def _large_takeovers(graph: Graph, kinds: str) -> set[Node]:
    return {
        node
        for node in graph.nodes
        if node.kind in kinds.split()
        and _is_large(node)
        and not isinstance(choose("cpu", equation_of(node, graph.in_control_flow)), str)
    }


def _storing_too_much(graph: Graph, nodes: set[Node], kernels: set[Node]) -> set[Node]:
    """Those of `nodes`, given that the `kernels` are ours."""
    if not nodes:
        return set()
    xla = Streaming(graph, kernels)
    return {
        node
        for node in nodes
        if _added_bytes(xla, node) > xla.room(node)
        and (is_product(node) or not _is_far_faster(equation_of(node, graph.in_control_flow)))
    }


def _added_bytes(xla: Streaming, node: Node) -> int:
    added = sum(map(xla.added_bytes, node.operands))
    # A loop can write over a result that ends in as large an array.
    if bytes_of(xla.end_of(node.result)) < bytes_of(node.result):
        added += xla.added_bytes(node.result)
    # Our kernel takes the maximum of a negated copy.
    if node.kind == "reduce_window_min" and xla.is_stored(node.operands[0]):
        added += bytes_of(node.operands[0])
    return added


def _is_far_faster(equation: Equation) -> bool:
    takeover = registry.ENTRIES[equation.primitive]
    assert isinstance(takeover, registry.Takeover)
    translation = translate(takeover, equation)
    assert not isinstance(translation, str)
    work = {**takeover.xla_work(equation), "layer_bonus": 0}
    ours = costs.our_time(timed_steps(translation, equation), thresholds.THREADS)
    return cost.WORTH_ANY_BYTES * ours < costs.xla_time(work, thresholds.THREADS)


def _concatenate(build: Builder, pad: Node) -> Value | None:
    (x,), options = pad.operands, pad.params["options"]
    if x.shape[0] > 1 or min(*options.low, *options.high) < 0:
        return None
    return build.call(_jnp_pad, [x], options)


def _jnp_pad(options: CopyPadOptions, x: jax.Array) -> jax.Array:
    """Without the axis of problems, since XLA fuses less through a reshape."""
    widths = list(zip(options.low, options.high, strict=True))
    return jnp.pad(x.reshape(x.shape[1:]), widths, options.mode)[None]
