"""Lets the kernels read a transposed convolution's weights as they lie.

`lax.conv_transpose` and the libraries keep them mirrored: reversed along the window, and with the
inputs and outputs exchanged. Undoing that, each way, can take as long as the layer.
"""

from dataclasses import replace
from typing import NamedTuple

from jax.extend.core import primitives

from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._ops.conv.primitives import forward_p, input_grad_p, weight_grad_p
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, rewrite
from jax_gradops._program.views import is_reshape, long_axes, same_axes

# The kernels for fewer channels take no mirrored weights, and have few to flip.
_LEAST_CHANNELS = 8
_MOVES = (primitives.rev_p, primitives.transpose_p)


class _Flip(NamedTuple):
    """How a value comes from `source`. Both lists have an entry for each axis longer than 1."""

    source: Value
    axes: list[int]  # its place among the source's longer axes
    is_reversed: list[bool]
    is_shared: bool  # whether others read the source, or a value in between


def fold_flips(graph: Graph) -> Graph:
    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if equation.primitive in (forward_p, input_grad_p):
            return _into_reader(editor, equation, graph)
        if equation.primitive in _MOVES and not _is_moved_again(graph, equation):
            return _into_weight_grad(editor, equation, graph)
        return None

    has_flips = any(equation.primitive is primitives.rev_p for equation in graph.equations)
    return rewrite(graph, rule) if has_flips else graph


def _is_moved_again(graph: Graph, equation: JaxprEqn) -> bool:
    readers = filter(None, graph.readers[equation.outvars[0]])
    return any(
        r.primitive in _MOVES or (is_reshape(r) and _is_moved_again(graph, r)) for r in readers
    )


def _trace_back(editor: Editor, graph: Graph, value: Value, step: JaxprEqn | None) -> _Flip:
    """`step` is the equation that makes `value`."""
    axes, is_shared = long_axes(value.aval.shape), False
    is_reversed = [False] * len(axes)
    while step:
        if step.primitive is primitives.transpose_p:
            axes = [step.params["permutation"][axis] for axis in axes]
        elif step.primitive is primitives.rev_p:
            turned = (axis in step.params["dimensions"] for axis in axes)
            is_reversed = [a != b for a, b in zip(is_reversed, turned, strict=True)]
        elif is_reshape(step) and (
            places := same_axes(value.aval.shape, step.invars[0].aval.shape)
        ):
            axes = [places[axis] for axis in axes]
        else:
            break
        value = step.invars[0]
        step = editor.producer(value)
        is_shared |= not step or len(graph.readers.get(value, ())) != 1
    return _Flip(value, [sorted(axes).index(axis) for axis in axes], is_reversed, is_shared)


def _mirrored(
    options: ConvOptions, shape: tuple[int, ...], lying: list[int], turned: set[int]
) -> tuple[ConvOptions, list[int]] | None:
    """The options and the shape for weights of `shape` whose longer axes lie in another order."""
    rank = options.window.rank
    if options.filters_first:
        outputs, inputs, *window = range(1, rank + 3)
    else:
        *window, inputs, outputs = range(1, rank + 3)
    # At stride 1, Winograd's method gains more.
    if options.mirrored or options.groups > 1 or max(options.window.stride) == 1:
        return None
    if min(shape[inputs], shape[outputs]) < _LEAST_CHANNELS:
        return None
    if not turned or turned != {axis for axis in window if shape[axis] > 1}:
        return None
    for first, order in enumerate([[0, *window, outputs, inputs], [0, inputs, outputs, *window]]):
        if [axis for axis in order if shape[axis] > 1] == lying:
            return replace(options, mirrored=True, filters_first=bool(first)), [
                shape[a] for a in order
            ]
    return None


def _into_reader(editor: Editor, layer: JaxprEqn, graph: Graph) -> list[Value] | None:
    x, w, *bias = layer.invars
    flip, own = _trace_back(editor, graph, w, editor.producer(w)), long_axes(w.aval.shape)
    lying = [axis for _, axis in sorted(zip(flip.axes, own, strict=True))]
    turned = {axis for axis, is_reversed in zip(own, flip.is_reversed, strict=True) if is_reversed}
    if not (found := _mirrored(layer.params["options"], w.aval.shape, lying, turned)):
        return None
    options, shape = found
    return [editor.repeat(layer, x, editor.reshape(flip.source, shape), *bias, options=options)]


def _into_weight_grad(editor: Editor, last: JaxprEqn, graph: Graph) -> list[Value] | None:
    flip = _trace_back(editor, graph, last.outvars[0], last)
    gradient = editor.producer(flip.source, weight_grad_p)
    if not gradient or flip.is_shared:
        return None
    own = flip.source.aval.shape
    lying = [long_axes(own)[place] for place in flip.axes]
    turned = {
        axis for axis, is_reversed in zip(lying, flip.is_reversed, strict=True) if is_reversed
    }
    if not (found := _mirrored(gradient.params["options"], own, lying, turned)):
        return None
    options, shape = found
    dw = editor.add(weight_grad_p, shape, *gradient.invars, options=options)
    return [editor.reshape(dw, last.outvars[0].aval.shape)]
