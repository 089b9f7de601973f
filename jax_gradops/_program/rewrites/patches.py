"""Turns `lax.conv_general_dilated_patches` into a copy, and its gradient into a sum.

JAX writes it as a convolution with an identity matrix for weights. That takes memory for the square
of the window, and multiplies an inf by zeros.
"""

from jax_gradops._core.geometry import padded_shape
from jax_gradops._dropin import registry
from jax_gradops._dropin.translation import translate
from jax_gradops._ops.conv import padding_modes
from jax_gradops._ops.pad.copies import pad_with_copies_p, sum_copies_p
from jax_gradops._ops.patches.options import PatchOptions
from jax_gradops._ops.patches.primitives import col2im_p, im2col_p
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Node, Value
from jax_gradops._program.ir.patterns import Op, rule
from jax_gradops._program.ir.views import constant_of
from jax_gradops._program.ir.walks import merged, moves_behind, walk_of
from jax_gradops._program.rewrites.takeovers import equation_of
from jax_gradops._program.schedule import cost
from jax_gradops._program.schedule.streaming import bytes_of

_MOVES = ("transpose", "rev", "broadcast_in_dim", "tile", "convert_element_type")
# Up to this many, a convolution with one-hot weights takes about as long as a copy and a transpose.
_FEW_TAPS = 64


def _moves_of_identity(w: Value) -> list[Node]:
    """Those that make `w` from an identity matrix, as `jnp.eye` writes it; otherwise none."""
    moves = moves_behind(w, _MOVES)
    matrix = moves[0].operands[0] if moves else w
    if matrix.producer.kind != "eq" or matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        return []
    counted = set()
    for value in matrix.producer.operands:
        if value.producer.kind == "add" and constant_of(value.producer.operands[1]) == 0:
            value = value.producer.operands[0]
        is_iota = value.producer.kind == "iota" and value.shape == matrix.shape
        if is_iota and value.dtype.name in ("int32", "int64"):
            counted.add(value.producer.params["dimension"])
    return moves if counted == {0, 1} else []


def _picks_taps(layer: Node) -> bool:
    """Whether filter `t` of each group is 1 at tap `t`, and 0 elsewhere."""
    w, options = layer.named_operands["w"], layer.params["options"]
    moves, taps, groups = _moves_of_identity(w), options.window.taps, options.groups
    filters = w.shape[1 if options.filters_first else -1]
    if not moves or (w.shape[0], filters, w.size) != (1, groups * taps, filters * taps):
        return False
    rows, columns, each_group = (taps, taps), (taps, 1), (groups, 0)
    # The matrix is its own transpose.
    wanted = [
        merged([each_group, a, b] if options.filters_first else [a, each_group, b])
        for a, b in ((rows, columns), (columns, rows))
    ]
    return moves[0].operands[0].shape[0] == taps and walk_of(moves) in wanted


_PATCHES = Op("gradops_conv_forward gradops_conv_input_grad", bias=None, where=_picks_taps)


@rule(
    Op("conv_general_dilated", where=lambda n: _moves_of_identity(n.operands[1])), Freedom.RESHAPE
)
def take_over(build: Builder, layer: Node) -> Value | None:
    """Whether or not XLA's convolution would be faster than ours."""
    equation = equation_of(layer)
    translation = translate(registry.ENTRIES[layer.primitive], equation)
    if isinstance(translation, str) or equation.is_left_to_xla:
        return None
    result = build.call(translation.run, layer.operands)
    return result if any(True for node in build.made for _ in _PATCHES.match(node)) else None


@rule(_PATCHES, needs=Freedom.RESHAPE)
def copy_patches(build: Builder, layer: Node) -> Value | None:
    options, value, shape = layer.params["options"], layer.operands[0], layer.result.shape
    is_forward, padding = layer.kind == "gradops_conv_forward", None
    if options.padding_mode != "constant":
        padding, options = padding_modes.split(options)
        images = value if is_forward else layer.result
        padded = padded_shape(images.shape, (0, *padding.low), (0, *padding.high))
        if is_forward:
            value = build.add(pad_with_copies_p, padded, value, options=padding)
        else:
            shape = padded
    # `lax` has the taps innermost. Our columns do only channels first, or with one channel.
    channels_first, rank = options.channels_first or options.groups > 1, value.ndim
    there = back = tuple(range(rank))
    if channels_first != options.channels_first:
        # Our convolution needs no transposed copy of the patches.
        is_large = bytes_of(layer.result if is_forward else value) > cost.FREE_BYTES
        if is_large and options.window.taps <= _FEW_TAPS:
            return None
        there, back = (0, 1, rank - 1, *range(2, rank - 1)), (0, 1, *range(3, rank), 2)
    copy = build.add(
        im2col_p if is_forward else col2im_p,
        [shape[axis] for axis in there],
        build.transpose(value, there),
        options=PatchOptions(options.implementation, options.window, channels_first),
    )
    value = build.transpose(copy, back)
    if padding and not is_forward:
        return build.add(sum_copies_p, layer.result.shape, value, options=padding)
    return value
