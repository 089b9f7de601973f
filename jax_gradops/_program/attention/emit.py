"""Finds where a product chain's matrices lie, and makes its node."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_gradops._ops.product_chain import primitives
from jax_gradops._ops.product_chain.primitives import Matrices, ProductChain
from jax_gradops._program.attention.links import Array, Factor, Links
from jax_gradops._program.attention.scores import KEYS, QUERIES
from jax_gradops._program.attention.terms import Output, Term, UnfitError, terms_in
from jax_gradops._program.ir.batches import count_shards, depths_in
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Graph, Node, Value
from jax_gradops._program.ir.strides import View, strided, strides_of, views_behind
from jax_gradops._program.rewrites.short_sums import MOST_ROWS, sum_of_rows

# A block's scores stay in the second cache. Every microkernel's rows divide the unit.
BLOCK_BYTES, _ROW_UNIT = 2**19, 24
_FLOAT32 = np.dtype("float32")


class _Operand(NamedTuple):
    view: View
    # The view's axes that are the matrices' rows and columns.
    rows: int
    columns: int
    is_factor: bool
    # Whether XLA must first bring it into the order of the view's axes.
    needs_copy: bool


class Chain:
    """For some outputs of an attention. Nothing is changed until `emit`."""

    def __init__(self, graph: Graph, sizes: tuple[int, ...], outputs: list[Output]) -> None:
        self.graph, self.sizes, self.outputs, self.links = graph, sizes, outputs, Links(outputs)
        self.queries, self.keys, self.depth = range(len(sizes) - 2, len(sizes) + 1)
        self.inner, self.are_wide = self.links.inner_arrays()
        reads = dict.fromkeys(own for draft in self.links.drafts for own in draft.operands)
        self.operands = {own: self._operand(own) for own in reads if own not in self.inner}
        self.loop_arrays = [own.view.source for own in self.operands.values() if not own.is_factor]
        self.loop_arrays += (own.result.source for own in outputs if not own.product)
        arrays = len(self.operands) + len(outputs) + len(self.are_wide)
        if arrays > primitives.MOST_ARRAYS or (graph.shards and not self._is_divided()):
            raise UnfitError

    def _operand(self, array: Array) -> _Operand:
        if isinstance(array, Term):
            view, fits = _best(array.views[0], _suits_loops)
            return _Operand(view, self.queries, self.keys, False, not fits)
        assert isinstance(array, Factor)
        if isinstance(array.owner, Term):
            given = array.owner.views[array.place]
            axes = (self.depth, self.keys) if array.place else (self.queries, self.depth)
        else:
            given = self.outputs[array.owner].factor  # type: ignore[assignment]
            axes = self.keys if _steps(given)[self.keys] else self.queries, self.depth
        view, _ = _best(given, lambda own: all(_steps(own)[a] for a in axes if own.axes[a]))
        return _Operand(view, *axes, True, False)

    def count_partial_bytes(self) -> int:
        """Of the products that XLA must add up along an axis of the batch."""
        results = [own.result for own in self.outputs if own.product]
        return sum(4 * n * v.source.size for v in results if (n := self._count_parts(v)) > 1)

    def _count_parts(self, result: View) -> int:
        batch = zip(self.sizes[:QUERIES], _steps(result), strict=False)
        return math.prod(size for size, step in batch if not step)

    def _is_divided(self) -> bool:
        """Whether each device has whole matrices of its own, and its part of their arrays."""
        views = [own.view for own in self.operands.values() if _steps(own.view)[0]]
        views += (own.result for own in self.outputs if _steps(own.result)[0])
        are_outermost = all(_steps(v)[0] * self.sizes[0] == v.source.size for v in views)
        depths = self.graph.analysis(depths_in)
        # A device takes its part of an array that each has whole.
        lie_alike = {depths.get(view.source) for view in views} - {None} == {1}
        return are_outermost and lie_alike and self.sizes[0] % count_shards(self.graph) == 0

    def emit(self) -> tuple[list[Node], dict[Value, Value]]:
        """The new nodes, and what takes the place of each output."""
        nodes = [term.node for term in terms_in(self.outputs) if term.node]
        nodes += (output.product for output in self.outputs if output.product)
        build = Builder(self.graph, nodes[-1])
        read = [self._read(build, own) for own in self.operands.values()]
        written = [self._written(build, own) for own in self.outputs]
        outer: list[Array] = [*self.operands, *range(len(written))]
        places = {array: place for place, array in enumerate(outer)}
        places |= {term: len(outer) + n for term, n in self.inner.items()}
        chain = ProductChain(
            batch=self.sizes[:QUERIES],
            rows=self.sizes[QUERIES],
            block_rows=self._block_rows(),
            matrices=(*(own for _, own in read), *(own for *_, own in written)),
            inner_columns=tuple(self.sizes[KEYS] if is_wide else 1 for is_wide in self.are_wide),
            links=tuple(
                link._replace(
                    operands=tuple(places[a] for a in given), results=tuple(places[a] for a in made)
                )
                for link, given, made in self.links.drafts
            ),
        )
        operands, types = [own for own, _ in read], tuple(own for own, *_ in written)
        primitives.check(chain, operands, types)
        fused = tuple(node.primitive.name for node in nodes)
        params = {"chain": chain, "types": types, "fused": fused, "shards": self.graph.shards}
        made = build.node(primitives.product_chain_p, types, *operands, **params).results
        return build.made, {
            output.result.source: _finished(build, value, order, output.result)
            for output, value, (_, order, _) in zip(self.outputs, made, written, strict=True)
        }

    def _block_rows(self) -> int:
        rows, row_bytes = self.sizes[QUERIES], 4 * self.sizes[KEYS] * max(sum(self.are_wide), 1)
        most = min(max(BLOCK_BYTES // row_bytes, _ROW_UNIT), primitives.MOST_BLOCK_ROWS)
        even = math.ceil(rows / math.ceil(rows / most))
        return min(math.ceil(even / _ROW_UNIT) * _ROW_UNIT, rows)

    def _matrices(self, view: View, rows: int, columns: int) -> Matrices:
        steps, sizes = _steps(view), _sizes(view)
        height = 0 if rows == self.queries else sizes[rows]
        # A single row or column may have any step.
        row_step, column_step = (steps[a] if sizes[a] > 1 else 1 for a in (rows, columns))
        width = sizes[columns] if column_step else 1
        return Matrices(height, width, view.first, row_step, column_step, steps[: self.queries])

    def _read(self, build: Builder, operand: _Operand) -> tuple[Value, Matrices]:
        view = operand.view
        source = build.convert(view.source, _FLOAT32) if operand.is_factor else view.source
        if operand.needs_copy:
            lying = _order_of(view)
            source = build.reshape(source, [_sizes(view)[axis] for axis in lying])
            source = build.transpose(source, np.argsort(lying))
            view = _in_order(source, _sizes(view), sorted(lying))
        return source, self._matrices(view, operand.rows, operand.columns)

    def _written(self, build: Builder, output: Output) -> tuple[object, list[int], Matrices]:
        """Its type, the order of its axes, and its matrices. It has all of the batch's axes."""
        wanted, sizes = output.result, _sizes(output.result)
        rows = self.queries if _steps(wanted)[self.queries] else self.keys
        columns = self.depth if output.product else self.keys
        lying = _order_of(wanted)
        summed = [axis for axis in range(self.queries) if axis not in lying]
        is_narrow = not (output.product or columns in lying)
        last = [rows] if is_narrow else [columns]
        order = [axis for axis in (*summed, *lying) if axis not in last] + last
        if self.graph.shards:
            order.sort(key=lambda axis: axis != 0)
        is_summed = any(sizes[axis] > 1 for axis in summed)
        dtype = _FLOAT32 if output.product or is_summed else wanted.source.dtype
        matrices = self._matrices(_in_order(wanted.source, sizes, order), rows, columns)
        return build.type([sizes[axis] for axis in order], dtype), order, matrices


def _finished(build: Builder, made: Value, order: list[int], wanted: View) -> Value:
    lying = _order_of(wanted)
    summed = [i for i, axis in enumerate(order) if axis not in lying]
    parts = math.prod(made.shape[i] for i in summed)
    if 1 < parts <= MOST_ROWS and not build.graph.shards:
        shape = made.shape[len(summed) :]
        made = build.reshape(build.call(sum_of_rows, [made], parts), shape)
    elif summed:
        made = build.sum(made, summed)
    kept = [axis for axis in order if axis in lying]
    made = build.transpose(build.convert(made, wanted.source.dtype), map(kept.index, lying))
    return build.reshape(made, wanted.source.shape)


def _steps(view: View) -> tuple[int, ...]:
    assert view.steps is not None
    return view.steps


def _sizes(view: View) -> list[int]:
    return [axis[0][0] if axis else 1 for axis in view.axes]


def _order_of(view: View) -> list[int]:
    """The axes that its array has, outermost first."""
    steps = _steps(view)
    return sorted((axis for axis, step in enumerate(steps) if step), key=lambda axis: -steps[axis])


def _in_order(source: Value, sizes: Sequence[int], order: Sequence[int]) -> View:
    steps = dict(zip(order, strides_of([sizes[axis] for axis in order]), strict=True))
    return strided(source, sizes, [steps.get(axis, 0) for axis in range(len(sizes))])


def _suits_loops(view: View) -> bool:
    *_, row_step, column_step = _steps(view)
    return column_step == 1 or (column_step == 0 and row_step <= 1)


def _best(given: View, fits: Callable[[View], bool]) -> tuple[View, bool]:
    """In the earliest array that fits; or else in the earliest that has no other elements."""
    views = [view for view in views_behind(given) if view.steps is not None][::-1]
    if found := next(filter(fits, views), None):
        return found, True
    whole = (v for v in views if v.source.size == math.prod(_sizes(v)[a] for a in _order_of(v)))
    if found := next(whole, None):
        return found, False
    raise UnfitError
