"""Estimates the time that a region gains by running in loops, rather than with XLA.

Loops gain by making several results in one pass over memory, where XLA makes one. They lose by what
must be stored at their edges, and by what does not suit their box.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from jax_gradops._program.codegen.box import fit
from jax_gradops._program.ir.graph import Value
from jax_gradops._program.schedule import cost, regions
from jax_gradops._program.schedule.chains import gains_by_chain
from jax_gradops._program.schedule.joins import is_part
from jax_gradops._program.schedule.loops import Loop
from jax_gradops._program.schedule.regions import Read
from jax_gradops._program.schedule.storage import count_functions
from jax_gradops._program.schedule.streaming import Streaming, bytes_of
from jax_gradops._program.schedule.through_views import is_part_in_place

# A region with only broadcasts, such as a norm in inference, must be this many times larger.
_LARGE_FACTOR = 64


def of_region(loops: Sequence[Loop], xla: Streaming) -> float:
    made = {member.result for loop in loops for member in loop.results}
    given = {read.source for loop in loops for read in loop.operands} - made
    added = sum(xla.added_bytes(value) for value in given if not is_part_in_place(value))
    if added + max(_added_bytes(loop, xla) for loop in loops) > xla.allowance:
        return -math.inf
    passed_on = _floats(v for v in made if xla.is_streamed_once(v) and not is_part(v))
    edges = cost.EDGE_IN * cost.floats_in(added) + cost.EDGE_OUT * passed_on
    gain = _xla_time(loops, xla) - sum(map(_time, loops)) - edges
    return gain if suits_loops(loops) else min(gain, -cost.CALL * len(loops))


def suits_loops(loops: Sequence[Loop]) -> bool:
    """XLA is as fast on the rest: on plain arithmetic, or on nothing but broadcasts."""
    reads = {read for loop in loops for read in loop.operands}
    members = {member for loop in loops for member in loop.members}
    elements = loops[0].elements
    if elements < regions.LEAST_ELEMENTS or all(read.coverage for read in reads):
        return False
    if loops[0].region[0].is_update or any(gains_by_chain(read.source.producer) for read in reads):
        return True
    coverages = [member.coverage for member in members]
    if elements >= _LARGE_FACTOR * regions.LEAST_ELEMENTS:
        coverages += [read.coverage for read in reads]
    return count_functions(members) > 0 or any(own and len(own) > 1 for own in coverages)


def _is_written(value: Value, xla: Streaming) -> bool:
    return xla.is_stored(value) or is_part(value)


def _floats(values: Iterable[Value]) -> float:
    return cost.floats_in(sum(map(bytes_of, values)))


def _added_bytes(loop: Loop, xla: Streaming) -> int:
    results = (m.result for m in loop.results if not _is_written(m.result, xla))
    box = loop.box()
    fits = (fit(own, box, is_sum) for own, is_sum in loop.arrays(loop.operands))
    misfits = sum(4 * math.prod(own.in_loop) for own in fits if not own.is_exact)
    return sum(map(bytes_of, results)) + misfits


def _time(loop: Loop) -> float:
    arrays = [read.source for read in loop.operands] + [member.result for member in loop.results]
    box = loop.box()
    partial = (a for a in loop.arrays(loop.operands) if not all(has for _, has in a[0]))
    functions = cost.FUNCTION * loop.elements * count_functions(loop.members)
    misfits = sum(cost.in_box(*array, box) for array in partial)
    return cost.CALL + cost.MOVE * _floats(arrays) + functions + misfits


def _xla_time(loops: Sequence[Loop], xla: Streaming) -> float:
    passes = defaultdict(list)
    for loop in loops:
        for member in loop.results:
            # What follows a sum over the batch cannot find its terms in the cache.
            spans_batch = member.coverage and not member.coverage[0][1]
            passes[xla.end_of(member.result), loop if spans_batch else None].append(member)
    time, recipes = 0.0, loops[0].storage.recipes
    for results in passes.values():
        members = {inner for member in results for inner in recipes[member].members}
        reads = {read for member in results for read in recipes[member].reads}
        arrays = [read.source for read in reads - {Read(member.result) for member in results}]
        arrays += [member.result for member in results if _is_written(member.result, xla)]
        time += cost.XLA_CALL + cost.XLA_MOVE * _floats(arrays)
        time += cost.FUNCTION * loops[0].elements * count_functions(members)
    return time
