"""Follows a sharded batch through a graph, as XLA's partitioner will.

A value's *depth* is how many of its slices lie outside the sharded axis: 1 if that axis is the
outermost, so that each device holds one run of the elements. Reshapes keep it. A kernel is divided
among the devices only there. A mistake here would make XLA move data, but changes no result.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from jax_gradops._backend import route
from jax_gradops._backend.shards import Shards, is_replicated, shards_of
from jax_gradops._core.spec import Role
from jax_gradops._dropin.jaxprs import equations_in
from jax_gradops._ops.chain.primitives import Cut, chain_p
from jax_gradops._ops.loop.primitives import divided_arrays, fused_loop_p
from jax_gradops._program.ir.graph import Graph, Node, Value
from jax_gradops._program.ir.views import is_reshape, result_axes

# Values that every device holds whole have none.
Depths = dict[Value, int]
# That of a value that is declared to be sharded, but not as the batch is.
OTHERWISE = -1


def count_shards(graph: Graph) -> int:
    return graph.shards.devices if graph.shards else 1


def is_batch_first(graph: Graph, value: Value) -> bool:
    """Whether a kernel can take it as it lies. On one device, that holds for all."""
    return not graph.shards or graph.analysis(depths_in).get(value) == 1


def shards_for(graph: Graph, arrays: Iterable[Value]) -> Shards | None:
    """How a loop over these arrays runs: divided, unless each device has all of them whole."""
    if graph.shards and graph.analysis(depths_in).keys().isdisjoint(arrays):
        return graph.shards.undivided
    return graph.shards


def place_batch(program: Graph, shardings: Sequence[object]) -> None:
    """Finds a sharded batch: by the shardings of the inputs, or else by those in the program."""
    inner = (own for own, _ in equations_in(program.jaxpr) if own.primitive.name != "shard_map")
    declared = (_declared_sharding(own, out.aval) for own in inner for out in own.outvars)
    program.shards = next(filter(None, map(shards_of, chain(shardings, declared))), None)
    pairs = zip(program.inputs[::-1], shardings[::-1], strict=False)
    program.given_depths = {v: depth for v, own in pairs if (depth := _depth_by(program, v, own))}


def _declared_sharding(step: Any, result_type: Any) -> object:
    is_constraint = step.primitive.name == "sharding_constraint"
    return step.params["sharding"] if is_constraint else getattr(result_type, "sharding", None)


def _depth_by(graph: Graph, value: Value, sharding: object) -> int | None:
    if not graph.shards or is_replicated(sharding):
        return None
    axis = graph.shards.axis_in(sharding)
    return OTHERWISE if axis is None else math.prod(value.shape[:axis])


def depths_in(graph: Graph) -> Depths:
    """Also tells the graph's bodies those of their inputs, so it must come before theirs."""
    depths = dict(graph.given_depths)
    for node in graph.nodes:
        for result, depth in zip(node.results, _of_results(graph, node, depths), strict=True):
            if depth:
                depths[result] = depth
    return depths


def _of_results(graph: Graph, node: Node, depths: Depths) -> Iterator[int | None]:
    if node.bodies and node.bodies[0].shards:
        yield from _through_bodies(node, depths)
        return
    for place, result in enumerate(node.results):
        depth = _depth_by(graph, result, _declared_sharding(node, result.type))
        is_told = node.primitive.name in ("sharding_constraint", "reshard")
        yield depth if depth or is_told else _inherited(node, place, depths)


def _through_bodies(node: Node, depths: Depths) -> Iterator[int | None]:
    def moved(depth: int | None, old: Value, new: Value) -> int | None:
        """A `scan` takes slices along a first axis, and stacks them again."""
        if not depth or depth == OTHERWISE or old.ndim == new.ndim or not old.size:
            return depth
        return depth * new.shape[0] if new.ndim > old.ndim else depth // old.shape[0]

    for body in node.bodies:
        pairs = zip(node.operands[::-1], body.inputs[::-1], strict=False)
        given = {own: depth for v, own in pairs if (depth := moved(depths.get(v), v, own))}
        if given != body.given_depths:
            body.given_depths = given
            body.forget_analyses()
    inside = body.analysis(depths_in)
    outputs = zip(body.end.operands, node.results, strict=True)
    return (moved(inside.get(own), own, result) for own, result in outputs)


def _inherited(node: Node, place: int, depths: Depths) -> int | None:
    result, found = node.results[place], []
    if is_reshape(node):
        return depths.get(node.operands[0])
    if node.primitive in (fused_loop_p, chain_p):
        return 1 if _is_divided(node, len(node.operands) + place) else None
    spec = route.SPECS.get(node.primitive)
    if spec and spec.results[place].role is Role.BATCH_SUM:
        return None
    for number, value in enumerate(node.operands):
        if not value.size:
            continue
        starts = (math.prod(value.shape[:axis]) for axis in range(value.ndim + 1))
        axis = sum(start <= depths.get(value, 0) for start in starts) - 1
        if 0 <= axis < value.ndim and (new := _moved_axis(node, number, axis)) is not None:
            within = depths[value] // math.prod(value.shape[:axis])
            # XLA shards a joined batch, or a part of one, anew along the same axis.
            is_cut = within == 1 and node.kind in ("concatenate", "slice", "split")
            if is_cut or result.shape[new : new + 1] == (value.shape[axis],):
                found.append(math.prod(result.shape[:new]) * within)
    return min(found, default=None)


def _is_divided(node: Node, array: int) -> bool:
    """For one of the operands and then results of a loop or a chain."""
    if node.primitive is chain_p:
        return node.params["chain"].cuts[array] is not Cut.WHOLE
    is_shared = node.params["shards"].devices > 1
    return is_shared and divided_arrays(node.params["loop"], len(node.operands))[array]


def _moved_axis(node: Node, operand: int, axis: int) -> int | None:
    """Where the result has that axis of an operand. None if it is summed over."""
    name, params = node.primitive.name, node.params
    if name == "transpose":
        return list(params["permutation"]).index(axis)
    if name == "broadcast_in_dim":
        return params["broadcast_dimensions"][axis]
    if name == "stack":
        return axis + (axis >= params["axis"])
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        return None if axis in params["axes"] else axis - sum(a < axis for a in params["axes"])
    if name == "conv_general_dilated":
        numbers = params["dimension_numbers"]
        return numbers.out_spec[operand] if axis == numbers[operand][0] else None
    if name == "dot_general":
        places = (place for place, own in enumerate(result_axes(node)) if own.get(operand) == axis)
        return next(places, None)
    return axis
