"""Lets the kernels read a transposed convolution's weights as they lie.

`lax.conv_transpose` and the libraries keep them mirrored: reversed along the window, and with the
inputs and outputs exchanged. Undoing that, each way, can take as long as the layer.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Node, Value
from jax_gradops._program.ir.patterns import Op, rule
from jax_gradops._program.ir.views import readers_of
from jax_gradops._program.ir.walks import Walk, merged, moves_behind, walk_of

# The kernels for fewer channels take no mirrored weights, and have few to flip.
_LEAST_CHANNELS = 8
_MOVES = ("rev", "transpose")


@rule(Op("gradops_conv_forward gradops_conv_input_grad", w="w"))
def read_mirrored(build: Builder, layer: Node, w: Value) -> Value | None:
    for options, order, window in _mirrored_forms(layer, w.shape):
        moves = moves_behind(w, _MOVES)
        for first in range(len(moves)):
            if walk_of(moves[first:]) == _walk(w.shape, order, range(w.ndim), window):
                mirrored = build.reshape(moves[first].operands[0], [w.shape[a] for a in order])
                operands = layer.named_operands | {"w": mirrored}
                return build.again(layer, *operands.values(), options=options)
    return None


def _is_last(move: Node) -> bool:
    return not any(reader.kind in _MOVES for reader in readers_of(move.result))


@rule(Op("rev transpose", where=_is_last))
def write_mirrored(build: Builder, last: Node) -> Value | None:
    moves = moves_behind(last.result, _MOVES)
    dw = moves[0].operands[0]
    is_private = all(len(move.operands[0].readers) == 1 for move in moves)
    if (layer := dw.producer).kind != "gradops_conv_weight_grad" or not is_private:
        return None
    for options, order, window in _mirrored_forms(layer, dw.shape):
        if walk_of(moves) == _walk(dw.shape, range(dw.ndim), order, window):
            shape = [dw.shape[axis] for axis in order]
            return build.again(layer, *layer.operands, shape=shape, options=options)
    return None


def _mirrored_forms(
    layer: Node, shape: Sequence[int]
) -> Iterator[tuple[ConvOptions, list[int], list[int]]]:
    """For weights of this shape: the options, their order of the axes, and the window's axes."""
    options, axes = layer.params["options"], range(1, len(shape))
    if options.filters_first:
        outputs, inputs, *window = axes
    else:
        *window, inputs, outputs = axes
    # At stride 1, Winograd's method gains more.
    if options.mirrored or options.groups > 1 or max(options.window.stride) == 1:
        return
    if options.window.taps > 1 and min(shape[inputs], shape[outputs]) >= _LEAST_CHANNELS:
        options = replace(options, mirrored=True)
        yield replace(options, filters_first=False), [0, *window, outputs, inputs], window
        yield replace(options, filters_first=True), [0, inputs, outputs, *window], window


def _walk(
    shape: Sequence[int], lying: Sequence[int], read: Sequence[int], window: list[int]
) -> Walk:
    """Reads in one order the axes that lie in another, and goes backwards along the window."""
    steps = {axis: math.prod(shape[a] for a in lying[i + 1 :]) for i, axis in enumerate(lying)}
    return merged((shape[a], -steps[a] if a in window else steps[a]) for a in read)
