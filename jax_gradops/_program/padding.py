"""Folds zero padding into the convolution after it, and cropping into the input gradient before it.

That saves a copy each way, and lets a kernel see that a layer is causal.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jax.extend.core import primitives

from jax_gradops._core.geometry import Window
from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._ops.conv.primitives import forward_p, input_grad_p, weight_grad_p
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, rewrite
from jax_gradops._program.views import before_reshapes, constant_of, same_axes, sole_source

# The cells before and after the real ones, by axis.
Margins = dict[int, tuple[int, int]]


def fold_padding(graph: Graph, may_reshape: bool) -> Graph:
    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if equation.primitive is primitives.conv_general_dilated_p:
            return _into_lax(editor, equation, may_reshape)
        if may_reshape and equation.primitive in (forward_p, weight_grad_p):
            return _into_ours(editor, equation)
        if may_reshape and equation.primitive in (primitives.pad_p, primitives.slice_p):
            return _into_input_grad(editor, equation, graph)
        return None

    return rewrite(graph, rule)


def _moved(
    margins: Margins, source: Value, target: Value, spatial: Sequence[int]
) -> Margins | None:
    """The margins of `source` on the axes of its reshape, if they are all spatial."""
    places = same_axes(source.aval.shape, target.aval.shape) or {}
    moved = {places.get(axis, -1): own for axis, own in margins.items() if any(own)}
    is_plain = all(axis in spatial and min(own) >= 0 for axis, own in moved.items())
    return moved if moved and is_plain else None


def _without(shape: Sequence[int], margins: Margins) -> list[int]:
    return [size - sum(margins.get(axis, ())) for axis, size in enumerate(shape)]


def _unpadded(editor: Editor, x: Value, spatial: Sequence[int]) -> tuple[Value, Margins] | None:
    pad = editor.producer(before_reshapes(editor, x), primitives.pad_p)
    if not pad or constant_of(editor, pad.invars[1]) != 0 or 0 in pad.invars[0].aval.shape:
        return None
    config = pad.params["padding_config"]
    if not all(isinstance(n, int | np.integer) for own in config for n in own) or any(
        interior for *_, interior in config
    ):
        return None
    widths = {axis: (int(low), int(high)) for axis, (low, high, _) in enumerate(config)}
    margins = _moved(widths, pad.outvars[0], x, spatial)
    return (pad.invars[0], margins) if margins else None


def _into_lax(editor: Editor, equation: JaxprEqn, may_reshape: bool) -> list[Value] | None:
    (x, w), params = equation.invars, equation.params
    spatial = params["dimension_numbers"].lhs_spec[2:]
    found = _unpadded(editor, x, spatial) if max(params["lhs_dilation"], default=1) == 1 else None
    if not found:
        return None
    source, margins = found
    shape = tuple(_without(x.aval.shape, margins))
    if source.aval.shape != shape and not may_reshape:
        return None
    added = (margins.get(axis, (0, 0)) for axis in spatial)
    padding = tuple((a + b, c + d) for (a, c), (b, d) in zip(params["padding"], added, strict=True))
    return [editor.repeat(equation, editor.reshape(source, shape), w, padding=padding)]


def _spatial_axes(options: ConvOptions) -> range:
    first = 2 + options.channels_first
    return range(first, first + options.window.rank)


def _with_margins(options: ConvOptions, margins: Margins) -> ConvOptions:
    axes = []
    for place, axis in zip(_spatial_axes(options), options.window.axes, strict=True):
        low, high = margins.get(place, (0, 0))
        axes.append(
            replace(axis, size=axis.size - low - high, low=axis.low + low, high=axis.high + high)
        )
    return replace(options, window=Window(tuple(axes)))


def _into_ours(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
    (x, *others), options = equation.invars, equation.params["options"]
    if options.padding_mode != "constant" or not (
        found := _unpadded(editor, x, _spatial_axes(options))
    ):
        return None
    source, margins = found
    x = editor.reshape(source, _without(x.aval.shape, margins))
    return [editor.repeat(equation, x, *others, options=_with_margins(options, margins))]


def _into_input_grad(editor: Editor, crop: JaxprEqn, graph: Graph) -> list[Value] | None:
    whole, result, params = crop.invars[0], crop.outvars[0].aval, crop.params
    gradient = editor.producer(sole_source(editor, graph, whole), input_grad_p)
    if not gradient or 0 in result.shape or gradient.params["options"].padding_mode != "constant":
        return None
    if crop.primitive is primitives.pad_p:
        widths = [(-low, -high) for low, high, _ in params["padding_config"]]
        is_dense = not any(interior for *_, interior in params["padding_config"])
    else:
        ends = (
            size - end for size, end in zip(whole.aval.shape, params["limit_indices"], strict=True)
        )
        widths = list(zip(params["start_indices"], ends, strict=True))
        is_dense = max(params["strides"] or (1,), default=1) == 1
    options, dx = gradient.params["options"], gradient.outvars[0]
    cropped = {axis: (int(low), int(high)) for axis, (low, high) in enumerate(widths)}
    if not (is_dense and (margins := _moved(cropped, whole, dx, _spatial_axes(options)))):
        return None
    shape, options = _without(dx.aval.shape, margins), _with_margins(options, margins)
    smaller = editor.add(input_grad_p, shape, *gradient.invars, options=options)
    return [editor.reshape(smaller, result.shape)]
