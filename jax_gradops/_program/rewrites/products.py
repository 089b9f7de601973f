"""Decides who runs a dense layer: our 1x1 convolution, or XLA's matrix product."""

import math
from collections.abc import Sequence

from jax import lax

from jax_gradops._backend.route import NATIVE_DTYPES
from jax_gradops._core.geometry import Axis, Window
from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._ops.conv.primitives import forward_p, input_grad_p, weight_grad_p
from jax_gradops._program.ir.batches import count_shards, is_batch_first
from jax_gradops._program.ir.builder import Builder, is_in_order
from jax_gradops._program.ir.graph import Freedom, Graph, Node, Value
from jax_gradops._program.ir.patterns import rewrite_nodes
from jax_gradops._program.schedule import cost
from jax_gradops._program.schedule.streaming import Streaming
from jax_gradops._program.twins import find_split_twins

# With fewer rows, packing the weights costs more than our microkernel gains.
LEAST_ROWS = 256
LEAST_CHANNELS = 16
LEAST_MULTIPLICATIONS = 2**20


def take_products(program: Graph) -> None:
    """Twins are taken together, or not at all."""
    graphs = list(program.with_bodies(Freedom.FULL))
    taken = {node for graph in graphs for node in graph.nodes if _gains(graph, node)}
    taken -= find_split_twins(program, taken)
    for graph in graphs:
        rewrite_nodes(graph, taken, _as_convolution)


class _Matrices:
    """An operand as a batch of matrices, if its axes lie so that this needs no transpose."""

    def __init__(self, value: Value, summed: Sequence[int], batch: Sequence[int]) -> None:
        free = [axis for axis in range(value.ndim) if axis not in (*batch, *summed)]
        self.value = value
        self.count, depth, self.width = (
            math.prod(value.shape[axis] for axis in axes) for axes in (batch, summed, free)
        )
        self.depth_last = is_in_order(value.shape, [*batch, *free, *summed])
        self.is_matrix = self.depth_last or is_in_order(value.shape, [*batch, *summed, *free])
        self.rows, self.channels = (self.width, depth) if self.depth_last else (depth, self.width)

    def as_images(self, build: Builder, images: int) -> Value:
        return build.reshape(self.value, (self.count, images, self.rows // images, self.channels))


def _count_images(graph: Graph, lhs: _Matrices) -> int:
    """Each device's rows are an image, unless each has matrices of its own."""
    return count_shards(graph) if lhs.count == 1 else 1


def _gains(graph: Graph, product: Node) -> bool:
    if product.kind != "dot_general":
        return False
    lhs, rhs = map(_Matrices, product.operands, *product.params["dimension_numbers"])
    dtype, *others = {value.dtype for value in (*product.operands, product.result)}
    if others or dtype not in NATIVE_DTYPES or not (lhs.is_matrix and rhs.is_matrix):
        return False
    if rhs.depth_last and not lhs.depth_last:  # No pass of a convolution reads them so.
        return False
    rows, each = lhs.rows, lhs.rows * lhs.channels * rhs.width
    is_thin = rows < LEAST_ROWS or min(lhs.channels, rhs.width) < LEAST_CHANNELS
    if is_thin or each < LEAST_MULTIPLICATIONS:
        return False
    with_rows = product.operands[: 1 if lhs.depth_last else 2]
    if rows % _count_images(graph, lhs) or not all(is_batch_first(graph, v) for v in with_rows):
        return False
    xla = graph.analysis(Streaming)
    added = sum(map(xla.added_bytes, (*product.operands, product.result)))
    return added <= xla.allowance and cost.product_gain(lhs.count * each, added) >= 0


def _as_convolution(build: Builder, product: Node) -> Value:
    summed, batch = product.params["dimension_numbers"]
    (lhs, rhs), result = map(_Matrices, product.operands, summed, batch), product.result
    is_weight_grad = not lhs.depth_last
    images = _count_images(build.graph, lhs)
    rows = lhs.rows // images
    # JAX writes a weight gradient as the transpose of dy.T @ x.
    swaps = is_weight_grad and all(reader.kind == "transpose" for reader in result.readers)
    first, second = (rhs, lhs) if swaps else (lhs, rhs)
    made = build.add(
        weight_grad_p if is_weight_grad else input_grad_p if rhs.depth_last else forward_p,
        (lhs.count, *((1, first.width) if is_weight_grad else (images, rows)), second.width),
        first.as_images(build, images),
        second.as_images(build, images if is_weight_grad else 1),
        options=ConvOptions(None, Window((Axis(rows, 1, 1, 1),)), 1, lax.Precision.HIGHEST),
    )
    if not swaps:
        return made
    start, middle = len(batch[0]), lhs.value.ndim - len(summed[0])
    order = [*range(start), *range(middle, result.ndim), *range(start, middle)]
    swapped = build.reshape(made, [result.shape[axis] for axis in order])
    return build.transpose(swapped, map(order.index, range(result.ndim)))
