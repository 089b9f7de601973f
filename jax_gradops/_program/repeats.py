"""Gives `jnp.pad`'s reflect, symmetric, edge and wrap modes to the convolution after them.

JAX writes those, and their gradients, as a call of slices, reversals and concatenations. Rather
than match each form, this works out which cells such a call moves where.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any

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
# An array is a sum of terms. Each has, for every axis, the operand's cell that each of its own
# cells holds, or -1 for zeros.
Terms = list[tuple[Cells, ...]]
# Beyond these, working a call out would take too long.
_MOST_TERMS, _LONGEST_AXIS = 256, 1 << 20


def _along(terms: Terms, axis: int, change: Any) -> Terms:
    changed = ((*own[:axis], change(own[axis]), *own[axis + 1 :]) for own in terms)
    return [own for own in changed if own[axis].max(initial=-1) >= 0]


def _padded(terms: Terms, axis: int, low: int, high: int) -> Terms:
    def change(cells: Cells) -> Cells:
        longer = np.pad(cells, (max(low, 0), max(high, 0)), constant_values=-1)
        return longer[max(-low, 0) : len(longer) + min(high, 0)]

    return _along(terms, axis, change) if low or high else terms


def _is_zero(value: Value) -> bool:
    return isinstance(value, Literal) and not np.any(value.val)


def _follow(equation: JaxprEqn, operands: Sequence[Terms]) -> list[Terms] | None:
    """The terms of the results, unless the equation does more than move and add cells."""
    name, params, terms = equation.primitive.name, equation.params, operands[0]
    shape, result = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    if name == "add_any":
        return [terms + operands[1]]
    if name == "concatenate":
        axis = params["dimension"]
        ends = [0, *accumulate(value.aval.shape[axis] for value in equation.invars)]
        parts = zip(operands, pairwise(ends), strict=True)
        return [[t for own, (a, b) in parts for t in _padded(own, axis, a, ends[-1] - b)]]
    if name == "split":
        ends = [0, *accumulate(map(int, params["sizes"]))]
        return [_padded(terms, params["axis"], -a, b - ends[-1]) for a, b in pairwise(ends)]
    if name == "rev":
        for axis in params["dimensions"]:
            terms = _along(terms, axis, np.flip)
    elif name == "slice" and max(params["strides"] or (1,)) == 1:
        limits = zip(params["start_indices"], params["limit_indices"], shape, strict=True)
        for axis, (start, stop, size) in enumerate(limits):
            terms = _padded(terms, axis, -start, stop - size)
    elif name == "pad" and _is_zero(equation.invars[1]):
        for axis, (low, high, interior) in enumerate(params["padding_config"]):
            if interior:
                return None
            terms = _padded(terms, axis, int(low), int(high))
    elif not (name in ("reshape", "copy") and shape == result and not params.get("dimensions")):
        return None
    return [terms]


def _follow_edge(
    last: JaxprEqn, producers: dict[Var, JaxprEqn], known: dict[Var, Terms]
) -> list[Terms] | None:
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
        is_split = middle == (*others[0], 1, size * count, *others[1])
        if is_split and size == 1 and names == ["broadcast_in_dim", "reshape"]:
            if [*steps[0].params["broadcast_dimensions"]] == [
                a for a in range(len(middle)) if a != axis + 1
            ]:
                return [_along(known[source], axis, partial(np.repeat, repeats=count))]
        elif is_split and count == 1 and names == ["reshape", "reduce_sum", "broadcast_in_dim"]:
            kept = [a for a in range(len(after)) if a != axis]
            if ([*steps[1].params["axes"]], [*last.params["broadcast_dimensions"]]) == (
                [axis, axis + 1],
                kept,
            ) and size <= _MOST_TERMS:
                return [
                    [t for i in range(size) for t in _padded(known[source], axis, -i, i + 1 - size)]
                ]
    return None


def _terms_of(body: Graph, operand: Value) -> Terms | None:
    known = {operand: [tuple(np.arange(size) for size in operand.aval.shape)]}
    producers = {value: equation for equation in body.equations for value in equation.outvars}
    for equation in body.equations:
        values = [v for v in equation.invars if not _is_zero(v)]
        if values and all(not isinstance(v, Literal) and v in known for v in values):
            results = _follow(equation, [[] if _is_zero(v) else known[v] for v in equation.invars])
        else:
            results = _follow_edge(equation, producers, known)
        if results is not None and max(map(len, results)) <= _MOST_TERMS:
            known.update(zip(equation.outvars, results, strict=True))
    return None if isinstance(body.outputs[0], Literal) else known.get(body.outputs[0])


def _moves(terms: Terms, is_gradient: bool) -> list[list[tuple[Cells, Cells]]]:
    """For each term and axis, pairs of a cell of the padded array and one of the other."""

    def pairs(cells: Cells) -> tuple[Cells, Cells]:
        (places,) = np.nonzero(cells >= 0)
        return (cells[places], places) if is_gradient else (places, cells[places])

    return [list(map(pairs, own)) for own in terms]


def _candidates(
    moves: Sequence[Sequence[tuple[Cells, Cells]]], small: Sequence[int], large: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], str]]:
    """The low widths and modes that might explain the moves."""
    lows = []
    for axis, (size, padded) in enumerate(zip(small, large, strict=True)):
        shifts = np.concatenate([np.unique(own[axis][0] - own[axis][1]) for own in moves])
        lows.append([int(n) for n in np.unique(shifts) if 0 <= n <= padded - size])
    if math.prod(map(len, lows)) <= _MOST_TERMS:
        yield from product(product(*lows), PADDING_MODES[1:])


def _recognise(terms: Terms, small: Any, large: Any, is_gradient: bool) -> RepeatOptions | None:
    """Compares two sums of products at random points: unequal ones agree about once in 2^30."""
    moves, rng = _moves(terms, is_gradient), np.random.default_rng(0)
    points = [
        [rng.integers(1 << 31, size=n) for n in sizes] for sizes in zip(large, small, strict=True)
    ]

    def value(axes: Sequence[tuple[Cells, Cells]]) -> int:
        return math.prod(int(u[a] @ v[b]) for (a, b), (u, v) in zip(axes, points, strict=True))

    total = sum(map(value, moves))
    for low, mode in _candidates(moves, small, large):
        high = tuple(b - a - n for a, b, n in zip(small, large, low, strict=True))
        cells = [np.pad(np.arange(n), own, mode) for n, *own in zip(small, low, high, strict=True)]  # type: ignore[call-overload]
        if (value([(np.arange(len(own)), own) for own in cells]) - total) % 2**64 == 0:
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
    terms = _terms_of(inline_calls(Graph(jaxpr.eqns, jaxpr.outvars)), jaxpr.invars[arrays[0]])
    small, large = shapes[::-1] if is_gradient else shapes
    if not (terms and (options := _recognise(terms, small, large, is_gradient))):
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
