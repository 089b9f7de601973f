"""Decides when each value of the loops is due, and which are stored rather than computed again."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from jax_gradops._ops.loop.code import MOST_INSTRUCTIONS, MOST_OPERANDS
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Var, variables
from jax_gradops._program.loops import operations
from jax_gradops._program.loops.box import reorders_sum
from jax_gradops._program.loops.selection import Node, Read
from jax_gradops._program.views import before_reshapes, is_reshape

# A value that depends on more than this is stored, so that any equation fits in a loop. None has
# more than three operands that are not constants.
_MOST_INSTRUCTIONS, _MOST_READS = MOST_INSTRUCTIONS // 3 - 20, MOST_OPERANDS // 3


class Recipe(NamedTuple):
    """What a loop needs to compute a value from arrays in memory."""

    nodes: frozenset[Node]
    reads: frozenset[Read]
    # The whole arrays among those that nothing else reads.
    private_reads: int


class Storage:
    """A value's stage is the length of the longest chain of other operations that leads to it.

    Values of one stage cannot depend on each other except elementwise, so one loop can make them.
    """

    def __init__(
        self, graph: Graph, editor: Editor, nodes: dict[Var, Node], twin_sums: set[Node]
    ) -> None:
        self.nodes, self.twin_sums = nodes, twin_sums
        self.stages = self._find_stages(graph)
        self.stored = self._find_read_outside(graph, editor)
        self.lengths = {
            node: operations.most_instructions(node.operation) if not node.is_sum else 1
            for node in nodes.values()
        }
        self.recipes: dict[Node, Recipe] = {}
        self._readers = self._count_readers()
        shared = self._find_needed_at_several_stages()
        twin_patterns = defaultdict(list)
        for node in twin_sums:
            twin_patterns[node.whole_inputs[0]].append(node.sum_pattern or ())
        for node in nodes.values():
            recipe = self.recipes[node] = self._recipe(node)
            pairs = product(twin_patterns.get(node.result, ()), (r.pattern for r in recipe.reads))
            if any(pattern and reorders_sum(pattern, own) for own, pattern in pairs):
                self.stored.add(node.result)
            if self._is_too_long(recipe) or (node in shared and _is_worth_storing(recipe)):
                self.stored.add(node.result)

    def node_of(self, equation: JaxprEqn) -> Node | None:
        return self.nodes.get(equation.outvars[0]) if equation.outvars else None

    def stage_of(self, node: Node) -> int:
        return self.stages[node.equation]

    def store_again(self, node: Node, stage: int) -> Var:
        """Adds a result with the same value as a stored one, to a loop of a later stage."""
        value = Var(node.result.aval)
        again = self.nodes[value] = replace(node, equation=node.equation.replace(outvars=[value]))
        self.stages[again.equation], again.region = stage, node.region
        self.lengths[again], self.recipes[again] = self.lengths[node], self.recipes[node]
        self.stored.add(value)
        return value

    def is_result(self, node: Node) -> bool:
        return node.is_sum or node.result in self.stored

    def computed(self, read: Read | int) -> Node | None:
        """The node that gives this input, unless it is in memory."""
        if not isinstance(read, Read) or read.pattern is not None:
            return None
        node = self.nodes.get(read.source)
        return None if node is None or self.is_result(node) else node

    def count_instructions(self, nodes: frozenset[Node]) -> int:
        return sum(map(self.lengths.__getitem__, nodes))

    def _find_stages(self, graph: Graph) -> dict[JaxprEqn, int]:
        ready: dict[Var, int] = defaultdict(int)
        stages, last_effect = {}, 0
        for equation in graph.equations:
            if node := self.node_of(equation):
                stage = max((ready[r.source] + bool(r.pattern) for r in node.reads), default=0)
                stages[equation], ready[node.result] = stage, stage + node.is_sum
                continue
            stage = 1 + max((ready[value] for value in variables(equation.invars)), default=0)
            if equation.effects:
                stage = last_effect = max(stage, last_effect + 1)
            stages[equation] = stage
            ready.update(dict.fromkeys(equation.outvars, stage))
        return stages

    def _find_read_outside(self, graph: Graph, editor: Editor) -> set[Var]:
        values = list(graph.outputs)
        for equation in graph.equations:
            if node := self.node_of(equation):
                values += (read.source for read in node.reads if read.pattern)
            elif not is_reshape(equation):
                values += equation.invars
        return set(variables(before_reshapes(editor, value) for value in values))

    def _count_readers(self) -> Counter[Var]:
        """A value that is only read unrounded is not needed itself."""
        readers: Counter[Var] = Counter()
        for node in reversed(self.nodes.values()):
            if self.is_result(node) or readers[node.result]:
                readers.update(set(node.whole_inputs))
        return readers

    def _find_needed_at_several_stages(self) -> set[Node]:
        spans: dict[Node, tuple[int, int]] = {}
        for node in reversed(self.nodes.values()):
            if not (self.is_result(node) or node in spans):
                continue
            own = self.stage_of(node)
            first, last = (own, own) if self.is_result(node) else spans[node]
            for inner in filter(None, map(self.computed, node.inputs)):
                earliest, latest = spans.get(inner, (first, last))
                spans[inner] = min(first, earliest), max(last, latest)
        return {
            n for n, (first, last) in spans.items() if first < last and self._readers[n.result] > 1
        }

    def _recipe(self, node: Node) -> Recipe:
        nodes, reads, private = {node}, set[Read](), 0
        for read in set(node.reads):
            is_private = read.pattern is None and self._readers[read.source] == 1
            if inner := self.computed(read):
                nodes |= self.recipes[inner].nodes
                reads |= self.recipes[inner].reads
                private += is_private * self.recipes[inner].private_reads
            else:
                reads.add(read)
                private += is_private and read.source not in self.stored
        return Recipe(frozenset(nodes), frozenset(reads), private)

    def _is_too_long(self, recipe: Recipe) -> bool:
        too_many = self.count_instructions(recipe.nodes) > _MOST_INSTRUCTIONS
        return too_many or len(recipe.reads) > _MOST_READS


def _is_worth_storing(recipe: Recipe) -> bool:
    whole_reads = sum(read.pattern is None for read in recipe.reads)
    # It moves less memory, as for a residual sum.
    if recipe.private_reads >= 2 or whole_reads >= 3:
        return True
    # Or it is slow to compute and can take an operand's place, as the gradient through a SiLU.
    names = (node.name for node in recipe.nodes)
    return whole_reads == 2 and not operations.FUNCTIONS.keys().isdisjoint(names)
