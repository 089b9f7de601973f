"""Runs the matrix products of dense layers as 1x1 convolutions, where that is faster."""

import math

from jax import lax
from jax.extend.core import primitives

from jax_gradops._backend.route import NATIVE_DTYPES
from jax_gradops._core.geometry import Axis, Window
from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._ops.conv.primitives import forward_p, input_grad_p, weight_grad_p
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, rewrite

# With fewer rows, packing the weights costs more than our microkernel gains.
LEAST_ROWS = 256
LEAST_CHANNELS = 16
LEAST_PRODUCTS = 2**20


def take_products(graph: Graph) -> Graph:
    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if equation.primitive is not primitives.dot_general_p:
            return None
        readers = graph.readers[equation.outvars[0]]
        is_transposed = all(r and r.primitive is primitives.transpose_p for r in readers)
        return _as_convolution(editor, equation, is_transposed)

    return rewrite(graph, rule)


class _Matrices:
    """An operand as a batch of matrices, if its axes lie so that this needs no transpose."""

    def __init__(self, value: Value, batch: tuple[int, ...], summed: tuple[int, ...]) -> None:
        shape = value.aval.shape
        free = [axis for axis in range(len(shape)) if axis not in (*batch, *summed)]
        self.value = value
        self.count, self.depth, self.width = (
            math.prod(shape[axis] for axis in axes) for axes in (batch, summed, free)
        )

        def lies_as(*order: int) -> bool:
            moved = [axis for axis in order if shape[axis] != 1]
            return moved == sorted(moved)

        self.depth_last = lies_as(*batch, *free, *summed)
        self.is_matrix = self.depth_last or lies_as(*batch, *summed, *free)

    def as_images(self, editor: Editor) -> Value:
        sizes = (self.width, self.depth) if self.depth_last else (self.depth, self.width)
        return editor.reshape(self.value, (self.count, 1, *sizes))


def _as_convolution(editor: Editor, equation: JaxprEqn, is_transposed: bool) -> list[Value] | None:
    result, params = equation.outvars[0].aval, equation.params
    summed, batch = params["dimension_numbers"]
    lhs, rhs = map(_Matrices, equation.invars, batch, summed)
    same_types = all(value.aval.dtype == result.dtype for value in equation.invars)
    if not (same_types and result.dtype in NATIVE_DTYPES and lhs.is_matrix and rhs.is_matrix):
        return None
    # Anything else names an algorithm.
    if not isinstance(params["precision"], tuple | None):
        return None

    is_weight_grad = not lhs.depth_last and not rhs.depth_last
    if is_weight_grad:
        rows, channels = lhs.depth, min(lhs.width, rhs.width)
    else:
        rows, channels = lhs.width, min(rhs.depth, rhs.width)
    products = lhs.width * lhs.depth * rhs.width
    if rows < LEAST_ROWS or channels < LEAST_CHANNELS or products < LEAST_PRODUCTS:
        return None
    if not (is_weight_grad or lhs.depth_last):
        return None

    options = ConvOptions(None, Window((Axis(rows, 1, 1, 1),)), 1, lax.Precision.HIGHEST)
    # JAX writes a weight gradient as the transpose of dy.T @ x.
    swaps = is_weight_grad and is_transposed
    first, second = (rhs, lhs) if swaps else (lhs, rhs)
    primitive = weight_grad_p if is_weight_grad else input_grad_p if rhs.depth_last else forward_p
    product = editor.add(
        primitive,
        (lhs.count, 1, first.width, second.width),
        first.as_images(editor),
        second.as_images(editor),
        options=options,
    )
    if not swaps:
        return [editor.reshape(product, result.shape)]
    start, middle = len(batch[0]), lhs.value.aval.ndim - len(summed[0])
    order = [*range(start), *range(middle, result.ndim), *range(start, middle)]
    swapped = editor.reshape(product, [result.shape[axis] for axis in order])
    return [editor.transpose(swapped, map(order.index, range(result.ndim)))]
