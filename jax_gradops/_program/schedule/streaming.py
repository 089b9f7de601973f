"""Tells which arrays XLA would hold in memory, and which it would stream through the cache.

Our kernels need their operands and results in memory, which may be an array that XLA never makes:
the differences of all pairs of points, an attention's scores, or a slice.

XLA's CPU backend fuses in two ways. Its own loops take any elementwise operation or slice, and
compute cheap values again for each reader. Its library, YNNPACK, knows fewer operations, but takes
whole graphs of them, if they end in one array: with products, reductions, windows that lie side by
side, and the results of most 2-D layers. Where a doubt remains, an array counts as streamed.
"""

from collections import Counter, defaultdict
from collections.abc import Container
from itertools import accumulate

import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from jax_gradops._backend.ffi import PREFIX
from jax_gradops._ops.conv import xla_time as layers
from jax_gradops._ops.pool import xla_time as pools
from jax_gradops._program.codegen.instructions import FUNCTIONS
from jax_gradops._program.ir.graph import GIVEN, Graph, Node, Value
from jax_gradops._program.ir.views import before_aliases, is_alias, is_square, readers_of
from jax_gradops._program.schedule.cost import FREE_BYTES, FREE_SHARE

# By the starts of their names, the primitives that read and write memory.
_UNFUSED = (
    *(PREFIX, "conv_", "reduce_window", "select_and", "scatter", "sort", "cum", "fft"),
    *("optimization_barrier", "psum", "all_", "custom_", "ffi_call"),
)
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
_NEVER_IN_LOOPS = (*_REDUCTIONS, "reduce_window")
# XLA computes none of these twice.
_COSTLY = {*FUNCTIONS, "div", "sqrt", "rsqrt", "dot_general", "conv_general_dilated"}
_LIBRARY_TYPES = set(map(jnp.dtype, ("float32", "float64", "bfloat16")))
_NOT_IN_LIBRARY = {"select_n", "sign", "erfc", "bitcast_convert_type", "gather"}


def bytes_of(value: Value) -> int:
    return value.size and value.size * value.dtype.itemsize


class Streaming:
    """A reshape of a value counts as that value.

    Of its nodes, `kernels` count as ours already, and `joins` as concatenations.
    """

    def __init__(
        self, graph: Graph, kernels: Container[Node] = (), joins: Container[Node] = ()
    ) -> None:
        nodes = (node for node in graph.nodes if not is_alias(node))
        # Each node that does anything, with its operands.
        self._steps = [(node, list(map(before_aliases, node.operands))) for node in nodes]
        self._outputs = set(map(before_aliases, graph.end.operands))
        given = {v for _, operands in self._steps for v in operands if v.producer.kind == GIVEN}
        self._stored = given | self._outputs
        # The stored array into which each streamed one flows; None if there are several.
        self._ends: dict[Value, Value | None] = {}
        self._recomputed: set[Value] = set()  # for each of their readers
        # The largest costly array that XLA would store, were a kernel to cut its stream here.
        self._largest_upstream: dict[Value, int] = {}
        # What XLA's loops write for its library to reduce. A loop of ours need not store these.
        self._terms: set[Value] = set()
        self._store_operands(kernels, joins)
        self._store_results()
        self._find_largest_upstream()
        # The bytes that one of our kernels may add.
        self.allowance = FREE_BYTES + FREE_SHARE * max(self._held(self._stored).values(), default=0)
        self._held_at = self._held(self._stored | self._terms)
        self._limit = FREE_BYTES + (1 + FREE_SHARE) * max(self._held_at.values(), default=0)

    def room(self, node: Node) -> float:
        """The bytes that may be added just while it runs."""
        return self._limit - self._held_at[node]

    def is_stored(self, value: Value) -> bool:
        return before_aliases(value) in self._stored

    def is_streamed_once(self, value: Value) -> bool:
        """Otherwise XLA stores it, or computes it several times."""
        return not self.is_stored(value) and value not in self._recomputed

    def end_of(self, value: Value) -> Value:
        """The array in whose pass over memory XLA computes this one."""
        return self._ends.get(value) or value

    def added_bytes(self, value: Value) -> int:
        """By holding the value in memory."""
        if self.is_stored(value):
            return 0
        return max(bytes_of(value), self._largest_upstream.get(before_aliases(value), 0))

    def _store_operands(self, kernels: Container[Node], joins: Container[Node]) -> None:
        """Of what is not fused. A product is, unless XLA's own loops make its operand."""
        from_loops: set[Value] = set()
        for node, operands in self._steps:
            name = node.primitive.name
            if node in kernels:
                self._stored.update(operands, node.results)
            elif node in joins or name in ("concatenate", "stack"):
                self._stored.update(node.results)
            elif name == "split":  # Or else XLA would compute all that led to it for each part.
                self._stored.update(operands)
            elif is_product(node) or _is_streamed_window(node):
                self._stored.update(from_loops.intersection(operands))
            elif _is_streamed_layer(node):
                self._stored.update(operands)
            elif node.effects or name.startswith(_UNFUSED) or list(jaxprs_in_params(node.params)):
                self._stored.update(operands, node.results)
            elif name in _REDUCTIONS:
                if _is_in_library(node):
                    self._terms.update(from_loops.intersection(operands))
            else:
                size = bytes_of(node.result)
                whole = (v for v in operands if v not in self._stored and bytes_of(v) >= size)
                if not _is_in_library(node) or not from_loops.isdisjoint(whole):
                    from_loops.update(node.results)

    def _store_results(self) -> None:
        """What is costly is stored, unless the library takes all of its readers at once."""
        ends: dict[Value, set[Value | None]] = defaultdict(set)
        readers: Counter[Value] = Counter()
        for node, operands in reversed(self._steps):
            own: set[Value | None] = set()
            name = node.primitive.name
            is_costly = name in _COSTLY or name.startswith(_NEVER_IN_LOOPS)
            for result in node.results:
                found = ends.pop(result, {None})
                end = found.pop() if len(found) == 1 else None
                if result in self._stored or (is_costly and not end):
                    self._stored.add(result)
                    end = result
                self._ends[result] = end
                if not end and readers[result] > 1:
                    self._recomputed.add(result)
                own.add(end if _is_in_library(node) else None)
            readers.update(operands)
            for operand in operands:
                ends[operand] |= own

    def _find_largest_upstream(self) -> None:
        for node, operands in self._steps:
            sizes = [self._largest_upstream.get(value, 0) for value in operands]
            for result in set(node.results) - self._stored:
                own = bytes_of(result) if node.primitive.name in _COSTLY else 0
                self._largest_upstream[result] = max([own, *sizes])

    def _held(self, stored: set[Value]) -> dict[Node, int]:
        """The bytes of temporaries that are needed as each node runs."""
        last_reads = {v: place for place, (_, own) in enumerate(self._steps) for v in own}
        changes = [0] * (len(self._steps) + 1)
        for place, (node, _) in enumerate(self._steps):
            for result in stored.intersection(node.results) - self._outputs:
                changes[place] += bytes_of(result)
                # Its last reader may write over it.
                changes[last_reads.get(result, place + 1)] -= bytes_of(result)
        return dict(zip((node for node, _ in self._steps), accumulate(changes), strict=False))


def xla_may_cancel(node: Node) -> bool:
    """Whether some releases of XLA avoid an overflow here, as by `log(exp(x)) = x`."""
    if node.kind not in ("log", "sqrt", "mul", "div"):
        return False
    makers = (before_aliases(value).producer for value in node.operands)
    names = ("square" if is_square(m) else m.primitive and m.primitive.name for m in makers)
    match node.kind, *names:
        case (
            ("log", "exp" | "pow") | ("sqrt", "square") | ("mul", "exp", "exp") | ("div", _, "exp")
        ):
            return True
    return False


def is_product(node: Node) -> bool:
    """XLA makes a plain 1x1 convolution one too."""
    if node.kind != "conv_general_dilated":
        return node.primitive.name == "dot_general"
    params, (x, w) = node.params, node.operands
    images, weights, results = params["dimension_numbers"]
    steps = (*params["window_strides"], *params["lhs_dilation"], *(w.shape[a] for a in weights[2:]))
    is_pointwise = set(steps) == {1} and not any(map(any, params["padding"]))
    has_groups = params["feature_group_count"] * params["batch_group_count"] > 1
    return is_pointwise and not has_groups and images == results and images[1] == x.ndim - 1


def _is_streamed_window(node: Node) -> bool:
    is_window = node.kind.startswith("reduce_window_")
    return is_window and pools.is_in_library(node.primitive, node.result.dtype, node.params)


def _is_streamed_layer(node: Node) -> bool:
    """In another layout its result is transposed, which only a reduction can do without."""
    if node.kind != "conv_general_dilated" or not _is_in_library(node):
        return False
    x, w = node.operands
    if not layers.is_in_library(x, w, node.result, node.params):
        return False
    is_channels_last = node.params["dimension_numbers"].out_spec == (0, 3, 1, 2)
    return is_channels_last or all(
        r.primitive and r.primitive.name in _REDUCTIONS for r in readers_of(node.result)
    )


def _is_in_library(node: Node) -> bool:
    dtypes = (value.dtype for value in node.results)
    return node.primitive.name not in _NOT_IN_LIBRARY and _LIBRARY_TYPES.issuperset(dtypes)
