"""Estimates what a region gains by running in loops, rather than with XLA.

Loops gain by making several results in one pass over memory, where XLA makes one. They lose by what
must be stored at their edges, and by what does not suit their box. The unit of time is a *move*: to
read or write one float32. The rates come from `python -m benchmarks.programs`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from jax_gradops._program.graph import Graph
from jax_gradops._program.loops import box, operations
from jax_gradops._program.loops.plan import Plan, plan_loops
from jax_gradops._program.loops.selection import Node, Read
from jax_gradops._program.loops.storage import Storage
from jax_gradops._program.streaming import Streaming, bytes_of

# With fewer elements, a call costs more than XLA's own code.
LEAST_ELEMENTS = 2**13
# A chain with only broadcasts, such as a norm in inference, must be this many times larger.
_LARGE_FACTOR = 64
# A call of ours, one of XLA's, and a move of XLA's, which seldom works in place.
_CALL, _XLA_CALL, _XLA_MOVE = 16_000, 8_000, 1.25
# For each element: a function such as `exp`, an operand that XLA must store for a loop, and a
# result that it must read back.
_FUNCTION, _EDGE_IN, _EDGE_OUT = 1, 3, 2
# A guess at how often a loop or a branch runs.
_REPEATS = 16


def estimate(graph: Graph, storage: Storage, in_control_flow: bool) -> dict[Node, float]:
    """For each region."""
    gains = {node.region: 0.0 for node in storage.nodes.values()}
    plans = defaultdict(list)
    for plan in plan_loops(storage):
        plans[plan.results[0].region].append(plan)
    if plans:
        streaming, repeats = Streaming(graph), _REPEATS if in_control_flow else 1
        gains |= {region: repeats * of_region(own, streaming) for region, own in plans.items()}
    return gains


def of_region(plans: Sequence[Plan], streaming: Streaming) -> float:
    made = {node.result for plan in plans for node in plan.results}
    given = {read.source for plan in plans for read in plan.operands} - made
    added = sum(map(streaming.added_bytes, given))
    if added + max(_added_bytes(plan, streaming) for plan in plans) > streaming.allowance:
        return -math.inf
    passed_on = sum(map(bytes_of, filter(streaming.is_streamed_once, made)))
    edges = (_EDGE_IN * added + _EDGE_OUT * passed_on) / 4
    gain = _xla_time(plans, streaming) - sum(map(_time, plans)) - edges
    return gain if suits_loops(plans) else min(gain, -_CALL * len(plans))


def suits_loops(plans: Sequence[Plan]) -> bool:
    """XLA is as fast on the rest: on an optimiser's step, or on nothing but broadcasts."""
    reads = {read for plan in plans for read in plan.operands}
    nodes = {node for plan in plans for node in plan.nodes}
    elements = plans[0].elements
    if elements < LEAST_ELEMENTS or all(read.pattern for read in reads):
        return False
    patterns = [node.sum_pattern for node in nodes]
    if elements >= _LARGE_FACTOR * LEAST_ELEMENTS:
        patterns += [read.pattern for read in reads]
    return _count_functions(nodes) > 0 or any(own and len(own) > 1 for own in patterns)


def _added_bytes(plan: Plan, streaming: Streaming) -> int:
    results = (node.result for node in plan.results if not streaming.is_stored(node.result))
    fits = (box.fit(own, plan.sizes, is_sum) for own, is_sum in plan.patterns(plan.operands))
    return sum(map(bytes_of, results)) + sum(4 * math.prod(f.wide) for f in fits if f.own != f.wide)


def _time(plan: Plan) -> float:
    arrays = [read.source for read in plan.operands] + [node.result for node in plan.results]
    others = (a for a in plan.patterns(plan.operands) if not all(has for _, has in a[0]))
    unsuited = sum(box.cost(*array, plan.sizes) for array in others)
    functions = _FUNCTION * plan.elements * _count_functions(plan.nodes)
    return _CALL + sum(map(bytes_of, arrays)) / 4 + unsuited + functions


def _xla_time(plans: Sequence[Plan], streaming: Streaming) -> float:
    passes = defaultdict(list)
    for plan in plans:
        for node in plan.results:
            # What follows a sum over the batch cannot find its terms in the cache.
            spans_batch = node.sum_pattern and not node.sum_pattern[0][1]
            passes[streaming.end_of(node.result), plan if spans_batch else None].append(node)
    time, recipes = 0.0, plans[0].storage.recipes
    for results in passes.values():
        nodes = {inner for node in results for inner in recipes[node].nodes}
        reads = {read for node in results for read in recipes[node].reads}
        arrays = [read.source for read in reads - {Read(node.result) for node in results}]
        arrays += [node.result for node in results if streaming.is_stored(node.result)]
        time += _XLA_CALL + _XLA_MOVE * sum(map(bytes_of, arrays)) / 4
        time += _FUNCTION * plans[0].elements * _count_functions(nodes)
    return time


def _count_functions(nodes: Iterable[Node]) -> int:
    return sum(node.name in operations.FUNCTIONS for node in nodes)
