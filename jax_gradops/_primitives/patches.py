"""A linear pair: windows copied into columns, and columns added up. Channels may come first."""

from typing import Any

import jax

from jax_gradops._layout import Layout, Parts, Shape
from jax_gradops._lowering import ffi, lax_patches
from jax_gradops._options import PatchOptions
from jax_gradops._primitives.definition import define
from jax_gradops._primitives.derivatives import define_linear_pair


def _cols_shape(options: PatchOptions, x: Any) -> Shape:
    form = Layout(options.channels_first, options.window.rank)
    batch, _, channels = form.split("x", x.shape[1:])
    return form.join(Parts(batch, options.output_size, channels * options.window.taps))


def _image_shape(options: PatchOptions, cols: Any) -> Shape:
    form = Layout(options.channels_first, options.window.rank)
    batch, _, rows = form.split("cols", cols.shape[1:])
    return form.join(Parts(batch, options.input_size, rows // options.window.taps))


_im2col_p = define("im2col", _cols_shape, ffi.IM2COL, lax_patches.im2col, per_example=1)
_col2im_p = define("col2im", _image_shape, ffi.COL2IM, lax_patches.col2im, per_example=1)
define_linear_pair(_im2col_p, _col2im_p)


def im2col(options: PatchOptions, x: jax.Array) -> jax.Array:
    return _im2col_p.bind(x, options=options)


def col2im(options: PatchOptions, cols: jax.Array) -> jax.Array:
    return _col2im_p.bind(cols, options=options)
