"""Gives `jnp.pad`'s reflect, symmetric, edge and wrap modes to the convolution after them.

JAX writes those, and their gradients, as a call of slices, reversals and concatenations. Rather
than match each form, this works out which cells such a call moves where.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal, primitives
from numpy.typing import NDArray

from jax_gradops._backend.route import NATIVE_DTYPES
from jax_gradops._core.geometry import PADDING_MODES, Window
from jax_gradops._dropin.jaxprs import unwrapped
from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._ops.conv.primitives import forward_p, input_grad_p, weight_grad_p
from jax_gradops._ops.pad.repeats import RepeatOptions, repeat_p, sum_copies_p
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, Var, rewrite
from jax_gradops._program.inline import inline_calls
from jax_gradops._program.views import before_reshapes, same_axes, sole_source

Cells = NDArray[np.int64]


class Pairs(NamedTuple):
    """Along one axis: cell `cells[i]` of the call's operand is added to place `places[i]`."""

    places: Cells
    cells: Cells


# An array in the call. `jnp.pad` pads one axis at a time, so each axis has pairs of its own.
Moves = tuple[Pairs, ...]
# Beyond this, working a call out would take too long.
_LONGEST_AXIS = 1 << 20


def _with(moves: Moves, axis: int, places: Cells, cells: Cells) -> Moves:
    return (*moves[:axis], Pairs(places, cells), *moves[axis + 1 :])


def _shifted(moves: Moves, axis: int, shift: int, size: int) -> Moves:
    """Drops what lands outside an axis of this size."""
    places, cells = moves[axis].places + shift, moves[axis].cells
    inside = (places >= 0) & (places < size)
    return _with(moves, axis, places[inside], cells[inside])


def _sum(parts: Sequence[Moves]) -> Moves | None:
    """None if the parts differ along more than one axis."""
    first, *rest = [own for own in parts if all(pairs.places.size for pairs in own)] or parts[:1]
    if not rest:
        return first
    differing = [
        axis
        for axis, pairs in enumerate(first)
        if not all(np.array_equal(pairs, own[axis]) for own in rest)
    ]
    if len(differing) > 1:
        return None
    axis = max(differing, default=0)
    return _with(first, axis, *np.concatenate([own[axis] for own in (first, *rest)], axis=1))


def _is_zero(value: Value) -> bool:
    return isinstance(value, Literal) and not np.any(value.val)


def _follow(equation: JaxprEqn, operands: Sequence[Moves]) -> list[Moves | None]:
    """The results' moves, or none if the equation does more than move and add cells."""
    name, params, moves = equation.primitive.name, equation.params, operands[0]
    shape, result = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    if name == "add_any":
        return [_sum(operands)]
    if name == "concatenate":
        axis = params["dimension"]
        starts = [0, *accumulate(value.aval.shape[axis] for value in equation.invars)]
        parts = zip(operands, starts, strict=False)
        return [_sum([_shifted(own, axis, start, result[axis]) for own, start in parts])]
    if name == "split":
        ends = [0, *accumulate(map(int, params["sizes"]))]
        return [_shifted(moves, params["axis"], -a, b - a) for a, b in pairwise(ends)]
    if name == "rev":
        for axis in params["dimensions"]:
            moves = _with(moves, axis, shape[axis] - 1 - moves[axis].places, moves[axis].cells)
    elif name == "slice" and max(params["strides"] or (1,)) == 1:
        for axis, start in enumerate(params["start_indices"]):
            moves = _shifted(moves, axis, -start, result[axis])
    elif name == "pad" and _is_zero(equation.invars[1]):
        for axis, (low, _, interior) in enumerate(params["padding_config"]):
            if interior:
                return []
            moves = _shifted(moves, axis, int(low), result[axis])
    elif not (name in ("reshape", "copy") and shape == result and not params.get("dimensions")):
        return []
    return [moves]


def _long_axes(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [axis for axis in axes if shape[axis] != 1]


def _follow_edge(
    last: JaxprEqn, producers: dict[Var, JaxprEqn], known: dict[Var, Moves]
) -> Moves | None:
    """`jnp.repeat` of one cell along an axis, or its transpose. Both pass through another rank."""
    steps = [last]
    while (
        steps[0].invars
        and not isinstance(source := steps[0].invars[0], Literal)
        and source not in known
    ):
        if source not in producers or len(steps) == 3:
            return None
        steps.insert(0, producers[source])
    names = [step.primitive.name for step in steps]
    if (
        len(steps) == 1
        or isinstance(source, Literal)
        or any(s.params.get("dimensions") for s in steps)
    ):
        return None
    before, middle, after = (v.aval.shape for v in (source, steps[0].outvars[0], last.outvars[0]))
    for axis, (size, count) in enumerate(zip(before, after, strict=False)):
        others = before[:axis], before[axis + 1 :]
        if others != (after[:axis], after[axis + 1 :]):
            continue
        places, cells = known[source][axis]
        is_split = middle == (*others[0], 1, size * count, *others[1])
        if is_split and size == 1 and names == ["broadcast_in_dim", "reshape"]:
            if [*steps[0].params["broadcast_dimensions"]] == [
                a for a in range(len(middle)) if a != axis + 1
            ]:
                places = np.repeat(np.arange(count), len(cells))
                return _with(known[source], axis, places, np.tile(cells, count))
        elif is_split and count == 1 and names == ["reshape", "reduce_sum", "broadcast_in_dim"]:
            # JAX also sums over any other axis of one cell, such as a batch of one.
            summed = _long_axes(middle, steps[1].params["axes"])
            kept = _long_axes(after, last.params["broadcast_dimensions"])
            wanted = _long_axes(middle, [axis + 1]), _long_axes(after, range(len(after)))
            if (summed, kept) == wanted:
                return _with(known[source], axis, 0 * places, cells)
    return None


def _moves_of(body: Graph, operand: Value) -> Moves | None:
    known = {operand: tuple(Pairs(np.arange(n), np.arange(n)) for n in operand.aval.shape)}
    producers = {value: equation for equation in body.equations for value in equation.outvars}
    for equation in body.equations:
        values = [v for v in equation.invars if not _is_zero(v)]
        if values and all(not isinstance(v, Literal) and v in known for v in values):
            results = _follow(equation, [known[v] for v in values])
        else:
            results = [_follow_edge(equation, producers, known)]
        known.update((v, own) for v, own in zip(equation.outvars, results, strict=False) if own)
    return None if isinstance(body.outputs[0], Literal) else known.get(body.outputs[0])


def _low_width(copies: Cells, originals: Cells, size: int, padded: int, mode: Any) -> int | None:
    """Of the padding in this mode, if any, that fills each of `copies` from `originals`."""
    order = np.argsort(copies)
    if not np.array_equal(copies[order], np.arange(padded)):
        return None
    cells = originals[order]
    # The array starts at one of the first two copies of its first cell, or for edges at the last.
    starts = np.flatnonzero(cells == 0)
    for low in map(int, (*starts[:2], *starts[-1:])):
        high = padded - size - low
        if high >= 0 and np.array_equal(cells, np.pad(np.arange(size), (low, high), mode)):
            return low
    return None


def _recognise(moves: Moves, small: Any, large: Any, is_gradient: bool) -> RepeatOptions | None:
    axes = [(own.cells, own.places) if is_gradient else own for own in moves]
    for mode in PADDING_MODES[1:]:
        found = (_low_width(*own, a, b, mode) for own, a, b in zip(axes, small, large, strict=True))
        low = tuple(n for n in found if n is not None)
        if len(low) == len(axes):
            high = tuple(b - a - n for a, b, n in zip(small, large, low, strict=True))
            return RepeatOptions(None, low, high, mode)
    return None


def as_repeat(editor: Editor, call: JaxprEqn) -> list[Value] | None:
    """For a call of `jnp.pad` in one of those modes, or of its transpose: our primitive."""
    if call.primitive is not primitives.jit_p or call.params["name"] != "_pad":
        return None
    jaxpr = unwrapped(call.params["jaxpr"])
    arrays = [place for place, value in enumerate(call.invars) if value.aval.ndim]
    if len(arrays) != 1 or len(call.outvars) != 1:
        return None
    source, result = call.invars[arrays[0]], call.outvars[0].aval
    shapes = source.aval.shape, result.shape
    is_plain = all(
        isinstance(n, int | np.integer) and 0 < n <= _LONGEST_AXIS for n in sum(shapes, ())
    )
    is_sharded = any(result.sharding.spec) or any(source.aval.sharding.spec)
    if not is_plain or is_sharded or result.dtype not in NATIVE_DTYPES or shapes[0] == shapes[1]:
        return None
    is_gradient = result.size < source.aval.size
    moves = _moves_of(inline_calls(Graph(jaxpr.eqns, jaxpr.outvars)), jaxpr.invars[arrays[0]])
    small, large = shapes[::-1] if is_gradient else shapes
    if not (moves and (options := _recognise(moves, small, large, is_gradient))):
        return None
    operand = editor.reshape(source, (1, *source.aval.shape))
    made = editor.add(
        sum_copies_p if is_gradient else repeat_p, (1, *result.shape), operand, options=options
    )
    return [editor.reshape(made, result.shape)]


def _with_repeats(
    layer: JaxprEqn, images: Value, padded: Value, padding: RepeatOptions
) -> tuple[ConvOptions, list[int]] | None:
    """The layer's options and the shape of `images`, a reshape of `padded`, without the padding."""
    options, shape = layer.params["options"], list(images.aval.shape)
    if options.padding_mode != "constant" or any(a.low or a.high for a in options.window.axes):
        return None
    places, axes = same_axes(padded.aval.shape, images.aval.shape) or {}, list(options.window.axes)
    for axis, (low, high) in enumerate(zip(padding.low, padding.high, strict=True), 1):
        index = places.get(axis, 0) - 2 - options.channels_first
        if (low or high) and (min(low, high) < 0 or not 0 <= index < len(axes)):
            return None
        if low or high:
            shape[places[axis]] -= low + high
            axes[index] = replace(axes[index], size=shape[places[axis]], low=low, high=high)
    return replace(options, window=Window(tuple(axes)), padding_mode=padding.mode), shape


def fold_repeats(graph: Graph) -> Graph:
    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if equation.primitive in (forward_p, weight_grad_p):
            x, *others = equation.invars
            pad = editor.producer(before_reshapes(editor, x), repeat_p)
            if pad and (found := _with_repeats(equation, x, pad.outvars[0], pad.params["options"])):
                options, shape = found
                return [
                    editor.repeat(
                        equation, editor.reshape(pad.invars[0], shape), *others, options=options
                    )
                ]
        if equation.primitive is sum_copies_p:
            padded, padding = equation.invars[0], equation.params["options"]
            layer = editor.producer(sole_source(editor, graph, padded), input_grad_p)
            if (
                layer
                and len(layer.invars) == 2
                and (found := _with_repeats(layer, layer.outvars[0], padded, padding))
            ):
                options, shape = found
                dx = editor.add(input_grad_p, shape, *layer.invars, options=options)
                return [editor.reshape(dx, equation.outvars[0].aval.shape)]
        return None

    return rewrite(graph, rule)
