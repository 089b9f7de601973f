"""A linear pair: windows copied into columns, and columns added up. Channels may come first."""

import jax

from jax_gradops._ops.patches import specs
from jax_gradops._ops.patches.options import PatchOptions
from jax_gradops._primitives.definition import define
from jax_gradops._primitives.derivatives import define_linear_pair

im2col_p, col2im_p = define(specs.IM2COL), define(specs.COL2IM)
define_linear_pair(im2col_p, col2im_p)


def im2col(options: PatchOptions, x: jax.Array) -> jax.Array:
    return im2col_p.bind(x, options=options)


def col2im(options: PatchOptions, cols: jax.Array) -> jax.Array:
    return col2im_p.bind(cols, options=options)
