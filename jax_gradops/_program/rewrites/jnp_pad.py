"""Gives our kernels to `jnp.pad` in the modes reflect, symmetric, edge and wrap, both ways.

JAX writes those as a call of slices, reversals and concatenations, in many forms. So this runs the
call in NumPy, on a small array of random integers, and looks for the padding that does the same.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from jax.extend.core import Literal

from jax_gradops._backend.route import NATIVE_DTYPES
from jax_gradops._core.geometry import PADDING_MODES
from jax_gradops._core.jax_internals import is_jnp_pad
from jax_gradops._dropin.jaxprs import equations_in, unwrapped
from jax_gradops._ops.pad.copies import CopyPadOptions, pad_with_copies_p, sum_copies_p
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Node, Value
from jax_gradops._program.ir.patterns import Op, rule
from jax_gradops._program.ir.views import long_axes, same_axes

# Beyond this, the trial would take too long.
_MOST_CELLS = 2**22


@rule(
    Op("jit", where=lambda call: is_jnp_pad(call.params["name"], unwrapped(call.params["jaxpr"]))),
    needs=Freedom.KEEP_SHAPES,
)
def take_jnp_pad(build: Builder, call: Node) -> Value | None:
    arrays = [value for value in call.operands if value.ndim]
    if not build.graph.is_on_one_device or len(arrays) != 1 or len(call.results) != 1:
        return None
    x, y = arrays[0], call.result
    is_plain = all(isinstance(n, int | np.integer) and n > 0 for n in (*x.shape, *y.shape))
    is_sharded = any(x.type.sharding.spec) or any(y.type.sharding.spec)
    if not is_plain or is_sharded or y.dtype not in NATIVE_DTYPES or x.ndim != y.ndim:
        return None
    if x.shape == y.shape or not (options := _recognise(call.params["jaxpr"], x.shape, y.shape)):
        return None
    primitive = pad_with_copies_p if y.size > x.size else sum_copies_p
    return build.add(primitive, (1, *y.shape), build.reshape(x, (1, *x.shape)), options=options)


@lru_cache(maxsize=256)
def _recognise(closed: Any, given: tuple[int, ...], made: tuple[int, ...]) -> CopyPadOptions | None:
    if {"concatenate", "add_any"}.isdisjoint(e.primitive.name for e, _ in equations_in(closed)):
        return None
    sizes, totals = np.minimum(given, made), abs(np.subtract(given, made))
    # Padding only ever touches the ends of an axis, so its middle can be left out.
    gaps = np.maximum(sizes - 4 * (totals + 1), 0)
    if math.prod(sizes + totals - gaps) > _MOST_CELLS:
        return None
    lows, shape = [], given - gaps
    for axis, size in enumerate(shape):
        line = np.random.default_rng(axis).integers(1, 2**24, size)
        try:
            (result,) = _run(closed, [_spread(line, {0: axis}, shape)], sizes, gaps)
        except NotImplementedError:
            return None
        lows.append(_low_widths(line, np.moveaxis(result, axis, -1)[(0,) * (len(shape) - 1)]))
    for mode in PADDING_MODES[1:]:
        if all(mode in own for own in lows):
            low = tuple(own[mode] for own in lows)
            return CopyPadOptions(None, low, tuple((totals - low).tolist()), mode)
    return None


def _low_widths(given: Any, made: Any) -> dict[Any, int]:
    """For each mode that fits, the width before an axis whose cells went from `given` to `made`."""
    size, total = min(len(given), len(made)), abs(len(given) - len(made))
    # Of a very wide padding, only the likeliest are tried: on one side, or nearly even.
    lows = sorted(range(total + 1), key=lambda low: min(low, total - low, abs(2 * low - total)))
    found: dict[Any, int] = {}
    modes: Sequence[Any] = PADDING_MODES[1:]
    for mode in modes:
        cells = np.pad(np.arange(size), total, mode)
        for low in lows[: 4 + _MOST_CELLS // (size + total)]:
            sources = cells[total - low :][: size + total]
            wanted = given[sources] if len(given) == size else np.bincount(sources, given, size)
            # A gradient also adds up the copies along other axes, so it may be a multiple.
            if np.array_equal(made, wanted * (made[0] // wanted[0])) and made[0]:
                found[mode] = low
                break
    return found


def _run(closed: Any, arrays: Sequence[Any], sizes: Any, gaps: Any) -> list[Any]:
    """On arrays that lack `gaps` cells in the middle of axes of these `sizes`."""
    jaxpr = unwrapped(closed)
    values = dict(zip((own for own in jaxpr.invars if own.aval.ndim), arrays, strict=False))

    def shortened(numbers: Any) -> Any:
        return numbers - np.sign(numbers) * gaps * (2 * np.abs(numbers) > sizes)

    for step in jaxpr.eqns:
        params, inputs = step.params, [own for own in step.invars if own.aval.ndim]
        if not inputs or any(isinstance(own, Literal) or own not in values for own in inputs):
            raise NotImplementedError
        operands = [values[own] for own in inputs]
        x, before, after = operands[0], step.invars[0].aval.shape, step.outvars[0].aval.shape
        match step.primitive.name:
            case "jit":
                results = _run(params["jaxpr"], operands, sizes, gaps)
            case "add_any":
                results = [x + operands[1]]
            case "concatenate":
                results = [np.concatenate(operands, params["dimension"])]
            case "split":
                lengths = [shortened(size)[params["axis"]] for size in params["sizes"]]
                results = np.split(x, np.cumsum(lengths)[:-1], params["axis"])
            case "rev":
                results = [np.flip(x, params["dimensions"])]
            case "slice" if max(params["strides"] or (1,)) == 1:
                ends = shortened(params["start_indices"]), shortened(params["limit_indices"])
                results = [x[tuple(map(slice, *ends))]]
            case "pad" if isinstance(zero := step.invars[1], Literal) and zero.val == 0:
                low, high, _ = zip(*params["padding_config"], strict=True)
                widths = np.transpose([shortened(low), shortened(high)])
                # A negative width crops, as in a second derivative.
                crop = tuple(slice(-min(a, 0), min(b, 0) or None) for a, b in widths)
                results = [np.pad(x[crop], np.maximum(widths, 0))]
            case "reduce_sum":
                results = [x.sum(tuple(params["axes"]))]
            case "broadcast_in_dim":
                places = {axis: params["broadcast_dimensions"][axis] for axis in long_axes(before)}
                results = [_spread(x, places, after)]
            case "reshape" | "copy" if (kept := same_axes(before, after)) is not None:
                results = [_spread(x, kept, after)]
            case _:
                raise NotImplementedError
        values.update(zip(step.outvars, results, strict=True))
    return [values[own] for own in jaxpr.outvars]


def _spread(x: Any, places: dict[int, int], shape: Sequence[int]) -> Any:
    """Broadcast to `shape`, except that its own long axes go to `places` and keep their lengths."""
    lengths = {place: x.shape[axis] for axis, place in places.items()}
    own = x.reshape([lengths.get(axis, 1) for axis in range(len(shape))])
    return np.broadcast_to(own, [lengths.get(axis, size) for axis, size in enumerate(shape)])
