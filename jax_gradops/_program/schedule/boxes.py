"""Gives a loop that is in the graph another box, or makes one that copies in a given box."""

import math
from typing import Any

from jax_gradops._ops.loop.code import ALL_AXES, COLUMNS, PLANES, ROWS, Attributes, Code
from jax_gradops._program.codegen.box import Sizes
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Node, Value

BY_ROW = PLANES | ROWS


def with_box(loop: Node, sizes: Sizes) -> Attributes | None:
    """None unless each array is whole or a scalar; or, if the columns stay, by row or by column."""
    attributes, elements = loop.params["loop"], math.prod(sizes)
    if math.prod(attributes.sizes) != elements or attributes.pieces or attributes.parts:
        return None
    axes, columns = [], attributes.sizes[2]
    for value, own in zip((*loop.operands, *loop.results), attributes.axes, strict=True):
        rows = value.size // (columns if own & COLUMNS else 1)
        if value.size in (1, elements):
            axes.append(ALL_AXES * (value.size > 1))
        elif columns == sizes[2] and rows in (1, elements // columns):
            axes.append(COLUMNS if rows == 1 else BY_ROW)
        else:
            return None
    # The order of a sum over rows depends on the box, and a twin's must stay.
    if loop.twins and not all(own & ROWS for own in axes[len(loop.operands) :]):
        return None
    return attributes._replace(sizes=sizes, axes=tuple(axes))


def copying_loop(build: Builder, value: Value, sizes: Sizes, dtype: Any, *fused: str) -> Node:
    code = Code()
    results = (code.read(value),)
    loop = Attributes(sizes, (ALL_AXES, ALL_AXES), code.integers(), results)
    return build.loop(loop, [build.type(value.shape, dtype)], [value], fused=fused)
