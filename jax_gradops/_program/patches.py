"""Turns `lax.conv_general_dilated_patches` into a copy, and its gradient into a sum.

JAX writes it as a convolution with an identity matrix for weights. That takes memory for the square
of the window, and multiplies an inf by zeros.
"""

import math
from collections.abc import Sequence

from jax.extend.core import primitives

from jax_gradops._dropin import registry
from jax_gradops._dropin.equation import Equation
from jax_gradops._dropin.translation import translate
from jax_gradops._ops.conv.primitives import forward_p, input_grad_p
from jax_gradops._ops.patches.options import PatchOptions
from jax_gradops._ops.patches.primitives import col2im_p, im2col_p
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, rewrite
from jax_gradops._program.takeovers import traced, write_out
from jax_gradops._program.views import constant_of, is_broadcast, is_reshape

# An array's elements in order, as nested loops over a matrix's: the length and step of each.
Walk = list[tuple[int, int]]

_MOVES = ("transpose", "rev", "broadcast_in_dim", "tile")


def copy_patches(graph: Graph) -> Graph:
    if not any(equation.primitive is primitives.iota_p for equation in graph.equations):
        return graph
    written = rewrite(graph, _as_our_convolution)
    copied = rewrite(written, _as_copy)
    return graph if copied is written else copied


def _as_our_convolution(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
    """Whether or not XLA's would be faster."""
    if equation.primitive is not primitives.conv_general_dilated_p:
        return None
    if not _walk_over_identity(editor, equation.invars[1]):
        return None
    typed = Equation.from_jaxpr(equation)
    translation = translate(registry.ENTRIES[equation.primitive], typed)
    if isinstance(translation, str):
        return None
    return write_out(editor, traced(translation.run, typed.operands), equation.invars)


def _as_copy(editor: Editor, layer: JaxprEqn) -> list[Value] | None:
    if layer.primitive not in (forward_p, input_grad_p) or len(layer.invars) != 2:
        return None
    (source, w), options = layer.invars, layer.params["options"]
    if options.padding_mode != "constant":
        return None
    taps, groups = options.window.taps, options.groups
    is_shaped_so = w.aval.shape[0] == 1 and w.aval.size == groups * taps * taps
    if not is_shaped_so or w.aval.shape[1 if options.filters_first else -1] != groups * taps:
        return None
    # Filter t of each group must pick tap t. The matrix is its own transpose.
    wanted = [
        _merged(
            [(groups, 0), first, second] if options.filters_first else [first, (groups, 0), second]
        )
        for first, second in ([(taps, taps), (taps, 1)], [(taps, 1), (taps, taps)])
    ]
    if _walk_over_identity(editor, w) not in [(taps, walk) for walk in wanted]:
        return None

    # `lax` has the taps innermost. Our columns do only channels first, or with one channel.
    rank = source.aval.ndim
    there, back = (0, 1, rank - 1, *range(2, rank - 1)), (0, 1, *range(3, rank), 2)
    channels_first = options.channels_first or groups > 1
    if channels_first == options.channels_first:
        there = back = tuple(range(rank))
    copy = editor.add(
        im2col_p if layer.primitive is forward_p else col2im_p,
        [layer.outvars[0].aval.shape[axis] for axis in there],
        editor.transpose(source, there),
        options=PatchOptions(options.implementation, options.window, channels_first),
    )
    return [editor.transpose(copy, back)]


def _walk_over_identity(editor: Editor, value: Value) -> tuple[int, Walk] | None:
    """If `value` only rearranges and repeats an identity matrix: its size, and the walk."""
    steps = []
    while (step := editor.producer(value)) and (
        is_reshape(step) or step.primitive.name in (*_MOVES, "convert_element_type")
    ):
        steps.append(step)
        value = step.invars[0]
    if not step or not _is_identity(editor, step):
        return None
    size = value.aval.shape[0]
    walk: Walk | None = [(size * size, 1)]
    for step in reversed(steps):
        if walk is not None and step.primitive.name in _MOVES and not is_reshape(step):
            walk = _moved(walk, step)
    return None if walk is None else (size, walk)


def _is_identity(editor: Editor, equation: JaxprEqn) -> bool:
    shape = equation.outvars[0].aval.shape
    if equation.primitive is not primitives.eq_p or len(shape) != 2 or shape[0] != shape[1]:
        return False
    counted = set()
    for value in equation.invars:
        offset = editor.producer(value, primitives.add_p)
        if offset and constant_of(editor, offset.invars[1]) == 0:
            value = offset.invars[0]
        iota = editor.producer(value, primitives.iota_p)
        if iota and value.aval.shape == shape and value.aval.dtype.name in ("int32", "int64"):
            counted.add(iota.params["dimension"])
    return counted == {0, 1}


def _moved(walk: Walk, step: JaxprEqn) -> Walk | None:
    axes, params = _by_axis(walk, step.invars[0].aval.shape), step.params
    if axes is None:
        return None
    if step.primitive is primitives.transpose_p:
        axes = [axes[axis] for axis in params["permutation"]]
    elif step.primitive is primitives.rev_p:
        for axis in params["dimensions"]:
            axes[axis] = [(length, -distance) for length, distance in axes[axis]]
    elif is_broadcast(step):
        kept = dict(zip(params["broadcast_dimensions"], axes, strict=True))
        axes = [kept.get(axis) or [(size, 0)] for axis, size in enumerate(params["shape"])]
    elif "reps" in params:
        axes = [[(count, 0), *axis] for count, axis in zip(params["reps"], axes, strict=True)]
    else:
        return None
    return _merged([loop for axis in axes for loop in axis])


def _by_axis(walk: Walk, shape: Sequence[int]) -> list[Walk] | None:
    left, axes = walk[::-1], []
    for size in shape:
        axis: Walk = []
        while (wanted := size // math.prod(length for length, _ in axis)) > 1:
            length, distance = left.pop()
            taken = min(length, wanted)
            if length % taken or wanted % taken:
                return None
            axis.append((taken, distance * length // taken))
            if length > taken:
                left.append((length // taken, distance))
        axes.append(axis)
    return axes


def _merged(walk: Walk) -> Walk:
    merged: Walk = []
    for length, distance in walk:
        if length > 1 and merged and merged[-1][1] == length * distance:
            merged[-1] = (merged[-1][0] * length, distance)
        elif length > 1:
            merged.append((length, distance))
    return merged
