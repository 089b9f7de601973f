"""Moves the addition of a bias into the epilogue of the convolution or product before it."""

from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Node, Value
from jax_gradops._program.ir.patterns import Op, private, rule
from jax_gradops._program.ir.views import before_broadcast, coverage_of, is_widening

_LAYER = Op("gradops_conv_forward gradops_conv_input_grad", bias=None, name="layer")


@rule(Op("add", private(_LAYER), "term"))
def fold_bias(build: Builder, add: Node, layer: Node, term: Value) -> Value | None:
    y, total = layer.result, add.result
    # In a half type the epilogue rounds otherwise than the addition would.
    if total.dtype.itemsize == 2 and (add.twins or any(map(is_widening, total.readers))):
        return None
    channels = 2 if layer.params["options"].channels_first else y.ndim - 1
    per_channel = coverage_of((size, axis == channels) for axis, size in enumerate(y.shape))
    bias, coverage = before_broadcast(term, total.shape)
    if y.size != total.size or coverage != per_channel:
        return None
    return build.again(layer, *layer.operands, build.reshape(bias, (1, y.shape[channels])))
