"""The scheduler. It drafts loops as if they ran all that they can, keeps those that gain time by
the rates of `cost.py`, chains them with layers, and orders all of our kernels.
"""

import math
from collections import defaultdict

from jax_gradops._program.ir.graph import Freedom, Graph
from jax_gradops._program.schedule import buffers, cost, gain
from jax_gradops._program.schedule.chains import find_chains
from jax_gradops._program.schedule.emit import emit
from jax_gradops._program.schedule.joins import write_concatenations
from jax_gradops._program.schedule.loops import Loops
from jax_gradops._program.schedule.recompute import recompute_for_late_readers
from jax_gradops._program.schedule.regions import Member, find_members, rounds
from jax_gradops._program.schedule.rows import chain_rows
from jax_gradops._program.schedule.storage import Storage
from jax_gradops._program.schedule.streaming import Streaming, xla_may_cancel
from jax_gradops._program.schedule.through_views import read_through_views
from jax_gradops._program.twins import groups_of_twins

# Each region, by its first member.
Gains = dict[Member, float]


def schedule(program: Graph) -> None:
    graphs = list(program.with_bodies(Freedom.FULL))
    # Optimisers come second, or their loops would keep the weight gradients from being delayed.
    _make_loops(program, _make_loops(program, graphs, for_updates=False), for_updates=True)
    for graph in graphs:
        write_concatenations(graph)
        read_through_views(graph)
        chain_rows(graph)
        buffers.order_weight_gradients(graph)
        buffers.work_in_place(graph)


def _make_loops(program: Graph, graphs: list[Graph], for_updates: bool) -> list[Graph]:
    """Returns the graphs in which it has passed over some members."""
    drafts, unfinished = {}, []
    for graph in graphs:
        members = find_members(graph)
        own = {v: member for v, member in members.items() if member.is_update == for_updates}
        drafts[graph] = Loops(Storage(graph, own))
        unfinished += [graph] * (len(own) < len(members))
    gains = {r: own for graph, loops in drafts.items() for r, own in _weigh(graph, loops).items()}
    chosen = _choose(program, gains)
    for graph, loops in drafts.items():
        loops.keep(chosen)
        chains = [] if for_updates else find_chains(graph, loops)
        if chains or loops.storage.members:
            chained = (layer for chain in chains for layer in chain.layers)
            delayed = [] if for_updates else recompute_for_late_readers(graph, loops, chained)
            emit(graph, loops, chains, delayed)
    return unfinished


def _weigh(graph: Graph, loops: Loops) -> Gains:
    members, by_region = loops.storage.members.values(), defaultdict(list)
    for loop in loops:
        by_region[loop.region[0]].append(loop)
    runs = cost.CONTROL_FLOW_RUNS if graph.in_control_flow else 1
    gains = {member.region[0]: 0.0 for member in members}
    for region, own in by_region.items():
        gains[region] = runs * gain.of_region(own, graph.analysis(Streaming))
    return gains | {m.region[0]: -math.inf for m in members if xla_may_cancel(m.operation)}


def _choose(program: Graph, gains: Gains) -> set[Member]:
    """A region is taken or left as a whole, and so are all that hold twins of one another."""
    members = {member.result.producer: member for first in gains for member in first.region}
    # For each region, those that share its fate.
    linked = {first: [first] for first in gains}
    for twins, nodes in groups_of_twins(program).items():
        rounding = list(filter(rounds, nodes))
        held = [members[node] for node in rounding if node in members]
        is_with_xla = twins.is_out_of_reach or len(held) < len(rounding)
        # A loop's order of summing depends on the sizes.
        if held and (is_with_xla or len({member.coverage for member in held}) > 1):
            gains[held[0].region[0]] = -math.inf
        for member in held[1:]:
            small, large = sorted((linked[m.region[0]] for m in (held[0], member)), key=len)
            if small is not large:
                large += small
                linked.update(dict.fromkeys(small, large))
    distinct = {id(group): group for group in linked.values()}.values()
    winners = (group for group in distinct if sum(map(gains.__getitem__, group)) > 0)
    return {member for group in winners for first in group for member in first.region}
