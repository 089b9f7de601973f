"""Writes the loops that were planned, and puts them in the graph."""

import numpy as np

from jax_gradops._ops.loop.code import ALL_AXES, Code, Loop, Op
from jax_gradops._ops.loop.primitives import fused_loop_p
from jax_gradops._program.graph import Editor, Graph, Value, Var, in_order, types_of
from jax_gradops._program.loops import operations
from jax_gradops._program.loops.box import Fit, fit
from jax_gradops._program.loops.plan import Plan, plan_loops
from jax_gradops._program.loops.recompute import recompute_late_reads
from jax_gradops._program.loops.selection import Node, Read
from jax_gradops._program.loops.storage import Storage


def fuse_loops(graph: Graph, editor: Editor, storage: Storage) -> Graph:
    """`editor` must hold the graph's equations."""
    replaced = recompute_late_reads(graph, editor, storage)
    for plan in plan_loops(storage):
        editor.origin = plan.results[-1].equation
        _add_loop(editor, plan)
    replaced |= {node.equation for node in storage.nodes.values()}
    equations = [equation for equation in editor.equations if equation not in replaced]
    return in_order(equations, graph.outputs)


class _Body:
    """Writes a loop's instructions depth first, which keeps a chain's value in registers."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.code = storage, Code()
        self.operands: list[Read] = []
        self.fused: list[str] = []
        self._values: dict[Read, int] = {}

    def compute(self, node: Node) -> int:
        order = sorted(node.inputs, key=self._length, reverse=True)
        values = {read: self._value_of(read) for read in order}
        self.fused.append(node.name)
        if node.is_sum:
            return values[node.inputs[0]]
        value = operations.write(self.code, node.operation, [values[read] for read in node.inputs])
        self._values[Read(node.result)] = value
        return value

    def _length(self, read: Read | int) -> int:
        node = None if read in self._values else self.storage.computed(read)
        return len(self.storage.recipes[node].nodes) if node else 0

    def _value_of(self, read: Read | int) -> int:
        if not isinstance(read, Read):
            return self.code(Op.CONSTANT, read)
        if read not in self._values:
            if node := self.storage.computed(read):
                return self.compute(node)
            self._values[read] = self.code(Op.OPERAND, len(self.operands))
            self.operands.append(read)
        return self._values[read]


def _add_loop(editor: Editor, plan: Plan) -> None:
    body, results, sizes = _Body(plan.storage), plan.results, plan.sizes
    values = tuple(map(body.compute, results))
    arrays, whole = plan.patterns(body.operands), ((plan.elements, True),)
    fits = [fit(pattern, sizes, is_sum) for pattern, is_sum in arrays]
    operand_fits, result_fits = fits[: len(body.operands)], fits[len(body.operands) :]

    operands = [
        _widened(editor, read.source, own)
        for read, own in zip(body.operands, operand_fits, strict=True)
    ]
    made = [
        node.result if own.own == own.wide else editor.new_value(own.wide, np.float32)
        for node, own in zip(results, result_fits, strict=True)
    ]
    axes = tuple(ALL_AXES if a[0] == whole else f.axes for a, f in zip(arrays, fits, strict=True))
    loop = Loop(sizes, axes, body.code.integers(), values)
    params = {"loop": loop, "in_place": (), "fused": tuple(body.fused), "types": types_of(made)}
    editor.define(made, fused_loop_p, *operands, **params)
    for node, value, own in zip(results, made, result_fits, strict=True):
        if value is not node.result:
            _finish_sum(editor, value, own, node.result)


def _widened(editor: Editor, value: Value, own: Fit) -> Value:
    if own.own == own.wide:
        return value
    return editor.broadcast(editor.reshape(value, own.own), own.wide, range(len(own.wide)))


def _finish_sum(editor: Editor, partial: Var, own: Fit, result: Var) -> None:
    total = editor.sum(
        partial, (axis for axis, size in enumerate(own.own) if size != own.wide[axis])
    )
    editor.reshape(editor.convert(total, result.aval.dtype), result.aval.shape)
    editor.keep(editor.equations.pop().replace(outvars=[result]))
