"""The passes of a convolution layer, plain or transposed, in each library."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import jax
import torch
from jax import lax

import jax_gradops as jg
from benchmarks.case import CHANNELS_LAST, Case, Role, activation_shape, random_arrays
from benchmarks.layers import Layer
from benchmarks.passes import Operator

# Pass name -> whether it computes (dx, dw).
GRADIENT_MASKS = {"dx": (True, False), "dw": (False, True), "dx+dw": (True, True)}


def conv_cases(layer: Layer) -> list[Case]:
    transposed = layer.op == "conv_transpose"
    plain = _plain_counterpart(layer) if transposed else layer
    x, w, dy = random_arrays(layer.dtype, layer.x_shape, weight_shape(plain), layer.y_shape)
    operands = [(Role.ACTIVATION, x), (Role.WEIGHT, w)]
    flops = conv_flops(plain)
    x_read_bytes = x.nbytes * layer.covered_fraction
    ours = partial(_our_conv, layer)
    stock = partial(_stock_conv_transpose if transposed else stock_conv, layer)
    stock_gradients = (
        partial(_stock_transposed_gradients, plain)
        if transposed
        else partial(_jax_gradients, stock)
    )

    conv = Operator(ours, [stock], _torch_backends(layer, partial(torch_conv, layer)))
    forward = conv.case(operands, flops, x_read_bytes + w.nbytes + dy.nbytes)
    gradient_bytes = (w.nbytes + x.nbytes, x_read_bytes + w.nbytes)
    gradients = [
        Case(
            pass_name,
            inputs=[*operands, (Role.ACTIVATION, dy)],
            output_roles=list(compress([Role.ACTIVATION, Role.WEIGHT], mask)),
            ours=partial(_jax_gradients, ours, mask),
            stock=[partial(stock_gradients, mask)],
            torch=_torch_backends(layer, partial(_torch_gradients, layer, mask)),
            flops=flops * sum(mask),
            least_bytes=dy.nbytes + sum(compress(gradient_bytes, mask)),
            apart=partial(_each_gradient, ours) if all(mask) else None,
        )
        for pass_name, mask in GRADIENT_MASKS.items()
    ]
    return [forward, *gradients]


def weight_shape(layer: Layer) -> tuple[int, ...]:
    return (*layer.per_axis(layer.window), layer.in_channels // layer.groups, layer.out_channels)


def conv_flops(layer: Layer) -> int:
    return 2 * layer.batch * math.prod(layer.out_size) * math.prod(weight_shape(layer))


def _plain_counterpart(layer: Layer) -> Layer:
    """The convolution whose input gradient is this transposed one."""
    return replace(
        layer,
        op="conv",
        size=layer.out_size,
        in_channels=layer.out_channels,
        out_channels=layer.in_channels,
    )


def _our_conv(layer: Layer, layout: str, x: jax.Array, w: jax.Array) -> jax.Array:
    options = layer.window_options | {"padding": [layer.widths] * layer.rank}
    return getattr(jg, layer.op)(
        x, w, **options, groups=layer.groups, layout=layout, implementation="native"
    )


def stock_conv(layer: Layer, layout: str, x: jax.Array, w: jax.Array) -> jax.Array:
    axes = "DHW"[-layer.rank :]
    x_axes, w_axes = (
        (f"N{axes}C", f"{axes}IO") if layout == CHANNELS_LAST else (f"NC{axes}", f"OI{axes}")
    )
    return lax.conv_general_dilated(
        x,
        w,
        window_strides=layer.per_axis(layer.stride),
        padding=[layer.widths] * layer.rank,
        rhs_dilation=layer.per_axis(layer.dilation),
        dimension_numbers=(x_axes, w_axes, x_axes),
        feature_group_count=layer.groups,
    )


def _stock_conv_transpose(layer: Layer, layout: str, x: jax.Array, w: jax.Array) -> jax.Array:
    """The convolution that `lax.conv_transpose` emits, but with groups."""
    shape = activation_shape(layout, layer.batch, layer.out_size, layer.out_channels)
    conv = partial(stock_conv, _plain_counterpart(layer), layout, w=w)
    return jax.linear_transpose(conv, jax.ShapeDtypeStruct(shape, x.dtype))(x)[0]


def _stock_transposed_gradients(
    plain: Layer, mask: tuple[bool, bool], layout: str, x: jax.Array, w: jax.Array, dy: jax.Array
) -> list[jax.Array]:
    """Through the plain convolution: many times faster than autodiff of the transposed one."""
    dx, pullback = jax.vjp(partial(stock_conv, plain, layout, dy), w)
    return list(compress([dx, *pullback(x)], mask))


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


def _each_gradient(conv: Callable[..., jax.Array], *arguments: Any) -> list[jax.Array]:
    return [_jax_gradients(conv, GRADIENT_MASKS[name], *arguments)[0] for name in ("dx", "dw")]


def _torch_backends(layer: Layer, function: Callable[..., Any]) -> list[Callable[..., Any]]:
    """PyTorch's own transposed convolution can beat oneDNN's, as with one output channel."""

    def without_onednn(*tensors: torch.Tensor) -> Any:
        was_enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
        try:
            return function(*tensors)
        finally:
            torch.backends.mkldnn.enabled = was_enabled

    return [function, without_onednn] if layer.op == "conv_transpose" else [function]


def torch_conv(layer: Layer, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    y = torch.ops.aten.convolution(*_lift(layer, x, w), None, *_torch_options(layer))
    (y,) = _unlift(layer, y)
    # PyTorch pads both ends, so its users crop a causal layer's result.
    return y[..., *map(slice, layer.out_size)] if layer.causal else y


def _torch_gradients(
    layer: Layer, mask: tuple[bool, bool], x: torch.Tensor, w: torch.Tensor, dy: torch.Tensor
) -> list[torch.Tensor]:
    if layer.causal:  # The gradient of that crop.
        sizes = zip(replace(layer, causal=0).out_size, layer.out_size, strict=True)
        widths = [width for full, kept in sizes for width in (full - kept, 0)][::-1]
        dy = torch.nn.functional.pad(dy, widths)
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
        layer.op == "conv_transpose",
        (0,) * (lifted + layer.rank),
        layer.groups,
    )


def _lift(layer: Layer, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Views 1-D tensors as 2-D, the only way to reach PyTorch's channels-last kernels."""
    return [tensor.unsqueeze(2) if layer.rank == 1 else tensor for tensor in tensors]


def _unlift(layer: Layer, *tensors: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.squeeze(2) if layer.rank == 1 else tensor for tensor in tensors]
