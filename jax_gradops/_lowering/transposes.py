"""Serves a call through transposes, for routes that want its arrays in another layout."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_gradops._lowering import ffi
from jax_gradops._options import BiasOptions, ConvOptions

Order = tuple[int, ...]
Run = Callable[..., Sequence[jax.Array]]

# What the operands and then the result are: activations, weights or a bias.
_ROLES = {
    ffi.CONV_FORWARD: ("awb", "a"),
    ffi.CONV_INPUT_GRAD: ("awb", "a"),
    ffi.CONV_WEIGHT_GRAD: ("aa", "w"),
    ffi.BIAS_GRAD: ("a", "b"),
}


class Transposed(NamedTuple):
    """A call, and the order in which each of its arrays has the axes of the original call's."""

    call: ffi.Call
    operand_orders: Sequence[Order]
    result_orders: Sequence[Order]

    def run(self, run: Run, *operands: jax.Array) -> Sequence[jax.Array]:
        """The original call's results, from `run(call, *transposed operands)`."""
        results = run(self.call, *map(jax.lax.transpose, operands, self.operand_orders))
        undo = [np.argsort(order).tolist() for order in self.result_orders]
        return list(map(jax.lax.transpose, results, undo))


def _with_types(call: ffi.Call, operands: Sequence[Any], results: Sequence[Any]) -> ffi.Call:
    return replace(call, operands=operands, results=results)


def _transposed(call: ffi.Call, operands: Sequence[Order], results: Sequence[Order]) -> Transposed:
    def reorder(array: Any, order: Order) -> Any:
        return array.update(shape=tuple(array.shape[axis] for axis in order))

    types = list(map(reorder, call.operands, operands)), list(map(reorder, call.results, results))
    return Transposed(_with_types(call, *types), operands, results)


def _unchanged(call: ffi.Call) -> Transposed:
    orders = ([tuple(range(a.ndim)) for a in arrays] for arrays in (call.operands, call.results))
    return Transposed(call, *orders)


def channels_last(call: ffi.Call) -> Transposed:
    """A convolution or bias gradient with channels and filters last; any other call as it is."""
    options = call.options
    if not isinstance(options, ConvOptions | BiasOptions):
        return _unchanged(call)
    filters_first = isinstance(options, ConvOptions) and options.filters_first

    def order(array: Any, role: str) -> Order:
        if role == "a" and options.channels_first:
            return (0, 1, *range(3, array.ndim), 2)
        if role == "w" and filters_first:
            return (0, *range(3, array.ndim), 2, 1)
        return tuple(range(array.ndim))

    operands, results = _ROLES[call.target]
    orders = list(map(order, call.operands, operands)), list(map(order, call.results, results))
    last = replace(options, channels_first=False)
    if isinstance(last, ConvOptions):
        last = replace(last, filters_first=False)
    return _transposed(replace(call, options=last), *orders)


def with_images_as_channels(
    run: Run, call: ffi.Call, shares: int, *operands: jax.Array
) -> list[jax.Array]:
    """Serves a call on (P, N, cells, 1) arrays by one on (P, shares, cells, N/shares)."""

    def split(array: Any) -> tuple[int, ...]:
        return (array.shape[0], shares, array.shape[1] // shares, array.shape[2])

    types = ([a.update(shape=split(a)) for a in arrays] for arrays in (call.operands, call.results))
    swap = (0, 1, 3, 2)
    inner = _transposed(_with_types(call, *types), [swap] * len(operands), [swap])
    (result,) = inner.run(run, *(array.reshape(split(array)) for array in operands))
    return [result.reshape(call.results[0].shape)]
