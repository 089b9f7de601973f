"""Finds the equations that may compute equal values, because they are one expression.

Programs rely on such values being equal: the gradient of `y.max()` goes to where `y` equals the
maximum, even if `y` is computed again in a checkpoint. XLA and our kernels round differently, so:

    **Twins run the same way: all with XLA, or all in the same kind of kernel of ours.**

Two equations are *twins* if they do the same operation on operands of the same *origin*. An array
has its operands' origin if it only picks among their elements or moves them, as a slice, a maximum
or the edge of a body does. The results of twins share an origin, and all others have their own.
By induction, equal elements of one origin give equal results, at any size and in any body.

A doubt joins origins, which can cost speed but never equality.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jax_gradops._dropin.jaxprs import count_scan_operands, unwrapped
from jax_gradops._program.bodies import Body, Place, all_bodies, bodies_of
from jax_gradops._program.graph import Graph, JaxprEqn, Value
from jax_gradops._program.loops.operations import COMPARISONS, ROUNDING
from jax_gradops._program.views import is_square, pattern_of

_LAYERS = {"conv_general_dilated", "gradops_conv_forward", "gradops_conv_input_grad"}
_WINDOW_SUMS = {"reduce_window_sum", "gradops_avg_pool", "gradops_avg_pool_grad"}
_CALLS = {"jit", "remat2", "shard_map", "custom_jvp_call", "custom_vjp_call", "scan"}


@dataclass(frozen=True)
class Twins:
    """Rewrites keep an equation's `source_info`, so by that its replacements are known too."""

    _expressions: dict[Any, int]
    # Those with a twin in a body that the pass cannot rewrite.
    out_of_reach: set[int]

    def expression_of(self, equation: JaxprEqn) -> int | None:
        """A number that twins share, or None if it has no twin."""
        return self._expressions.get(equation.source_info)

    def __contains__(self, equation: JaxprEqn) -> bool:
        return equation.source_info in self._expressions

    def among(self, bodies: Iterable[Body]) -> dict[int, list[tuple[Body, JaxprEqn]]]:
        groups = defaultdict(list)
        for body in bodies if self._expressions else ():
            for equation in filter(self.__contains__, body.graph.equations):
                groups[self._expressions[equation.source_info]].append((body, equation))
        return groups


def mark_twins(program: Body) -> Twins:
    """Gives each twin in the program's graphs a `source_info` of its own."""
    origins = _Origins()
    origins.follow(program, [origins.new() for _ in unwrapped(program.jaxpr).invars])
    origins.join_twins()
    counts = Counter(origins.find(step.expression) for step in origins.steps)
    found: dict[Body, dict[JaxprEqn, int]] = defaultdict(dict)
    for step in origins.steps:
        if counts[expression := origins.find(step.expression)] > 1:
            found[step.body][step.equation] = expression

    expressions: dict[Any, int] = {}
    for body in list(all_bodies(program)):
        if own := found.pop(body, None):
            marked = {e: e.replace(source_info=e.source_info.replace()) for e in own}
            expressions |= {marked[e].source_info: expression for e, expression in own.items()}
            body.graph = Graph([marked.get(e, e) for e in body.graph.equations], body.graph.outputs)
    return Twins(expressions, {number for own in found.values() for number in own.values()})


class _Step(NamedTuple):
    """An equation that computes. Its numbers are members of the sets in `_Origins`."""

    body: Body
    equation: JaxprEqn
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

    def follow(self, body: Body, inputs: Sequence[int]) -> list[int]:
        """The origins of a body's outputs, from those of its inputs."""
        jaxpr = unwrapped(body.jaxpr)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= {value: self._constant(value.aval.shape) for value in jaxpr.constvars}

        def origin_of(value: Value) -> int:
            if not isinstance(value, Literal):
                return known[value]
            # Elsewhere such an array may be a jaxpr's constant, of which only the shape is known.
            if isinstance(value.val, jax.Array) or np.ndim(value.val):
                return self._constant(np.shape(value.val))
            return self._constant(np.asarray(value.val).item())

        for equation in body.graph.equations:
            results = self._results(body, equation, list(map(origin_of, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(origin_of, body.graph.outputs))

    def _results(self, body: Body, equation: JaxprEqn, operands: list[int]) -> list[int]:
        if operation := _operation_of(equation):
            operands = operands * 2 if operation[0] == "mul" and len(operands) == 1 else operands
            self.steps.append(_Step(body, equation, operation, operands, self.new(), self.new()))
            return [self.steps[-1].result]
        inner = [*map(_as_it_is, jaxprs_in_params(equation.params)), *bodies_of(equation)]
        if inner and equation.primitive.name in (*_CALLS, "cond", "while"):
            return self._through_bodies(equation, inner, operands)
        if inner and not equation.primitive.name.startswith(("scatter", "reduce", "select")):
            shared = self._either([self.new(), *operands])
            for own in inner:
                inputs = [shared] * len(unwrapped(own.jaxpr).invars)
                self._either([shared, *self.follow(own, inputs)])
            return [shared] * len(equation.outvars)
        given, made = (list(map(_dtype_of, own)) for own in (equation.invars, equation.outvars))
        if given == made:  # Such as a barrier or a sort, which keeps its arrays apart.
            return operands
        # Indices and masks give a result none of its elements.
        pairs = list(zip(operands, given, strict=True))
        return [self._either([o for o, own in pairs if own == dtype] or operands) for dtype in made]

    def _through_bodies(
        self, equation: JaxprEqn, inner: list[Body], operands: list[int]
    ) -> list[int]:
        name, params = equation.primitive.name, equation.params
        if name == "cond":
            outputs = [self.follow(branch, operands[1:]) for branch in inner]
            return [self._either(own) for own in zip(*outputs, strict=True)]
        if name == "while":
            test, step = (_as_it_is(params[own]) for own in ("cond_jaxpr", "body_jaxpr"))
            skipped, first = params["cond_nconsts"], len(operands) - len(equation.outvars)
            carried = [self._either([self.new(), origin]) for origin in operands[first:]]
            self.follow(test, operands[:skipped] + carried)
            outputs = [carried, self.follow(step, operands[skipped:first] + carried)]
            return [self._either(own) for own in zip(*outputs, strict=True)]
        (body,) = inner
        if name != "scan":
            return self.follow(body, operands)
        first, count = count_scan_operands(equation, body.jaxpr)
        carried = [self._either([self.new(), origin]) for origin in operands[first:][:count]]
        results = self.follow(body, operands[:first] + carried + operands[first + count :])
        return [*map(self._either, zip(carried, results, strict=False)), *results[count:]]

    def join_twins(self) -> None:
        # To join two results may make twins of earlier equations, as in a loop.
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


def _operation_of(equation: JaxprEqn) -> tuple[Hashable, ...] | None:
    """What twins have in common. None for an equation that may only pick and move elements."""
    name, params = equation.primitive.name, equation.params
    if name == "add_any" or is_square(equation):
        name, params = "add" if name == "add_any" else "mul", {}
    if name in ROUNDING or name in COMPARISONS:
        degree = len(equation.invars) if name == "polynomial" else params.get("y")
        return name, _dtype_of(equation.invars[0]), degree
    if name == "reduce_sum":
        shape = equation.invars[0].aval.shape
        pattern = pattern_of((size, a not in params["axes"]) for a, size in enumerate(shape))
        # The size of the batch does not matter, and a sum of one term moves it.
        own = pattern[1:] if pattern and pattern[0][1] else pattern
        return (name, own) if own else None
    if name in ("dot_general", "gradops_conv_weight_grad", "select_and_scatter_add"):
        return (name,)
    if name in _LAYERS:
        return "layer", equation.invars[1].aval.size, _example_size(equation)
    if name in _WINDOW_SUMS:
        return "window sum", equation.invars[0].aval.size, equation.outvars[0].aval.size
    return (name, params["shape"]) if name == "random_bits" else None


def _example_size(layer: JaxprEqn) -> Any:
    """The elements of one example's result."""
    shape, numbers = list(layer.outvars[0].aval.shape), layer.params.get("dimension_numbers")
    del shape[numbers.out_spec[0] if numbers else slice(2)]
    return np.prod(shape, dtype=object)


def _dtype_of(value: Value) -> Any:
    return getattr(value.aval, "dtype", None)  # A token has none.


def _as_it_is(closed: Any) -> Body:
    if isinstance(closed, Body):
        return closed
    jaxpr = unwrapped(closed)
    return Body(closed, Place(is_on_one_device=False), Graph(jaxpr.eqns, jaxpr.outvars))
