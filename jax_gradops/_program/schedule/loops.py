"""Gathers the sums and stored values of each level into loops."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from jax.extend.core import Var

from jax_gradops._ops.loop.code import MOST_INSTRUCTIONS, MOST_OPERANDS, MOST_RESULTS
from jax_gradops._program.codegen.box import Sizes
from jax_gradops._program.ir.graph import Value
from jax_gradops._program.ir.views import Coverage
from jax_gradops._program.schedule.cost import cheapest_box
from jax_gradops._program.schedule.regions import Member, Read
from jax_gradops._program.schedule.storage import Storage, is_twin_sum


class Loop:
    """What one loop makes, what it computes on the way, and what it reads."""

    def __init__(self, storage: Storage, first: Member, level: int) -> None:
        self.storage, self.results, self.level = storage, [first], level
        self.elements, self.region = first.elements, first.region
        self.members, self.reads, _ = storage.recipes[first]
        self.fixed_box: Sizes | None = None  # by its chain

    def take(self, result: Member) -> bool:
        """Adds a result, if there is room."""
        recipe = self.storage.recipes[result]
        members, reads = self.members | recipe.members, self.reads | recipe.reads
        fits = len(reads) <= MOST_OPERANDS and len(self.results) < MOST_RESULTS
        if not (fits and self.storage.length_of(members) <= MOST_INSTRUCTIONS):
            return False
        self.members, self.reads = members, reads
        self.results.append(result)
        return True

    @property
    def operands(self) -> frozenset[Read]:
        return self.reads - {Read(member.result) for member in self.results}

    def arrays(self, operands: Iterable[Read]) -> list[tuple[Coverage, bool]]:
        """The coverage of these operands and then of the results, and whether each is a sum."""
        whole: Coverage = ((self.elements, True),)
        read = [(operand.coverage or whole, False) for operand in operands]
        return read + [(member.coverage or whole, member.is_sum) for member in self.results]

    def box(self) -> Sizes:
        # A twin's order of summing must not depend on what else its loop reads.
        arrays = self.arrays([])[:1] if is_twin_sum(self.results[0]) else self.arrays(self.operands)
        return self.fixed_box or cheapest_box(self.elements, tuple(sorted(arrays)))


class Loops:
    """Those of one graph."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._groups: dict[tuple[int, Member, Coverage | None], list[Loop]] = {}
        self._alone: list[Loop] = []
        for member in filter(storage.is_result, storage.members.values()):
            self._add(member, storage.levels[member.result.producer])

    def __iter__(self) -> Iterator[Loop]:
        return (loop for group in (*self._groups.values(), self._alone) for loop in group)

    def keep(self, chosen: set[Member]) -> None:
        """Leaves all other members to XLA."""
        self._groups = {key: own for key, own in self._groups.items() if key[1] in chosen}
        self.storage.members = {v: m for v, m in self.storage.members.items() if m in chosen}

    def add_copy(self, member: Member, level: int) -> Value:
        """Has a loop of this level compute a stored value again."""
        self._add(copy := self._copy(member), level)
        return copy.result

    def add_alone(self, member: Member, level: int, box: Sizes) -> Loop:
        """A loop that computes a value again, and nothing else."""
        self._alone.append(loop := Loop(self.storage, self._copy(member), level))
        loop.fixed_box = box
        return loop

    def drop(self, member: Member) -> None:
        """For a stored value that nothing needs any longer."""
        level = self.storage.levels[member.result.producer]
        self.storage.stored.remove(member.result)
        for loop in self._groups.pop((level, member.region[0], None)):
            for result in (own for own in loop.results if own is not member):
                self._add(result, level)

    def _copy(self, member: Member) -> Member:
        copy = replace(member, result=Value(Var(member.result.type)))
        self.storage.recipes[copy] = self.storage.recipes[member]
        return copy

    def _add(self, result: Member, level: int) -> None:
        # A twin sum gets a loop with its like alone, so that nothing else decides its box.
        apart = result.coverage if is_twin_sum(result) else None
        group = self._groups.setdefault((level, result.region[0], apart), [])
        if not (group and group[-1].fixed_box is None and group[-1].take(result)):
            group.append(Loop(self.storage, result, level))
