"""Runs the matrix products of dense layers as 1x1 convolutions, where that is faster and takes
little more memory."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from jax import lax
from jax.extend.core import primitives

from jax_gradops._backend.route import NATIVE_DTYPES
from jax_gradops._core.geometry import Axis, Window
from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._ops.conv.primitives import forward_p, input_grad_p, weight_grad_p
from jax_gradops._program.bodies import Body
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, Var, is_ordinary, rewrite
from jax_gradops._program.streaming import FREE_BYTES, Streaming, bytes_of, is_product
from jax_gradops._program.twins import Twins

# With fewer rows, packing the weights costs more than our microkernel gains.
LEAST_ROWS = 256
LEAST_CHANNELS = 16
LEAST_PRODUCTS = 2**20
# The multiplications on which our microkernel gains the time to store what XLA would stream.
PRODUCTS_FOR_A_BYTE = 16


def leave_streamed_layers(graph: Graph, twins: Twins) -> Graph:
    """Writes as a product each 1x1 convolution whose large result XLA would never store."""
    layers = [
        equation
        for equation in graph.equations
        if equation.primitive is primitives.conv_general_dilated_p and is_product(equation)
        if bytes_of(equation.outvars[0]) > FREE_BYTES and equation not in twins
    ]
    if not layers:
        return graph
    streaming = Streaming(graph)

    def is_left(layer: JaxprEqn) -> bool:
        """A loop can write over a result that ends in as large an array."""
        shrinks = bytes_of(streaming.end_of(layer.outvars[0])) < bytes_of(layer.outvars[0])
        return shrinks and streaming.added_by_product(layer) > streaming.allowance

    left = {layer.outvars[0] for layer in layers if is_left(layer)}

    def rule(editor: Editor, layer: JaxprEqn) -> list[Value] | None:
        if left.isdisjoint(layer.outvars):
            return None
        (x, w), result, params = layer.invars, layer.outvars[0].aval, layer.params
        filters, inputs, *window = params["dimension_numbers"].rhs_spec
        matrix = editor.transpose(w, [*window, inputs, filters])
        editor.define(
            [product := Var(result)],
            primitives.dot_general_p,
            x,
            editor.reshape(matrix, matrix.aval.shape[-2:]),
            dimension_numbers=(((result.ndim - 1,), (0,)), ((), ())),
            precision=params["precision"],
            preferred_element_type=result.dtype,
            out_sharding=None,
        )
        return [product]

    return rewrite(graph, rule)


def take_products(bodies: Sequence[Body], local: Sequence[Body], twins: Twins) -> None:
    """In the `local` bodies. Twins are taken together, or not at all."""
    taken = {(body, value) for body in local for value in _worth_taking(body.graph)}
    for expression, group in twins.among(bodies).items():
        own = {(b, e.outvars[0]) for b, e in group if e.primitive is primitives.dot_general_p}
        if expression in twins.out_of_reach or not own <= taken:
            taken -= own

    def rule(body: Body, editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if not equation.outvars or (body, equation.outvars[0]) not in taken:
            return None
        readers = body.graph.readers[equation.outvars[0]]
        is_transposed = all(r and r.primitive is primitives.transpose_p for r in readers)
        return _as_convolution(editor, equation, is_transposed)

    for body in local:
        body.graph = rewrite(body.graph, partial(rule, body))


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


def _factors(equation: JaxprEqn) -> Iterator[_Matrices]:
    summed, batch = equation.params["dimension_numbers"]
    return map(_Matrices, equation.invars, batch, summed)


def _worth_taking(graph: Graph) -> Iterator[Var]:
    products = list(filter(_is_faster, graph.equations))
    if not products:
        return
    streaming = Streaming(graph)
    for equation in products:
        lhs, rhs = _factors(equation)
        added = streaming.added_by_product(equation)
        work = lhs.count * lhs.width * lhs.depth * rhs.width
        if added <= min(streaming.allowance, work / PRODUCTS_FOR_A_BYTE):
            yield equation.outvars[0]


def _is_faster(equation: JaxprEqn) -> bool:
    """Given its operands and result in memory."""
    if equation.primitive is not primitives.dot_general_p or not is_ordinary(equation):
        return False
    result, (lhs, rhs) = equation.outvars[0].aval, _factors(equation)
    same_types = all(value.aval.dtype == result.dtype for value in equation.invars)
    if not (same_types and result.dtype in NATIVE_DTYPES and lhs.is_matrix and rhs.is_matrix):
        return False
    if lhs.depth_last:
        rows, channels = lhs.width, min(rhs.depth, rhs.width)
    elif not rhs.depth_last:
        rows, channels = lhs.depth, min(lhs.width, rhs.width)
    else:
        return False
    products = lhs.width * lhs.depth * rhs.width
    return rows >= LEAST_ROWS and channels >= LEAST_CHANNELS and products >= LEAST_PRODUCTS


def _as_convolution(editor: Editor, equation: JaxprEqn, is_transposed: bool) -> list[Value]:
    result, (lhs, rhs) = equation.outvars[0].aval, _factors(equation)
    summed, batch = equation.params["dimension_numbers"]
    is_weight_grad = not lhs.depth_last
    rows = lhs.depth if is_weight_grad else lhs.width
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
