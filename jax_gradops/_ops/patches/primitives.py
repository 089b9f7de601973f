"""A linear pair: windows copied into columns, and columns added up. Channels may come first.

Their layout is not a `LayoutFlag`: it also orders the elements of a column, so every route takes
it as it is.
"""

from typing import Any

from jax_gradops._backend.stand_ins import keeping_multiples
from jax_gradops._core.images import window_attributes
from jax_gradops._core.layout import Layout, Parts, Shape
from jax_gradops._core.spec import Attributes, Call, Operand, Result, Role, Spec, Target
from jax_gradops._ops.patches import lax_route
from jax_gradops._ops.patches.options import PatchOptions
from jax_gradops._primitives.definition import as_function, define
from jax_gradops._primitives.derivatives import define_linear_pair


def _cols_shape(options: PatchOptions, x: Any) -> Shape:
    layout = Layout(options.channels_first, options.window.rank)
    channels = layout.split("x", x.shape).channels
    return layout.join(Parts((), options.output_size, channels * options.window.taps))


def _image_shape(options: PatchOptions, cols: Any) -> Shape:
    layout = Layout(options.channels_first, options.window.rank)
    rows = layout.split("cols", cols.shape).channels
    return layout.join(Parts((), options.input_size, rows // options.window.taps))


def _attributes(options: PatchOptions) -> Attributes:
    return window_attributes(options) | {"channels_first": options.channels_first}


def _stand_in(call: Call[PatchOptions], axis: int, size: Any, number: int) -> int:
    return keeping_multiples(size, call.options.window.taps, number)


_IM2COL = Spec(
    "im2col",
    operands=(Operand("x", Role.PER_EXAMPLE),),
    results=(Result("cols", Role.PER_EXAMPLE, _cols_shape),),
    target=Target("gradops_im2col_v1", _attributes, _stand_in),
    lax_route=lax_route.im2col,
)
_COL2IM = Spec(
    "col2im",
    operands=(Operand("cols", Role.PER_EXAMPLE),),
    results=(Result("x", Role.PER_EXAMPLE, _image_shape),),
    target=Target("gradops_col2im_v1", _attributes, _stand_in),
    lax_route=lax_route.col2im,
)

im2col_p, col2im_p = define(_IM2COL), define(_COL2IM)
define_linear_pair(im2col_p, col2im_p)

im2col, col2im = as_function(im2col_p), as_function(col2im_p)
