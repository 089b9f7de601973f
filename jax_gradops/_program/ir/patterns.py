"""Rules: a pattern of nodes, and a function that builds their replacement.

    @rule(Op("neg", Op("neg", "x")))
    def cancel_negations(build: Builder, outer: Node, x: Value) -> Value | None:
        return x

The function gets a builder, the node that it may replace, and whatever the pattern has named. It
returns the new result, which is reshaped as needed, or None to leave the node.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from jax_gradops._backend import route
from jax_gradops._dropin.vocabulary import PARAMETERS
from jax_gradops._ops.chain.primitives import chain_p
from jax_gradops._ops.loop.primitives import fused_loop_p
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import OPAQUE, Freedom, Graph, Node, Value, remove_unused
from jax_gradops._program.ir.views import before_reshapes, is_kernel, is_reshape

# For each way in which a value matches, the nodes and values that were named.
Matches = Iterator[dict[str, Node | Value]]
Matcher = Callable[[Value], Matches]
# A string matches any value, and names it.
Pattern = Matcher | str

COMMUTATIVE = ("add", "add_any", "mul")


class Op:
    """Matches a node of one of the `kinds`, which spaces separate, or its result.

    Patterns for its first operands follow, or for all of them if it is one of our kernels. Those
    may go by name instead, and then None means that there is no such operand. `where` tests the
    node, and `name` names it.
    """

    def __init__(
        self,
        kinds: str,
        *operands: Pattern,
        name: str | None = None,
        where: Callable[[Node], Any] | None = None,
        **named_operands: Pattern | None,
    ) -> None:
        self.kinds, self._name, self._where = frozenset(kinds.split()), name, where
        self._operands, self._named_operands = operands, named_operands
        ours = (primitive.name for primitive in (*route.SPECS, fused_loop_p, chain_p))
        if unknown := self.kinds.difference(PARAMETERS, ours, [OPAQUE]):
            raise ValueError(f"no node is of the kind {min(unknown)}: see _dropin/vocabulary.py")

    def __call__(self, value: Value) -> Matches:
        return self.match(value.producer)

    def match(self, node: Node) -> Matches:
        if node.kind not in self.kinds or (self._where and not self._where(node)):
            return
        # A replacement could otherwise lose a bias that its pattern never saw.
        if is_kernel(node) and len(self._operands) not in (0, len(node.operands)):
            return
        named = [(p, node.named_operands.get(name)) for name, p in self._named_operands.items()]
        is_either_way = node.kind in COMMUTATIVE and self._operands
        for operands in (node.operands, node.operands[::-1]) if is_either_way else (node.operands,):
            pairs = [*zip(self._operands, operands, strict=False), *named]
            for parts in product(*(_match(pattern, value) for pattern, value in pairs)):
                itself = {self._name: node} if self._name else {}
                yield itself | {name: found for part in parts for name, found in part.items()}


def _match(pattern: Pattern | None, value: Value | None) -> Matches:
    if pattern is None or value is None:
        return iter([{}] if pattern is value else [])
    return iter([{pattern: value}]) if isinstance(pattern, str) else pattern(value)


def reshaped(pattern: Matcher) -> Matcher:
    """Matches before any reshapes."""
    return lambda value: pattern(before_reshapes(value))


def private(pattern: Matcher) -> Matcher:
    """Like `reshaped`, if nothing else reads the value. So it goes when its reader is replaced."""

    def match(value: Value) -> Matches:
        while len(value.readers) == 1 and is_reshape(value.producer):
            value = value.producer.operands[0]
        return pattern(value) if len(value.readers) == 1 else iter([])

    return match


def either(*patterns: Matcher) -> Matcher:
    return lambda value: (found for pattern in patterns for found in pattern(value))


class Rule(NamedTuple):
    pattern: Op
    # Gives a sequence for a node with several results.
    replace: Callable[..., Value | Sequence[Value] | None]
    needs: Freedom


def rule(pattern: Op, needs: Freedom = Freedom.FULL) -> Callable[[Callable[..., Any]], Rule]:
    return lambda replace: Rule(pattern, replace, needs)


def rewrite(graph: Graph, rules: Sequence[Rule]) -> None:
    """Shows the rules each node in order, and each that they make. The first to replace it wins."""
    by_kind = defaultdict(list)
    for allowed in (each for each in rules if each.needs <= graph.freedom):
        for kind in allowed.pattern.kinds:
            by_kind[kind].append(allowed)
    done, pending, is_edited = [], graph.nodes[::-1], False
    while pending:
        node = pending.pop()
        made = _replace(graph, node, by_kind[node.kind]) if node.kind in by_kind else None
        if made is None:
            done.append(node)
        else:
            pending += made[::-1]
            is_edited = True
    if is_edited:
        graph.commit(done)


def rewrite_nodes(
    graph: Graph, nodes: Container[Node], replace: Callable[..., Any], needs: Freedom = Freedom.FULL
) -> None:
    """Gives a rule's function those nodes that a pass has chosen."""
    if kinds := " ".join({node.kind for node in graph.nodes if node in nodes}):
        rewrite(graph, [Rule(Op(kinds, where=nodes.__contains__), replace, needs)])


def _replace(graph: Graph, node: Node, rules: Sequence[Rule]) -> list[Node] | None:
    """The nodes that have taken its place, if any rule applies."""
    for pattern, replace, _ in () if node.is_removed else rules:
        for found in pattern.match(node):
            build = Builder(graph, node)
            results = replace(build, node, **found)
            if results is not None:
                results = [results] if isinstance(results, Value) else results
                for old, new in zip(node.results, results, strict=True):
                    old.replace_by(build.reshape(new, old.shape) if new.size == old.size else new)
                node.remove()
            remove_unused(build.made)
            if results is not None:
                return build.made
    return None
