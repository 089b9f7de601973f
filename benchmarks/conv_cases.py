"""The passes of a convolution layer in each library."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import jax
import torch
from jax import lax

import jax_gradops as jg
from benchmarks.case import CHANNELS_LAST, Case, Role, random_arrays
from benchmarks.layers import Layer

# Pass name -> whether it computes (dx, dw).
GRADIENT_MASKS = {"dx": (True, False), "dw": (False, True), "dx+dw": (True, True)}


def conv_cases(layer: Layer) -> list[Case]:
    group_inputs = layer.in_channels // layer.groups
    w_shape = (*layer.per_axis(layer.window), group_inputs, layer.out_channels)
    x, w, dy = random_arrays(layer.x_shape, w_shape, layer.y_shape)
    operands = [(Role.ACTIVATION, x), (Role.WEIGHT, w)]
    flops = 2 * dy.size * layer.taps * group_inputs
    x_read_bytes = x.nbytes * layer.covered_fraction
    ours, stock = partial(_our_conv, layer), partial(_stock_conv, layer)

    forward = Case(
        "forward",
        inputs=operands,
        output_roles=[Role.ACTIVATION],
        ours=lambda *args: [ours(*args)],
        stock=lambda *args: [stock(*args)],
        torch=partial(_torch_forward, layer),
        flops=flops,
        least_bytes=x_read_bytes + w.nbytes + dy.nbytes,
    )
    gradient_bytes = (w.nbytes + x.nbytes, x_read_bytes + w.nbytes)
    gradients = [
        Case(
            pass_name,
            inputs=[*operands, (Role.ACTIVATION, dy)],
            output_roles=list(compress([Role.ACTIVATION, Role.WEIGHT], mask)),
            ours=partial(_jax_gradients, ours, mask),
            stock=partial(_jax_gradients, stock, mask),
            torch=partial(_torch_gradients, layer, mask),
            flops=flops * sum(mask),
            least_bytes=dy.nbytes + sum(compress(gradient_bytes, mask)),
        )
        for pass_name, mask in GRADIENT_MASKS.items()
    ]
    return [forward, *gradients]


def _our_conv(layer: Layer, layout: str, x: jax.Array, w: jax.Array) -> jax.Array:
    return jg.conv(
        x,
        w,
        stride=layer.stride,
        padding=layer.padding,
        dilation=layer.dilation,
        groups=layer.groups,
        layout=layout,
        implementation="native",
    )


def _stock_conv(layer: Layer, layout: str, x: jax.Array, w: jax.Array) -> jax.Array:
    axes = "DHW"[-layer.rank :]
    x_axes, w_axes = (
        (f"N{axes}C", f"{axes}IO") if layout == CHANNELS_LAST else (f"NC{axes}", f"OI{axes}")
    )
    return lax.conv_general_dilated(
        x,
        w,
        window_strides=layer.per_axis(layer.stride),
        padding=[(layer.padding, layer.padding)] * layer.rank,
        rhs_dilation=layer.per_axis(layer.dilation),
        dimension_numbers=(x_axes, w_axes, x_axes),
        feature_group_count=layer.groups,
    )


def _jax_gradients(
    conv: Callable[..., jax.Array],
    mask: tuple[bool, bool],
    layout: str,
    x: jax.Array,
    w: jax.Array,
    dy: jax.Array,
) -> list[jax.Array]:
    # The route that training takes; jit drops the forward pass and any unwanted gradient.
    _, pullback = jax.vjp(partial(conv, layout), x, w)
    return list(compress(pullback(dy), mask))


def _torch_forward(layer: Layer, x: torch.Tensor, w: torch.Tensor) -> list[torch.Tensor]:
    y = torch.ops.aten.convolution(*_lift(layer, x, w), None, *_torch_options(layer))
    return _unlift(layer, y)


def _torch_gradients(
    layer: Layer, mask: tuple[bool, bool], x: torch.Tensor, w: torch.Tensor, dy: torch.Tensor
) -> list[torch.Tensor]:
    gradients = torch.ops.aten.convolution_backward(
        *_lift(layer, dy, x, w), None, *_torch_options(layer), (*mask, False)
    )
    return _unlift(layer, *compress(gradients, mask))


def _torch_options(layer: Layer) -> tuple[Any, ...]:
    """Stride, padding, dilation, transposed, output padding and groups, for lifted tensors."""
    lifted = int(layer.rank == 1)
    return (
        (1,) * lifted + layer.per_axis(layer.stride),
        (0,) * lifted + layer.per_axis(layer.padding),
        (1,) * lifted + layer.per_axis(layer.dilation),
        False,
        (0,) * (lifted + layer.rank),
        layer.groups,
    )


def _lift(layer: Layer, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Views 1-D tensors as 2-D, the only way to reach PyTorch's channels-last kernels."""
    return [tensor.unsqueeze(2) if layer.rank == 1 else tensor for tensor in tensors]


def _unlift(layer: Layer, *tensors: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.squeeze(2) if layer.rank == 1 else tensor for tensor in tensors]
