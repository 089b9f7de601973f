"""Lets a loop overwrite an operand that nothing reads afterwards, and which is still in cache."""

from collections import defaultdict

from jax_gradops._backend import route
from jax_gradops._ops.loop.code import ALL_AXES
from jax_gradops._ops.loop.primitives import fused_loop_p
from jax_gradops._program.graph import (
    Editor,
    Graph,
    JaxprEqn,
    Value,
    Var,
    rewrite,
    types_of,
    variables,
)
from jax_gradops._program.views import is_reshape

# How many equations are searched for an operand's other readers. It keeps the rewrite linear.
_MOST_SEARCHED = 400


def work_in_place(graph: Graph) -> Graph:
    buffers = _Buffers(graph)

    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if equation.primitive is not fused_loop_p:
            return None
        pairs = buffers.pairs_for(buffers.producers[equation.outvars[0]])
        if not pairs:
            return None
        # XLA wants the two to have one shape.
        shapes = {result: equation.invars[operand].aval.shape for operand, result in pairs}
        results = [
            editor.new_value(shapes.get(place, value.aval.shape), value.aval.dtype)
            for place, value in enumerate(equation.outvars)
        ]
        params = equation.params | {"in_place": pairs, "types": types_of(results)}
        editor.define(results, fused_loop_p, *equation.invars, **params)
        return [
            editor.reshape(new, old.aval.shape)
            for new, old in zip(results, equation.outvars, strict=True)
        ]

    return rewrite(graph, rule)


class _Buffers:
    """Who reads each value's buffer, under any shape."""

    def __init__(self, graph: Graph) -> None:
        self.producers = {v: equation for equation in graph.equations for v in equation.outvars}
        self._places = {equation: place for place, equation in enumerate(graph.equations)}
        self._sources: dict[Var, Var] = {}
        self._readers: dict[Var, list[JaxprEqn | None]] = defaultdict(list)
        for equation in graph.equations:
            for value in map(self._source, variables(equation.invars)):
                if is_reshape(equation):
                    self._sources[equation.outvars[0]] = value
                else:
                    self._readers[value].append(equation)
        for value in variables(graph.outputs):
            self._readers[self._source(value)].append(None)

    def _source(self, value: Var) -> Var:
        return self._sources.get(value, value)

    def pairs_for(self, loop: JaxprEqn) -> tuple[tuple[int, int], ...]:
        count, axes = len(loop.invars), loop.params["loop"].axes
        free = [
            i for i in range(count) if axes[i] == ALL_AXES and self._ends_in(loop, loop.invars[i])
        ]
        pairs = []
        for place, result in enumerate(loop.outvars):
            alike = [i for i in free if loop.invars[i].aval.dtype == result.aval.dtype]
            if alike and axes[count + place] == ALL_AXES:
                pairs.append((alike[0], place))
                free.remove(alike[0])
        return tuple(pairs)

    def _ends_in(self, loop: JaxprEqn, value: Var) -> bool:
        """Unless the loop depends on all the other readers, XLA would copy the operand first."""
        source = self._source(value)
        producer, readers = self.producers.get(source), self._readers[source]
        if not producer or not (
            producer.primitive in route.SPECS or producer.primitive is fused_loop_p
        ):
            return False
        if len(readers) > _MOST_SEARCHED or None in readers or readers.count(loop) > 1:
            return False
        others = {reader for reader in readers if reader and reader is not loop}
        first = min(map(self._places.__getitem__, others), default=0)
        seen, pending = {loop}, [loop]
        for equation in pending:
            if others <= seen or len(seen) > _MOST_SEARCHED:
                break
            for inner in map(self.producers.get, variables(equation.invars)):
                if inner and inner not in seen and self._places[inner] >= first:
                    seen.add(inner)
                    pending.append(inner)
        return others <= seen
