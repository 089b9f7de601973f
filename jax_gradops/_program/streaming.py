"""Tells which arrays XLA would hold in memory, and which it would stream through the cache.

Our kernels need their operands and results in memory, which may be an array that XLA never makes:
the differences of all pairs of points, an attention's scores, or a slice.

XLA's CPU backend fuses in two ways. Its own loops take any elementwise operation or slice, and
compute cheap values again for each reader. Its library, YNNPACK, knows fewer operations, but takes
whole graphs of them, products and reductions included, if they end in one array. Where a doubt
remains, an array counts as streamed.
"""

from collections import Counter, defaultdict
from itertools import accumulate

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import jaxprs_in_params

from jax_gradops._backend.ffi import PREFIX
from jax_gradops._program.bodies import bodies_of
from jax_gradops._program.graph import Graph, JaxprEqn, Value, Var, is_ordinary, types_of, variables
from jax_gradops._program.loops.operations import FUNCTIONS
from jax_gradops._program.views import is_reshape

# What a kernel may add to a program's memory: this many bytes, and this share of XLA's own.
FREE_BYTES, FREE_SHARE = 2**22, 0.5

# By the starts of their names, the primitives that read and write memory.
_UNFUSED = (
    *(PREFIX, "conv_", "reduce_window", "select_and", "scatter", "sort", "cum", "fft"),
    *("optimization_barrier", "psum", "all_", "custom_", "ffi_call"),
)
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
_COSTLY = {*FUNCTIONS, "div", "sqrt", "rsqrt"}
_LIBRARY_TYPES = set(map(jnp.dtype, ("float32", "float64", "bfloat16")))
_NOT_IN_LIBRARY = {"select_n", "sign", "erfc", "bitcast_convert_type", "gather"}


def bytes_of(value: Value) -> int:
    array = value.aval
    return array.size * array.dtype.itemsize if isinstance(array, ShapedArray) else 0


class Streaming:
    """A reshape of a value counts as that value."""

    def __init__(self, graph: Graph) -> None:
        self._sources: dict[Var, Var] = {}
        self._equations: list[JaxprEqn] = []
        for equation in graph.equations:
            if is_reshape(equation) and variables(equation.invars):
                self._sources[equation.outvars[0]] = self._source(equation.invars[0])
            else:
                self._equations.append(equation)
        made = {value for equation in self._equations for value in equation.outvars}
        self._given = {v for e in self._equations for v in self._operands(e)} - made
        self._given.update(map(self._source, variables(graph.outputs)))
        self._stored = set(self._given)
        # The stored array into which each streamed one flows; None if there are several.
        self._ends: dict[Var, Var | None] = {}
        self._repeated: set[Var] = set()  # computed again for each of their readers
        # The largest costly array that XLA would store, were a kernel to cut its stream here.
        self._behind: dict[Var, int] = {}
        self._store_operands()
        self._store_results()
        self._find_arrays_behind()
        self.allowance = FREE_BYTES + FREE_SHARE * self._peak()

    def is_stored(self, value: Value) -> bool:
        return not isinstance(value, Var) or self._source(value) in self._stored

    def is_streamed_once(self, value: Var) -> bool:
        """Otherwise XLA stores it, or computes it several times."""
        return not self.is_stored(value) and value not in self._repeated

    def end_of(self, value: Var) -> Var:
        """The array in whose pass over memory XLA computes this one."""
        return self._ends.get(value) or value

    def added_bytes(self, value: Value) -> int:
        """By holding the value in memory."""
        if self.is_stored(value):
            return 0
        return max(bytes_of(value), self._behind.get(self._source(value), 0))

    def added_by_product(self, product: JaxprEqn) -> int:
        """By holding its operands and its result."""
        return sum(map(self.added_bytes, (*product.invars, *product.outvars)))

    def _source(self, value: Var) -> Var:
        return self._sources.get(value, value)

    def _operands(self, equation: JaxprEqn) -> list[Var]:
        return list(map(self._source, variables(equation.invars)))

    def _store_operands(self) -> None:
        """Of what is not fused. A product is, unless XLA's own loops make its operand."""
        from_loops: set[Var] = set()
        for equation in self._equations:
            operands, name = self._operands(equation), equation.primitive.name
            has_body = bodies_of(equation) or any(True for _ in jaxprs_in_params(equation.params))
            if is_product(equation):
                self._stored.update(from_loops.intersection(operands))
            elif has_body or equation.effects or name.startswith(_UNFUSED):
                self._stored.update(operands, equation.outvars)
            elif name in ("concatenate", "stack"):
                self._stored.update(equation.outvars)
            elif name not in _REDUCTIONS and equation.outvars:
                size = bytes_of(equation.outvars[0])
                whole = (v for v in operands if v not in self._stored and bytes_of(v) >= size)
                if not _is_in_library(equation) or not from_loops.isdisjoint(whole):
                    from_loops.update(equation.outvars)

    def _store_results(self) -> None:
        """What is costly is stored, unless the library takes all of its readers at once."""
        ends: dict[Var, set[Var | None]] = defaultdict(set)
        readers: Counter[Var] = Counter()
        for equation in reversed(self._equations):
            own: set[Var | None] = set()
            is_costly = _is_costly(equation) or equation.primitive.name in _REDUCTIONS
            for result in equation.outvars:
                found = ends.pop(result, {None})
                end = found.pop() if len(found) == 1 else None
                if result in self._stored or (is_costly and not end):
                    self._stored.add(result)
                    end = result
                self._ends[result] = end
                if not end and readers[result] > 1:
                    self._repeated.add(result)
                own.add(end if _is_in_library(equation) else None)
            for operand in self._operands(equation):
                ends[operand] |= own
                readers[operand] += 1

    def _find_arrays_behind(self) -> None:
        for equation in self._equations:
            sizes = [self._behind.get(value, 0) for value in self._operands(equation)]
            for result in set(equation.outvars) - self._stored:
                self._behind[result] = max([_is_costly(equation) * bytes_of(result), *sizes])

    def _peak(self) -> int:
        """The most bytes of temporaries that are needed at one time."""
        last_reads: dict[Var, int] = {}
        changes = [0] * (len(self._equations) + 1)
        for place, equation in reversed(list(enumerate(self._equations))):
            for result in self._stored.intersection(equation.outvars) - self._given:
                changes[place] += bytes_of(result)
                # Its last reader may write over it.
                changes[last_reads.get(result, place + 1)] -= bytes_of(result)
            for operand in self._operands(equation):
                last_reads.setdefault(operand, place)
        return max(accumulate(changes))


def is_product(equation: JaxprEqn) -> bool:
    """XLA makes a plain 1x1 convolution one too."""
    if equation.primitive.name != "conv_general_dilated" or not is_ordinary(equation):
        return equation.primitive.name == "dot_general"
    params, (x, w) = equation.params, types_of(equation.invars)
    images, weights, results = params["dimension_numbers"]
    steps = (*params["window_strides"], *params["lhs_dilation"], *(w.shape[a] for a in weights[2:]))
    is_pointwise = set(steps) == {1} and not any(map(any, params["padding"]))
    has_groups = params["feature_group_count"] * params["batch_group_count"] > 1
    return is_pointwise and not has_groups and images == results and images[1] == x.ndim - 1


def _is_costly(equation: JaxprEqn) -> bool:
    """XLA computes none of these twice."""
    return is_product(equation) or equation.primitive.name in _COSTLY


def _is_in_library(equation: JaxprEqn) -> bool:
    types = (getattr(value.aval, "dtype", None) for value in equation.outvars)
    return equation.primitive.name not in _NOT_IN_LIBRARY and _LIBRARY_TYPES.issuperset(types)
