"""Serves a call through transposes, for routes that want its arrays in another layout."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_gradops._core.spec import Call, Operand, Result

Order = tuple[int, ...]
# From a call and its operands, its results.
Run = Callable[..., Sequence[jax.Array]]


class Transposed(NamedTuple):
    """A call on transposed arrays, and the permutations that give them from the original's."""

    call: Call
    operand_orders: Sequence[Order]
    result_orders: Sequence[Order]

    def run(self, run: Run, *operands: jax.Array) -> Sequence[jax.Array]:
        """The original call's results, from `run(call, *transposed operands)`."""
        results = run(self.call, *map(jax.lax.transpose, operands, self.operand_orders))
        undo = [np.argsort(order).tolist() for order in self.result_orders]
        return list(map(jax.lax.transpose, results, undo))


def transposed(call: Call, operands: Sequence[Order], results: Sequence[Order]) -> Transposed:
    def reorder(array: Any, order: Order) -> Any:
        return array.update(shape=tuple(array.shape[axis] for axis in order))

    inner = replace(
        call,
        operands=list(map(reorder, call.operands, operands)),
        results=list(map(reorder, call.results, results)),
    )
    return Transposed(inner, operands, results)


def unchanged(call: Call) -> Transposed:
    sides = call.operands, call.results
    return Transposed(call, *([tuple(range(array.ndim)) for array in side] for side in sides))


def to_standard_layout(call: Call) -> Transposed:
    """The call with every layout flag of its spec off."""
    spec, flags = call.spec, call.spec.layout_flags(call.options)

    def order(declared: Operand | Result, array: Any) -> Order:
        if declared.layout and flags[declared.layout.name]:
            return declared.layout.to_standard(array.ndim)
        return tuple(range(array.ndim))

    all_off: dict[str, Any] = dict.fromkeys(flags, False)
    return transposed(
        replace(call, options=replace(call.options, **all_off)),
        list(map(order, spec.operands, call.operands)),
        list(map(order, spec.results, call.results)),
    )
