"""Gives a bfloat16 layer a float32 result if the program widens it at once, as XLA does.

A layer whose widened result is summed, as by a norm, keeps its type: the other would double the
memory of mixed precision, and rule out the bfloat16 dot instructions.
"""

import jax.numpy as jnp

from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Node, Value
from jax_gradops._program.ir.patterns import Op, rule
from jax_gradops._program.ir.views import is_widening, readers_of


def _is_in_bfloat16(layer: Node) -> bool:
    return all(value.dtype == jnp.bfloat16 for value in (*layer.operands, layer.result))


@rule(Op("conv_general_dilated dot_general", where=_is_in_bfloat16), needs=Freedom.KEEP_SHAPES)
def widen_layer(build: Builder, layer: Node) -> Value | None:
    widenings = list(filter(is_widening, layer.result.readers))
    readers = [reader for widening in widenings for reader in readers_of(widening.result)]
    if not widenings or any(reader.kind == "reduce_sum" for reader in readers):
        return None
    operands = (build.convert(value, "float32") for value in layer.operands)
    wide = build.again(layer, *operands, dtype="float32", preferred_element_type=None)
    for widening in widenings:
        widening.result.replace_by(wide)
        widening.remove()
    return build.convert(wide, jnp.bfloat16)
