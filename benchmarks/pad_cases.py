"""Zero padding of the spatial axes, and its gradient, in each library."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import torch

import jax_gradops as jg
from benchmarks.case import Case, Role, on_all_axes, random_arrays
from benchmarks.layers import Layer
from benchmarks.passes import Operator


def pad_cases(layer: Layer) -> list[Case]:
    x, dy = random_arrays(layer.dtype, layer.x_shape, layer.y_shape)
    pad = Operator(
        partial(_call_with_widths, partial(jg.pad, implementation="native"), layer),
        [partial(stock_pad, layer)],
        [partial(torch_pad, layer.padding)],
    )
    crop = Operator(
        partial(_call_with_widths, partial(jg.pad_backward, implementation="native"), layer),
        [partial(_stock_crop, layer)],
        [partial(torch_pad, -layer.padding)],  # What autograd calls.
    )
    return [
        pad.case([(Role.ACTIVATION, x)], flops=0, least_bytes=x.nbytes + dy.nbytes),
        crop.case([(Role.ACTIVATION, dy)], flops=0, least_bytes=2 * x.nbytes, pass_name="backward"),
    ]


def stock_pad(layer: Layer, layout: str, x: jax.Array) -> jax.Array:
    return _call_with_widths(jnp.pad, layer, layout, x)


def torch_pad(width: int, x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(x, (width, width) * (x.ndim - 2))


def _call_with_widths(
    function: Callable[..., jax.Array], layer: Layer, layout: str, array: jax.Array
) -> jax.Array:
    widths = [(layer.padding, layer.padding)] * layer.rank
    return function(array, on_all_axes(layout, widths, (0, 0)))


def _stock_crop(layer: Layer, layout: str, dy: jax.Array) -> jax.Array:
    return dy[on_all_axes(layout, layer.unpadded, slice(None))]
