"""im2col and col2im in each library. Each is the other's backward pass."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import torch

import jax_gradops as jg
from benchmarks.case import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Case,
    Role,
    activation_shape,
    on_all_axes,
    random_arrays,
)
from benchmarks.layers import Layer
from benchmarks.pad_cases import stock_pad, torch_pad
from benchmarks.passes import Operator


def im2col_cases(layer: Layer) -> list[Case]:
    x, columns = random_arrays(layer.dtype, layer.x_shape, _columns_shape(layer, CHANNELS_LAST))
    in_torch = [_torch_strided_copy, _torch_unfold] if layer.rank == 2 else [_torch_strided_copy]
    im2col = Operator(
        partial(_our_im2col, layer),
        [partial(_stock_im2col, layer)],
        [partial(function, layer) for function in in_torch],
    )
    least_bytes = x.nbytes * layer.covered_fraction + columns.nbytes
    return [im2col.case([(Role.ACTIVATION, x)], 0, least_bytes, output_role=Role.COLUMNS)]


def col2im_cases(layer: Layer) -> list[Case]:
    x, columns = random_arrays(layer.dtype, layer.x_shape, _columns_shape(layer, CHANNELS_LAST))
    in_torch = [_torch_add_taps, _torch_fold] if layer.rank == 2 else [_torch_add_taps]
    col2im = Operator(
        partial(_our_col2im, layer),
        [partial(_stock_col2im, layer)],
        [partial(function, layer) for function in in_torch],
    )
    return [col2im.case([(Role.COLUMNS, columns)], columns.size, columns.nbytes + x.nbytes)]


def _columns_shape(layer: Layer, layout: str) -> tuple[int, ...]:
    if layout == CHANNELS_LAST:
        return (layer.batch, *layer.out_size, layer.taps, layer.in_channels)
    return (layer.batch, layer.in_channels, layer.taps, *layer.out_size)


def _tap_slices(layer: Layer, layout: str) -> list[tuple[slice, ...]]:
    """What each tap reads of the padded input."""
    starts = range(0, layer.span, layer.dilation)
    per_axis = [
        [slice(start, start + (n - 1) * layer.stride + 1, layer.stride) for start in starts]
        for n in layer.out_size
    ]
    return [on_all_axes(layout, tap, slice(None)) for tap in product(*per_axis)]


def _our_im2col(layer: Layer, layout: str, x: jax.Array) -> jax.Array:
    window = layer.per_axis(layer.window)
    columns = jg.im2col(x, window, **layer.window_options, layout=layout, implementation="native")
    return columns.reshape(_columns_shape(layer, layout))


def _our_col2im(layer: Layer, layout: str, columns: jax.Array) -> jax.Array:
    return jg.col2im(
        columns.reshape(activation_shape(layout, layer.batch, layer.out_size, -1)),
        layer.size,
        layer.per_axis(layer.window),
        **layer.window_options,
        layout=layout,
        implementation="native",
    )


def _stock_im2col(layer: Layer, layout: str, x: jax.Array) -> jax.Array:
    """Slices: `lax.conv_general_dilated_patches` is a convolution, and slower."""
    padded = stock_pad(layer, layout, x)
    taps = [padded[index] for index in _tap_slices(layer, layout)]
    return jnp.stack(taps, axis=-2 if layout == CHANNELS_LAST else 2)


def _stock_col2im(layer: Layer, layout: str, columns: jax.Array) -> jax.Array:
    shape = activation_shape(layout, layer.batch, layer.size, layer.in_channels)
    x = jax.ShapeDtypeStruct(shape, columns.dtype)
    return jax.linear_transpose(partial(_stock_im2col, layer, layout), x)(columns)[0]


def _torch_unfold(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    columns = torch.nn.functional.unfold(x, layer.window, **layer.window_options)
    return columns.view(_columns_shape(layer, CHANNELS_FIRST))


def _torch_fold(layer: Layer, columns: torch.Tensor) -> torch.Tensor:
    flat = columns.flatten(3).flatten(1, 2)
    return torch.nn.functional.fold(flat, layer.size, layer.window, **layer.window_options)


def _torch_strided_copy(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    """One copy of a view with overlapping windows, in the memory order of `x`."""
    windows = torch_pad(layer.padding, x)
    outputs = range(2, 2 + layer.rank)
    for axis in outputs:
        windows = windows.unfold(axis, layer.span, layer.stride)[..., :: layer.dilation]
    if x.is_contiguous():
        columns = windows.movedim(tuple(outputs), tuple(range(-layer.rank, 0))).contiguous()
        return columns.view(_columns_shape(layer, CHANNELS_FIRST))
    columns = windows.movedim(1, -1).contiguous().view(_columns_shape(layer, CHANNELS_LAST))
    return columns.permute(Role.COLUMNS.channels_first_axes(columns.ndim))


def _torch_add_taps(layer: Layer, columns: torch.Tensor) -> torch.Tensor:
    """A sum per tap, in the memory order of `columns`. The result is a view, not a copy."""
    layout = CHANNELS_FIRST if columns.is_contiguous() else CHANNELS_LAST
    size = [n + 2 * layer.padding for n in layer.size]
    padded = columns.new_zeros(activation_shape(layout, layer.batch, size, layer.in_channels))
    if layout == CHANNELS_LAST:
        padded = padded.movedim(-1, 1)
    for index, tap in zip(_tap_slices(layer, CHANNELS_FIRST), columns.unbind(2), strict=True):
        padded[index].add_(tap)
    return padded[..., *layer.unpadded]
