"""Finds the equations that a loop could run, and joins those that share arrays into regions."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from jax.extend.core import Literal, primitives

from jax_gradops._dropin.vocabulary import MOVES
from jax_gradops._program.bodies import bodies_of
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, Var, is_ordinary, is_ours
from jax_gradops._program.loops import operations
from jax_gradops._program.views import (
    Pattern,
    before_broadcast,
    constant_of,
    is_reshape,
    is_widening,
    pattern_of,
)


class Read(NamedTuple):
    """An array that a loop reads or computes, from before any reshape or broadcast."""

    source: Var
    # None if it has all of the loop's elements.
    pattern: Pattern | None = None


@dataclass(eq=False, repr=False)
class Node:
    """An equation that a loop runs."""

    equation: JaxprEqn
    # For each operand: a `Read`, or the bits of a constant.
    inputs: list[Read | int]
    elements: int
    sum_pattern: Pattern | None = None
    # For a bfloat16 result that is widened at once, its node. As in XLA, it is not rounded first.
    unrounded: "Node | None" = None
    region: "Node" = field(init=False)  # its first node
    # What it reads that has all of its elements.
    whole_inputs: list[Var] = field(init=False)

    def __post_init__(self) -> None:
        self.whole_inputs = [read.source for read in self.reads if read.pattern is None]

    @property
    def operation(self) -> JaxprEqn:
        """What it computes from its inputs."""
        if self.unrounded:
            return self.unrounded.equation.replace(outvars=self.equation.outvars)
        return self.equation

    @property
    def name(self) -> str:
        return (self.unrounded or self).equation.primitive.name

    @property
    def result(self) -> Var:
        return self.equation.outvars[0]

    @property
    def reads(self) -> list[Read]:
        return [read for read in self.inputs if isinstance(read, Read)]

    @property
    def is_sum(self) -> bool:
        return self.sum_pattern is not None


def find_nodes(
    graph: Graph, editor: Editor, is_wanted: Callable[[JaxprEqn], bool]
) -> dict[Var, Node]:
    """By their results, in the graph's order. `editor` must hold the graph's equations."""
    nodes: dict[Var, Node] = {}
    for equation in graph.equations:
        is_sum = equation.primitive is primitives.reduce_sum_p
        if not (is_sum or operations.is_elementwise(equation)) or not is_wanted(equation):
            continue
        if is_sum:
            node = _sum_node(editor, equation)
        elif is_widening(equation):
            node = _widening_node(editor, equation, nodes)
        else:
            node = _elementwise_node(editor, equation)
        if node:
            nodes[node.result] = node
    _find_regions(list(nodes.values()))
    return nodes


def _widening_node(editor: Editor, equation: JaxprEqn, nodes: dict[Var, Node]) -> Node | None:
    """None if only XLA has the bits from before the rounding."""
    maker = editor.any_producer(equation.invars[0])
    if maker and (inner := nodes.get(equation.invars[0])):
        if inner.name in operations.ROUNDING:
            return Node(equation, inner.inputs, inner.elements, unrounded=inner)
    elif maker and not (maker.primitive.name in MOVES or is_ours(maker) or bodies_of(maker)):
        return None
    return _elementwise_node(editor, equation)


def _elementwise_node(editor: Editor, equation: JaxprEqn) -> Node:
    result = equation.outvars[0].aval
    inputs = [_input(editor, value, result.shape) for value in equation.invars]
    return Node(equation, inputs, result.size)


def _sum_node(editor: Editor, equation: JaxprEqn) -> Node | None:
    terms = equation.invars[0].aval
    if terms.dtype not in operations.FLOATS or is_reshape(equation) or not is_ordinary(equation):
        return None
    kept = ((size, axis not in equation.params["axes"]) for axis, size in enumerate(terms.shape))
    read = _input(editor, equation.invars[0], terms.shape)
    node = Node(equation, [read], terms.size, pattern_of(kept))
    return node if node.whole_inputs else None


def _input(editor: Editor, value: Value, shape: tuple[int, ...]) -> Read | int:
    if (constant := constant_of(editor, value)) is not None:
        return operations.bits_of(constant)
    source, pattern = before_broadcast(editor, value, shape)
    if isinstance(source, Literal):  # An array, which needs a variable in order to be a key.
        literal, source = source, Var(source.aval)
        editor.define([source], primitives.copy_p, literal)
    return Read(source, pattern)


def _find_regions(nodes: list[Node]) -> None:
    touching: dict[Var, list[Node]] = defaultdict(list)
    for node in nodes:
        for value in _whole_arrays(node):
            touching[value].append(node)
    for first in nodes:
        pending = [] if hasattr(first, "region") else [first]
        while pending:
            node = pending.pop()
            node.region = first
            for value in _whole_arrays(node):
                pending += touching.pop(value, ())


def _whole_arrays(node: Node) -> list[Var]:
    made = [] if node.is_sum else [own.result for own in (node, node.unrounded) if own]
    return node.whole_inputs + made
