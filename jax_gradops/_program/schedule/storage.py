"""Decides when each member is due, and which are stored rather than computed again."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from jax_gradops._ops.loop.code import MOST_INSTRUCTIONS, MOST_OPERANDS
from jax_gradops._program.codegen import instructions
from jax_gradops._program.codegen.box import fit
from jax_gradops._program.ir.graph import Graph, Node, Value
from jax_gradops._program.ir.views import Coverage, before_reshapes, is_reshape
from jax_gradops._program.schedule import cost
from jax_gradops._program.schedule.regions import Member, Read

# A value whose recipe is longer is stored. So every node fits in a loop together with the recipes
# of its operands. None has more than three that are not constants, and the longest polynomial has
# fewer instructions than this.
_MOST_OPERANDS_OF_A_NODE, _MOST_INSTRUCTIONS_OF_A_NODE = 3, 62
_LONGEST_RECIPE = (MOST_INSTRUCTIONS - _MOST_INSTRUCTIONS_OF_A_NODE) // _MOST_OPERANDS_OF_A_NODE
_MOST_READS = MOST_OPERANDS // _MOST_OPERANDS_OF_A_NODE


class Recipe(NamedTuple):
    """What a loop needs to compute a value from arrays in memory."""

    members: frozenset[Member]
    reads: frozenset[Read]
    # How many of those are whole, and read by nothing else.
    private_reads: int


class Storage:
    """A node's *level* is the length of the longest path that leads to it, in steps that no loop
    can hold: kernels, XLA's operations, sums and broadcasts.

    Members of one level depend on each other at most elementwise, so one loop can make them.
    """

    def __init__(self, graph: Graph, members: dict[Value, Member]) -> None:
        self.members = members
        # The first level at which a loop can read each value.
        self.ready: dict[Value, int] = defaultdict(int)
        self.levels = self._find_levels(graph)
        self.stored = self._find_read_outside(graph)
        self.lengths = {
            m: 1 if m.is_sum else instructions.count_instructions(m.operation, m.result.dtype)
            for m in members.values()
        }
        self.recipes: dict[Member, Recipe] = {}
        self._readers = self._count_readers()
        shared = self._find_needed_at_several_levels()
        twin_sums = defaultdict(list)
        for member in filter(is_twin_sum, members.values()):
            twin_sums[member.whole_reads[0]].append(member.coverage or ())
        for value, member in members.items():
            recipe = self.recipes[member] = self._recipe(member)
            is_too_long = self.length_of(recipe.members) > _LONGEST_RECIPE
            if (
                is_too_long
                or len(recipe.reads) > _MOST_READS
                or (member in shared and _storing_gain(recipe) > 0)
                or any(_misfits(recipe, total) for total in twin_sums.get(value, ()))
            ):
                self.stored.add(value)

    def is_result(self, member: Member) -> bool:
        """Whether a loop writes it."""
        return member.is_sum or member.result in self.stored

    def computed(self, read: Read | int) -> Member | None:
        """The member that gives this input, unless it is in memory."""
        if not isinstance(read, Read) or read.coverage is not None:
            return None
        member = self.members.get(read.source)
        return None if member is None or self.is_result(member) else member

    def member_for(self, node: Node) -> Member | None:
        return self.members.get(node.result) if node.results else None

    def length_of(self, members: frozenset[Member]) -> int:
        """In instructions, at most."""
        return sum(map(self.lengths.__getitem__, members))

    def _find_levels(self, graph: Graph) -> dict[Node, int]:
        ready, levels, last_effect = self.ready, {}, 0
        for node in graph.nodes:
            if member := self.member_for(node):
                level = max((ready[r.source] + bool(r.coverage) for r in member.reads), default=0)
                levels[node], ready[node.result] = level, level + member.is_sum
                continue
            level = 1 + max((ready[value] for value in node.operands), default=0)
            if node.effects:
                level = last_effect = max(level, last_effect + 1)
            levels[node] = level
            ready.update(dict.fromkeys(node.results, level))
        return levels

    def _find_read_outside(self, graph: Graph) -> set[Value]:
        values: list[Value] = []
        for node in (*graph.nodes, graph.end):
            if member := self.member_for(node):
                values += (read.source for read in member.reads if read.coverage)
            elif not is_reshape(node):
                values += node.operands
        return set(map(before_reshapes, values))

    def _count_readers(self) -> Counter[Value]:
        """Only those that are needed themselves, as a value that is only read unrounded is not."""
        readers: Counter[Value] = Counter()
        for member in reversed(self.members.values()):
            if self.is_result(member) or readers[member.result]:
                readers.update(set(member.whole_reads))
        return readers

    def _find_needed_at_several_levels(self) -> set[Member]:
        spans: dict[Member, tuple[int, int]] = {}
        for member in reversed(self.members.values()):
            own = self.levels[member.result.producer]
            if span := (own, own) if self.is_result(member) else spans.get(member):
                for inner in filter(None, map(self.computed, member.reads)):
                    first, last = spans.get(inner, span)
                    spans[inner] = min(first, span[0]), max(last, span[1])
        return {m for m, (a, b) in spans.items() if a < b and self._readers[m.result] > 1}

    def _recipe(self, member: Member) -> Recipe:
        members, reads, private = {member}, set[Read](), 0
        for read in set(member.reads):
            is_private = read.coverage is None and self._readers[read.source] == 1
            if inner := self.computed(read):
                members |= self.recipes[inner].members
                reads |= self.recipes[inner].reads
                private += is_private * self.recipes[inner].private_reads
            else:
                reads.add(read)
                private += is_private and read.source not in self.stored
        return Recipe(frozenset(members), frozenset(reads), private)


def is_twin_sum(member: Member) -> bool:
    return member.is_sum and bool(member.operation.twins)


def count_functions(members: frozenset[Member] | set[Member]) -> int:
    return sum(member.operation.kind in instructions.FUNCTIONS for member in members)


def _storing_gain(recipe: Recipe) -> float:
    whole_reads = sum(read.coverage is None for read in recipe.reads)
    return cost.storing_gain(whole_reads, recipe.private_reads, count_functions(recipe.members) > 0)


def _misfits(recipe: Recipe, total: Coverage) -> bool:
    """Whether a twin sum's box, which the sum alone decides, cannot hold what its terms need."""
    sizes = cost.cheapest_box(math.prod(size for size, _ in total), ((total, True),))
    return not all(
        fit(r.coverage, sizes, is_sum=False).is_exact for r in recipe.reads if r.coverage
    )
