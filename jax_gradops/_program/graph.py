"""The form on which the rewrites work: a flat list of JAX's own equations, and ways to edit it.

A value is a `Var`, which one equation or the caller defines, or a `Literal`. Equations come after
those whose values they read. A rewrite copies them in order and replaces some; whatever it does not
know, it copies, so effects keep their order.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend import core
from jax.extend.core import Literal, Primitive, no_effects, primitives

from jax_gradops._backend.ffi import PREFIX
from jax_gradops._core.meshes import retyped
from jax_gradops._dropin.vocabulary import is_understood

Value: TypeAlias = Any  # Var | Literal, whose `aval` is an array's type

# JAX's annotations allow values that are not arrays, which no rewrite looks into.
if TYPE_CHECKING:

    class Var(core.Var):
        aval: ShapedArray

    class JaxprEqn(core.JaxprEqn):
        invars: list[Value]
        outvars: list[Var]  # type: ignore[assignment]

        def replace(self, *args: Any, **kwargs: Any) -> Self: ...
else:
    Var, JaxprEqn = core.Var, core.JaxprEqn


@dataclass(frozen=True)
class Graph:
    equations: Sequence[JaxprEqn]
    outputs: Sequence[Value]

    @cached_property
    def readers(self) -> dict[Var, list[JaxprEqn | None]]:
        """None stands for the caller, who reads the outputs."""
        readers: dict[Var, list[JaxprEqn | None]] = defaultdict(list)
        for equation in self.equations:
            for value in variables(equation.invars):
                readers[value].append(equation)
        for value in variables(self.outputs):
            readers[value].append(None)
        return readers

    def without_unused(self) -> "Graph":
        used, kept = set(variables(self.outputs)), []
        for equation in reversed(self.equations):
            if equation.effects or not used.isdisjoint(equation.outvars):
                used.update(variables(equation.invars))
                kept.append(equation)
        return Graph(kept[::-1], self.outputs)


def variables(values: Iterable[Value]) -> list[Var]:
    return [value for value in values if not isinstance(value, Literal)]


def types_of(values: Iterable[Value]) -> tuple[ShapedArray, ...]:
    return tuple(value.aval for value in values)


def in_order(equations: Sequence[JaxprEqn], outputs: Sequence[Value]) -> Graph:
    """The equations that are needed, each after what it reads. Effects keep their order."""
    producers = {value: equation for equation in equations for value in equation.outvars}
    needs: dict[JaxprEqn, list[JaxprEqn]] = {}
    last_effect: list[JaxprEqn] = []
    for equation in equations:
        needs[equation] = [producers[v] for v in variables(equation.invars) if v in producers]
        if equation.effects:
            needs[equation] += last_effect
            last_effect = [equation]

    used = {*last_effect, *(producers[v] for v in variables(outputs) if v in producers)}
    pending = list(used)
    while pending:
        found = set(needs[pending.pop()]) - used
        used |= found
        pending += found

    ordered: dict[JaxprEqn, None] = {}
    pending = [equation for equation in reversed(equations) if equation in used]
    while pending:
        missing = [other for other in needs[pending[-1]] if other not in ordered]
        if missing:
            pending += missing[::-1]
        else:
            ordered[pending.pop()] = None
    return Graph(list(ordered), outputs)


def is_ordinary(equation: JaxprEqn) -> bool:
    """False if it has effects, is not understood, or the user has told XLA about it."""
    # Newer versions of JAX have a primitive for this.
    compute_type = getattr(equation.ctx, "compute_type", None)
    if equation.effects or compute_type or equation.ctx.xla_metadata:
        return False
    return is_ours(equation) or is_understood(equation.primitive, equation.params)


def is_ours(equation: JaxprEqn) -> bool:
    return equation.primitive.name.startswith(PREFIX)


def has_plain_types(equations: Iterable[JaxprEqn]) -> bool:
    """Whether no size is symbolic and no sharding explicit."""
    values = chain.from_iterable((*e.invars, *e.outvars) for e in equations)
    for array in {value.aval for value in values if isinstance(value.aval, ShapedArray)}:
        spec = array.sharding.spec
        is_sharded = any(spec) or spec.unreduced or spec.reduced
        if is_sharded or any(map(jax.export.is_symbolic_dim, array.shape)):
            return False
    return True


class Editor:
    """Builds a graph. New equations take their source line and mesh from `origin`."""

    origin: JaxprEqn

    def __init__(self, equations: Iterable[JaxprEqn] = ()) -> None:
        self.equations: list[JaxprEqn] = []
        self._producers: dict[Var, JaxprEqn] = {}
        for equation in equations:
            self.origin = equation
            self.keep(equation)

    def producer(self, value: Value, *among: Primitive) -> JaxprEqn | None:
        """The equation that makes `value`, if it is ordinary and, given any, one of those."""
        equation = self.any_producer(value)
        if equation is None or (among and equation.primitive not in among):
            return None
        return equation if is_ordinary(equation) else None

    def any_producer(self, value: Value) -> JaxprEqn | None:
        return self._producers.get(value) if isinstance(value, Var) else None

    def keep(self, equation: JaxprEqn) -> None:
        self.equations.append(equation)
        for value in equation.outvars:
            self._producers[value] = equation

    def new_value(self, shape: Sequence[int], dtype: Any) -> Var:
        like = self.origin.outvars[0].aval
        return Var(retyped(like, shape=tuple(shape), dtype=np.dtype(dtype), weak_type=False))

    def define(
        self, results: Sequence[Var], primitive: Primitive, *operands: Value, **params: Any
    ) -> None:
        self.keep(self.origin.replace([*operands], [*results], primitive, params, no_effects))

    def add(
        self, primitive: Primitive, shape: Sequence[int], /, *operands: Value, **params: Any
    ) -> Var:
        """A value of the first operand's dtype."""
        result = self.new_value(shape, operands[0].aval.dtype)
        self.define([result], primitive, *operands, **params)
        return result

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if value.aval.shape == (shape := tuple(shape)):
            return value
        params = {"new_sizes": shape, "dimensions": None, "sharding": None}
        return self.add(primitives.reshape_p, shape, value, **params)

    def transpose(self, value: Value, order: Iterable[int]) -> Value:
        order = tuple(map(int, order))
        shape = [value.aval.shape[axis] for axis in order]
        moved = [axis for axis in order if value.aval.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(value, shape)
        return self.add(primitives.transpose_p, shape, value, permutation=order)

    def broadcast(self, value: Value, shape: Sequence[int], axes: Iterable[int]) -> Value:
        params = {"shape": tuple(shape), "broadcast_dimensions": tuple(axes), "sharding": None}
        return self.add(primitives.broadcast_in_dim_p, shape, value, **params)

    def sum(self, value: Value, axes: Iterable[int]) -> Value:
        axes = tuple(axes)
        shape = [size for axis, size in enumerate(value.aval.shape) if axis not in axes]
        return self.add(primitives.reduce_sum_p, shape, value, axes=axes, out_sharding=None)

    def convert(self, value: Value, dtype: Any) -> Value:
        """Unlike the others, this keeps an explicit sharding."""
        if value.aval.dtype == (dtype := np.dtype(dtype)):
            return value
        result = Var(value.aval.update(dtype=dtype, weak_type=False))
        params = {"new_dtype": dtype, "weak_type": False, "sharding": None}
        self.define([result], primitives.convert_element_type_p, value, **params)
        return result

    def repeat(self, equation: JaxprEqn, *operands: Value, dtype: Any = None, **params: Any) -> Var:
        """`equation` again, with other operands, and perhaps another dtype or other parameters."""
        old = equation.outvars[0].aval
        result = Var(old if dtype is None else old.update(dtype=np.dtype(dtype)))
        self.keep(equation.replace([*operands], [result], params=equation.params | params))
        return result


# Returns the values that replace the equation's results, or None to keep it.
Rule = Callable[[Editor, JaxprEqn], Sequence[Value] | None]


def rewrite(graph: Graph, rule: Rule, is_shown: Callable[[JaxprEqn], bool] = is_ordinary) -> Graph:
    """Shows `rule` each such equation. If it replaces none, the result is `graph` itself."""
    editor, replaced = Editor(), dict[Var, Value]()

    def current(values: Sequence[Value]) -> list[Value]:
        return [v if isinstance(v, Literal) else replaced.get(v, v) for v in values]

    for equation in graph.equations:
        if replaced and not replaced.keys().isdisjoint(variables(equation.invars)):
            equation = equation.replace(invars=current(equation.invars))
        editor.origin = equation
        values = rule(editor, equation) if is_shown(equation) else None
        if values is None:
            editor.keep(equation)
        else:
            replaced.update(zip(equation.outvars, values, strict=True))
    return Graph(editor.equations, current(graph.outputs)).without_unused() if replaced else graph
