"""The passes of a depthwise convolution followed by a pointwise one, in each library."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import torch

import jax_gradops as jg
from benchmarks.case import CHANNELS_FIRST, Case, Role, random_arrays
from benchmarks.conv_cases import conv_flops, stock_conv, torch_conv, weight_shape
from benchmarks.layers import Layer
from benchmarks.passes import Operator


def separable_cases(layer: Layer) -> list[Case]:
    first = replace(layer, op="conv", out_channels=layer.in_channels, groups=layer.in_channels)
    second = replace(
        layer, op="conv", size=layer.out_size, window=1, stride=1, padding=0, dilation=1, groups=1
    )

    def stock(layout: str, x: jax.Array, depthwise: jax.Array, pointwise: jax.Array) -> jax.Array:
        return stock_conv(second, layout, stock_conv(first, layout, x, depthwise), pointwise)

    def in_torch(x: torch.Tensor, depthwise: torch.Tensor, pointwise: torch.Tensor) -> torch.Tensor:
        return torch_conv(second, torch_conv(first, x, depthwise), pointwise)

    x, *weights, dy = random_arrays(
        layer.dtype, layer.x_shape, weight_shape(first), weight_shape(second), layer.y_shape
    )
    inputs = [(Role.ACTIVATION, x), *((Role.WEIGHT, w) for w in weights)]
    flops = conv_flops(first) + conv_flops(second)
    weight_bytes = sum(w.nbytes for w in weights)
    forward_bytes = x.nbytes * layer.covered_fraction + weight_bytes + dy.nbytes
    backward_bytes = forward_bytes + x.nbytes + weight_bytes
    block = Operator(partial(_our_block, layer), [stock], [in_torch])
    return [
        block.case(inputs, flops, forward_bytes),
        block.training_case(inputs, dy, 3 * flops, forward_bytes + backward_bytes),
    ]


def _our_block(
    layer: Layer, layout: str, x: jax.Array, depthwise: jax.Array, pointwise: jax.Array
) -> jax.Array:
    # The weights arrive as `conv` takes them, and `separable_conv` wants Keras' in either layout.
    if layout == CHANNELS_FIRST:
        depthwise, pointwise = (jnp.moveaxis(w, (0, 1), (-1, -2)) for w in (depthwise, pointwise))
    return jg.separable_conv(
        x,
        depthwise.swapaxes(-1, -2),
        pointwise,
        **layer.window_options,
        layout=layout,
        implementation="native",
    )
