"""Chooses the equations that loops will run.

Elementwise equations and sums that share arrays form a region, which is taken or left as a whole.
So no value is computed both by a loop and by XLA, which might round it differently: the gradient of
`maximum(x, y)` tests whether the result equals `x`.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from jax.extend.core import Literal, primitives

from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, Var, is_ordinary
from jax_gradops._program.loops import operations
from jax_gradops._program.views import (
    Pattern,
    before_broadcast,
    constant_of,
    is_reshape,
    pattern_of,
)

# With fewer elements, a call costs more than XLA's own code.
LEAST_ELEMENTS = 2**13
# A chain with only broadcasts, such as a norm in inference, must be this many times larger.
_LARGE_FACTOR = 64
# Rows shorter than this, with a value or a sum for each, are slow in a loop.
_LEAST_ROW = 8


class Read(NamedTuple):
    """An array that a loop reads or computes, from before any reshape or broadcast."""

    source: Var
    # None if it has all of the loop's elements.
    pattern: Pattern | None = None


@dataclass(eq=False)
class Node:
    """An equation that a loop runs."""

    equation: JaxprEqn
    # For each operand: a `Read`, or the bits of a constant.
    inputs: list[Read | int]
    elements: int
    sum_pattern: Pattern | None = None
    region: "Node | None" = None  # its first node
    # What it reads that has all of its elements.
    whole_inputs: list[Var] = field(init=False)

    def __post_init__(self) -> None:
        reads = (read for read in self.inputs if isinstance(read, Read))
        self.whole_inputs = [read.source for read in reads if read.pattern is None]

    @property
    def result(self) -> Var:
        return self.equation.outvars[0]

    @property
    def is_sum(self) -> bool:
        return self.sum_pattern is not None

    @property
    def patterns(self) -> list[tuple[Pattern, bool]]:
        """Of what it repeats or sums, each with whether it is the sum."""
        if self.sum_pattern is not None:
            return [(self.sum_pattern, True)]
        return [(r.pattern, False) for r in self.inputs if isinstance(r, Read) and r.pattern]


def select(graph: Graph, editor: Editor) -> dict[Var, Node]:
    """By their results, in the graph's order. `editor` must hold the graph's equations."""
    nodes = [node for equation in graph.equations if (node := _node_of(editor, equation))]
    _find_regions(nodes)
    wanted = {node.region for node in nodes if _gains(node)}
    wanted -= {node.region for node in nodes if _has_short_rows(node)}
    return {node.result: node for node in nodes if node.region in wanted}


def _node_of(editor: Editor, equation: JaxprEqn) -> Node | None:
    if equation.primitive is primitives.reduce_sum_p:
        return _sum_node(editor, equation)
    if not operations.is_elementwise(equation):
        return None
    result = equation.outvars[0].aval
    if result.size < LEAST_ELEMENTS:
        return None
    inputs = [_input(editor, value, result.shape) for value in equation.invars]
    return Node(equation, inputs, result.size)


def _sum_node(editor: Editor, equation: JaxprEqn) -> Node | None:
    terms = equation.invars[0].aval
    if terms.size < LEAST_ELEMENTS or terms.dtype not in operations.FLOATS:
        return None
    if is_reshape(equation) or not is_ordinary(equation):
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
        pending = [first] if first.region is None else []
        while pending:
            node = pending.pop()
            node.region = first
            for value in _whole_arrays(node):
                pending += touching.pop(value, ())


def _whole_arrays(node: Node) -> list[Var]:
    return node.whole_inputs if node.is_sum else [*node.whole_inputs, node.result]


def _gains(node: Node) -> bool:
    """XLA is as fast on the rest, such as an optimiser's step, and updates weights in place."""
    if node.equation.primitive.name in operations.SLOW_IN_XLA:
        return True
    is_large = node.elements >= _LARGE_FACTOR * LEAST_ELEMENTS
    return any(len(pattern) > 1 and (is_sum or is_large) for pattern, is_sum in node.patterns)


def _has_short_rows(node: Node) -> bool:
    return any(
        pattern[-1][0] < _LEAST_ROW
        and math.prod(size for size, has in pattern if not has) < _LEAST_ROW
        for pattern, _ in node.patterns
    )
