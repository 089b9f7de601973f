"""Gathers the sums and stored values of each stage into loops."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from jax_gradops._ops.loop.code import MOST_INSTRUCTIONS, MOST_OPERANDS, MOST_RESULTS
from jax_gradops._program.loops.box import Sizes, choose_box
from jax_gradops._program.loops.selection import Node, Read
from jax_gradops._program.loops.storage import Storage
from jax_gradops._program.views import Pattern


class Plan:
    """Of one loop: what it makes, what it computes on the way, and what it reads."""

    def __init__(self, storage: Storage, first: Node) -> None:
        self.storage, self.results, self.elements = storage, [first], first.elements
        self.nodes, self.reads, _ = storage.recipes[first]

    def take(self, node: Node) -> bool:
        """Adds a result, if there is room."""
        recipe = self.storage.recipes[node]
        nodes, reads = self.nodes | recipe.nodes, self.reads | recipe.reads
        fits = len(reads) <= MOST_OPERANDS and len(self.results) < MOST_RESULTS
        if not (fits and self.storage.count_instructions(nodes) <= MOST_INSTRUCTIONS):
            return False
        self.nodes, self.reads = nodes, reads
        self.results.append(node)
        return True

    @cached_property
    def operands(self) -> frozenset[Read]:
        return self.reads - {Read(node.result) for node in self.results}

    def patterns(self, operands: Iterable[Read]) -> list[tuple[Pattern, bool]]:
        """Of the operands and then the results, each with whether it is a sum."""
        whole: Pattern = ((self.elements, True),)
        read = [(operand.pattern or whole, False) for operand in operands]
        return read + [(node.sum_pattern or whole, node.is_sum) for node in self.results]

    @cached_property
    def sizes(self) -> Sizes:
        # A twin's order of summing must not depend on what else its loop reads.
        is_twin = self.results[0] in self.storage.twin_sums
        arrays = self.patterns([])[:1] if is_twin else self.patterns(self.operands)
        return choose_box(self.elements, tuple(sorted(arrays)))


def plan_loops(storage: Storage) -> Iterator[Plan]:
    groups = defaultdict(list)
    for node in filter(storage.is_result, storage.nodes.values()):
        apart = node.sum_pattern if node in storage.twin_sums else None
        groups[storage.stage_of(node), node.region, apart].append(node)
    for first, *others in groups.values():
        plan = Plan(storage, first)
        for node in others:
            if not plan.take(node):
                yield plan
                plan = Plan(storage, node)
        yield plan
