"""Makes an activation again for the weight gradient that reads it, rather than keep it until then.

The backward pass of a norm or an activation reads all that the forward pass did, so one more result
of that loop halves the memory that a layer holds.
"""

from collections import defaultdict
from collections.abc import Iterable

from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Graph, Node, Value
from jax_gradops._program.ir.views import before_reshapes, readers_of
from jax_gradops._program.schedule.loops import Loops

# The loop comes at most this many levels after the reader could have run.
_MOST_DELAY = 8


def recompute_for_late_readers(graph: Graph, loops: Loops, chained: Iterable[Node]) -> list[Node]:
    """Returns the readers that were given a copy, and the reshapes that they need."""
    storage, levels = loops.storage, loops.storage.levels
    # Some loop or chain needs these, so to delay them could make a cycle.
    urgent = graph.ancestors([*chained, *(value.producer for value in storage.members)])
    read_at: dict[Value, set[int]] = defaultdict(set)
    read_whole_at: dict[Value, set[int]] = defaultdict(set)
    for loop in loops:
        for source, coverage in loop.reads:
            read_at[source].add(loop.level)
            read_whole_at[source].update([] if coverage or loop.fixed_box else [loop.level])

    changed: list[Node] = []
    for value, member in reversed(storage.members.items()):
        readers = readers_of(value) if value in storage.stored and not member.is_sum else []
        late = [reader for reader in readers if reader not in urgent]
        if not late or graph.end in late:
            continue
        due = min(levels[reader] for reader in late)
        others = (levels[r] for r in readers if r in urgent and not storage.member_for(r))
        sources = [read.source for read in storage.recipes[member].reads if read.coverage is None]
        # The levels at which a loop reads all that the value is made from anyway.
        in_reach = range(due, due + _MOST_DELAY + 1)
        hosts = [level for level in in_reach if all(level in read_whole_at[s] for s in sources)]
        if not (sources and hosts) or max([*others, *read_at[value]], default=0) >= due:
            continue
        copy = loops.add_copy(member, hosts[0])
        for reader in dict.fromkeys(late):
            build = Builder(graph, reader)
            for operand in [own for own in reader.operands if before_reshapes(own) is value]:
                reader.read_instead(operand, build.reshape(copy, operand.shape))
            changed += [*build.made, reader]
    return changed
