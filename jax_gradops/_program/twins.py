"""Finds the nodes that may compute equal values, because they are one expression.

Programs rely on such values being equal: the gradient of `y.max()` goes to where `y` equals the
maximum, even if `y` is computed again in a checkpoint. XLA and our kernels round differently, so:

    **Twins run the same way: all with XLA, or all in the same kind of kernel of ours.**

Two nodes are *twins* if they do the same operation on operands of the same *origin*. An array has
its operands' origin if it only picks among their elements or moves them, as a slice, a maximum or
the edge of a body does. The results of twins share an origin, and all others have their own.
By induction, equal elements of one origin give equal results, at any size and in any body.

A doubt joins origins, which can cost speed but never equality.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from jax_gradops._program.codegen.instructions import COMPARISONS, ROUNDING
from jax_gradops._program.ir.graph import Graph, Node, Value
from jax_gradops._program.ir.jaxprs import BODIES, count_scan_operands, jaxprs_of, to_graph
from jax_gradops._program.ir.views import coverage_of_sum, is_square

_LAYERS = {"conv_general_dilated", "gradops_conv_forward", "gradops_conv_input_grad"}
_WINDOW_SUMS = {"reduce_window_sum", "gradops_avg_pool", "gradops_avg_pool_grad"}
_ROUND_OR_SUM = {*ROUNDING, "reduce_sum", "dot_general"}


@dataclass(eq=False)
class Twins:
    """What twins share as their `twins`, and pass on to the nodes that replace them."""

    # One of them is in a body that no pass can rewrite.
    is_out_of_reach: bool


def mark_twins(program: Graph) -> None:
    origins = _Origins()
    origins.follow(program, [origins.new() for _ in program.inputs])
    origins.join_twins()
    groups = defaultdict(list)
    for step in origins.steps:
        groups[origins.find(step.expression)].append(step.node)
    in_reach = {node for graph in program.with_bodies() for node in graph.nodes}
    for nodes in groups.values():
        twins = Twins(not in_reach.issuperset(nodes)) if len(nodes) > 1 else None
        for node in nodes:
            node.twins = twins


def groups_of_twins(program: Graph) -> dict[Twins, list[Node]]:
    groups = defaultdict(list)
    for node in (node for graph in program.with_bodies() for node in graph.nodes if node.twins):
        groups[node.twins].append(node)
    return groups


def find_split_twins(program: Graph, taken: Collection[Node]) -> set[Node]:
    """Those of these nodes that round, and have a twin that is not among them."""
    split: set[Node] = set()
    for twins, nodes in groups_of_twins(program).items():
        rounding = {node for node in nodes if node.primitive.name in _ROUND_OR_SUM}
        if twins.is_out_of_reach or not rounding.issubset(taken):
            split |= rounding
    return split.intersection(taken)


class _Step(NamedTuple):
    """A node that computes. Its numbers are members of the sets in `_Origins`."""

    node: Node
    operation: tuple[Hashable, ...]
    operands: list[int]
    result: int
    expression: int


class _Origins:
    """Disjoint sets, of origins and of expressions."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self._parents: list[int] = []
        self._constants: dict[Hashable, int] = defaultdict(self.new)
        self._are_constant: set[int] = set()

    def new(self) -> int:
        self._parents.append(len(self._parents))
        return self._parents[-1]

    def find(self, member: int) -> int:
        while (parent := self._parents[member]) != member:
            self._parents[member] = self._parents[parent]
            member = parent
        return member

    def _join(self, first: int, second: int) -> bool:
        first, second = sorted((self.find(first), self.find(second)))
        self._parents[second] = first
        return first != second

    def _constant(self, key: Hashable) -> int:
        self._are_constant.add(self._constants[key])
        return self._constants[key]

    def _either(self, origins: Sequence[int]) -> int:
        """Constants are left out, or the zeros of padding and ReLUs would join everything."""
        varying = [origin for origin in origins if origin not in self._are_constant]
        for other in varying[1:]:
            self._join(varying[0], other)
        return next(iter(varying or origins), self._constant(None))

    def follow(self, graph: Graph, inputs: Sequence[int]) -> list[int]:
        """The origins of a graph's outputs, from those of its inputs."""
        known = dict(zip(graph.inputs, inputs, strict=True))

        def origin_of(value: Value) -> int:
            if value in known:
                return known[value]
            # Elsewhere an array may be a jaxpr's constant, of which only the shape is known.
            if value.literal is None or value.ndim or isinstance(value.literal, jax.Array):
                return self._constant(value.shape)
            return self._constant(np.asarray(value.literal).item())

        for node in graph.nodes:
            results = self._results(node, list(map(origin_of, node.operands)))
            known.update(zip(node.results, results, strict=True))
        return list(map(origin_of, graph.end.operands))

    def _results(self, node: Node, operands: list[int]) -> list[int]:
        name = node.primitive.name
        if operation := _operation_of(node):
            operands = operands * 2 if operation[0] == "mul" and len(operands) == 1 else operands
            self.steps.append(_Step(node, operation, operands, self.new(), self.new()))
            return [self.steps[-1].result]
        if name in BODIES:
            return self._through_bodies(node, operands)
        inner = list(jaxprs_in_params(node.params))
        if inner and not name.startswith(("scatter", "reduce", "select")):
            shared = self._either([self.new(), *operands])
            for body in map(to_graph, inner):
                self._either([shared, *self.follow(body, [shared] * len(body.inputs))])
            return [shared] * len(node.results)
        given, made = ([value.dtype for value in own] for own in (node.operands, node.results))
        if given == made:  # Such as a barrier or a sort, which keeps its arrays apart.
            return operands
        # Indices and masks give a result none of its elements.
        pairs = list(zip(operands, given, strict=True))
        return [self._either([o for o, own in pairs if own == dtype] or operands) for dtype in made]

    def _through_bodies(self, node: Node, operands: list[int]) -> list[int]:
        name, params = node.primitive.name, node.params
        bodies = node.bodies or list(map(to_graph, jaxprs_of(node)))
        if name == "cond":
            outputs = [self.follow(branch, operands[1:]) for branch in bodies]
            return [self._either(own) for own in zip(*outputs, strict=True)]
        (body,) = bodies
        if name == "while":
            skipped, first = params["cond_nconsts"], len(operands) - len(node.results)
            carried = [self._either([self.new(), origin]) for origin in operands[first:]]
            self.follow(to_graph(params["cond_jaxpr"]), operands[:skipped] + carried)
            outputs = [carried, self.follow(body, operands[skipped:first] + carried)]
            return [self._either(own) for own in zip(*outputs, strict=True)]
        if name != "scan":
            return self.follow(body, operands)
        first, count = count_scan_operands(node)
        carried = [self._either([self.new(), origin]) for origin in operands[first:][:count]]
        results = self.follow(body, operands[:first] + carried + operands[first + count :])
        return [*map(self._either, zip(carried, results, strict=False)), *results[count:]]

    def join_twins(self) -> None:
        # To join two results may make twins of earlier nodes, as in a loop.
        has_joined = True
        while has_joined:
            firsts: dict[Hashable, _Step] = {}
            has_joined = False
            for step in self.steps:
                operands = list(map(self.find, step.operands))
                commutes = step.operation[0] in ("add", "mul")
                key = (step.operation, *(sorted(operands) if commutes else operands))
                first = firsts.setdefault(key, step)
                self._join(first.expression, step.expression)
                has_joined |= self._join(first.result, step.result)
        self._join_compared()

    def _join_compared(self) -> None:
        """The data may make operands equal too, as in `round(y) / 255 == arange(256) / 255`."""
        makers: dict[int, dict[Hashable, list[_Step]]] = defaultdict(lambda: defaultdict(list))
        for step in self.steps:
            if step.operation[0] in ROUNDING:
                makers[self.find(step.result)][step.operation].append(step)
        pending = [tuple(step.operands) for step in self.steps if step.operation[0] in COMPARISONS]
        seen = set()
        while pending:
            left, right = pair = tuple(map(self.find, pending.pop()))
            for operation in () if pair in seen else makers[left].keys() & makers[right].keys():
                first, *others = *makers[left][operation], *makers[right][operation]
                for other in others:
                    if self._join(first.expression, other.expression):
                        pending += zip(first.operands, other.operands, strict=True)
            seen.add(pair)


def _operation_of(node: Node) -> tuple[Hashable, ...] | None:
    """What twins have in common. None for a node that may only pick and move elements."""
    name, params, operands = node.primitive.name, node.params, node.operands
    if name == "add_any" or is_square(node):
        name, params = "add" if name == "add_any" else "mul", {}
    if name in ROUNDING or name in COMPARISONS:
        return name, operands[0].dtype, len(operands) if name == "polynomial" else params.get("y")
    if name == "reduce_sum":
        coverage = coverage_of_sum(node)
        # The size of the batch does not matter, and a sum of one term moves it.
        own = coverage[1:] if coverage and coverage[0][1] else coverage
        return (name, own) if own else None
    if name in ("dot_general", "gradops_conv_weight_grad", "select_and_scatter_add"):
        return (name,)
    if name in _LAYERS:
        example, numbers = list(node.result.shape), params.get("dimension_numbers")
        del example[numbers.out_spec[0] if numbers else slice(2)]
        return "layer", operands[1].size, np.prod(example, dtype=object)
    if name in _WINDOW_SUMS:
        return "window sum", operands[0].size, node.result.size
    return (name, params["shape"]) if name == "random_bits" else None
