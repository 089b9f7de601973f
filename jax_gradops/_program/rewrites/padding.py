"""Folds padding into the convolution after it, and its gradient into the input gradient before it.

That saves a copy each way, and lets a kernel see that a layer is causal.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jax_gradops._core.geometry import Window
from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Node, Value
from jax_gradops._program.ir.patterns import Op, either, private, reshaped, rule
from jax_gradops._program.ir.views import constant_of, same_axes

# The cells before and after the real ones, for each axis.
Margins = list[tuple[int, int]]

_ZEROS = Op("pad", where=lambda pad: constant_of(pad.operands[1]) == 0, name="pad")
_PADDED = reshaped(either(_ZEROS, Op("gradops_pad_repeat", name="pad")))
_INPUT_GRAD = private(Op("gradops_conv_input_grad", name="layer"))


@rule(Op("conv_general_dilated", reshaped(_ZEROS), "w"), needs=Freedom.KEEP_SHAPES)
def into_lax_layer(build: Builder, layer: Node, pad: Node, w: Value) -> Value | None:
    x, source, params = layer.operands[0], pad.operands[0], layer.params
    spatial = params["dimension_numbers"].lhs_spec[2:]
    margins = _margins(pad, pad.result, x, spatial)
    if not margins or max(params["lhs_dilation"]) > 1:
        return None
    shape = _without(x.shape, margins)
    if source.shape != shape and build.graph.freedom < Freedom.RESHAPE:
        return None
    pairs = zip(params["padding"], (margins[axis] for axis in spatial), strict=True)
    padding = tuple((a + b, c + d) for (a, c), (b, d) in pairs)
    return build.again(layer, build.reshape(source, shape), w, padding=padding)


@rule(Op("gradops_conv_forward gradops_conv_weight_grad", x=_PADDED), needs=Freedom.RESHAPE)
def into_layer(build: Builder, layer: Node, pad: Node) -> Value | None:
    x, *others = layer.operands
    if not (found := _taking_in(layer, pad, pad.result, x)):
        return None
    options, shape = found
    return build.again(layer, build.reshape(pad.operands[0], shape), *others, options=options)


@rule(Op("pad slice gradops_pad_repeat_grad", _INPUT_GRAD), needs=Freedom.RESHAPE)
def into_input_grad(build: Builder, crop: Node, layer: Node) -> Value | None:
    if not (found := _taking_in(layer, crop, crop.operands[0], layer.result)):
        return None
    options, shape = found
    # Each copy of a cell would bring a bias of its own.
    if options.padding_mode != "constant" and "bias" in layer.named_operands:
        return None
    return build.again(layer, *layer.operands, shape=shape, options=options)


def _taking_in(
    layer: Node, change: Node, padded: Value, images: Value
) -> tuple[ConvOptions, tuple[int, ...]] | None:
    """The layer's options, and the shape of its `images`, if it were to do the padding itself."""
    options, window = layer.params["options"], layer.params["options"].window
    mode = change.params["options"].mode if "options" in change.params else "constant"
    has_own = any(window.padding_low) or any(window.padding_high)
    if options.padding_mode != "constant" or (mode != "constant" and has_own):
        return None
    spatial = range(2 + options.channels_first, images.ndim)[: window.rank]
    if not (margins := _margins(change, padded, images, spatial)):
        return None
    axes = (
        replace(axis, size=axis.size - low - high, low=axis.low + low, high=axis.high + high)
        for axis, (low, high) in zip(window.axes, margins[spatial[0] :], strict=False)
    )
    options = replace(options, window=Window(tuple(axes)), padding_mode=mode)
    return options, _without(images.shape, margins)


def _margins(change: Node, padded: Value, images: Value, spatial: Sequence[int]) -> Margins | None:
    """Those that `change` adds to `padded` or takes from it, on the axes of its reshape `images`.

    None unless that is all that it does, and along `spatial` axes only.
    """
    params, sign = change.params, 1 if padded is change.result else -1
    if change.kind == "pad":
        widths = [(sign * low, sign * high) for low, high, _ in params["padding_config"]]
        is_dense = not any(interior != 0 for *_, interior in params["padding_config"])
    elif change.kind == "slice":
        edges = zip(params["start_indices"], params["limit_indices"], padded.shape, strict=True)
        widths = [(start, size - limit) for start, limit, size in edges]
        is_dense = max(params["strides"] or (1,), default=1) == 1
    else:
        options, is_dense = params["options"], True
        widths = [(0, 0), *zip(options.low, options.high, strict=True)]
    are_plain = all(isinstance(n, int | np.integer) and n >= 0 for own in widths for n in own)
    if not (is_dense and are_plain) or 0 in (*change.operands[0].shape, *change.result.shape):
        return None
    places = same_axes(padded.shape, images.shape) or {}
    moved = {places.get(axis): (int(a), int(b)) for axis, (a, b) in enumerate(widths) if a or b}
    if not moved or any(axis not in spatial for axis in moved):
        return None
    return [moved.get(axis, (0, 0)) for axis in range(images.ndim)]


def _without(shape: Sequence[int], margins: Margins) -> tuple[int, ...]:
    return tuple(size - sum(own) for size, own in zip(shape, margins, strict=True))
