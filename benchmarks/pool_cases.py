"""The passes of a max or average pooling layer in each library."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import torch
from jax import lax

import jax_gradops as jg
from benchmarks.case import CHANNELS_LAST, Case, Role, random_arrays
from benchmarks.layers import Layer


def pool_cases(layer: Layer) -> list[Case]:
    x, dy = random_arrays(layer.x_shape, layer.y_shape)
    flops = dy.size * layer.taps
    forward_bytes = x.nbytes * layer.covered_fraction + dy.nbytes
    ours, stock = partial(_our_pool, layer), partial(_stock_pool, layer)
    return [
        Case(
            "forward",
            inputs=[(Role.ACTIVATION, x)],
            output_roles=[Role.ACTIVATION],
            ours=lambda *args: [ours(*args)],
            stock=lambda *args: [stock(*args)],
            torch=lambda x: [_torch_pool(layer, x)],
            flops=flops,
            least_bytes=forward_bytes,
        ),
        Case(
            "forward+backward",
            inputs=[(Role.ACTIVATION, x), (Role.ACTIVATION, dy)],
            output_roles=[Role.ACTIVATION, Role.ACTIVATION],
            ours=partial(_jax_forward_backward, ours),
            stock=partial(_jax_forward_backward, stock),
            torch=partial(_torch_forward_backward, layer),
            flops=flops + (dy.size if layer.op == "max_pool" else flops),
            least_bytes=forward_bytes + dy.nbytes + x.nbytes,
        ),
    ]


def _our_pool(layer: Layer, layout: str, x: jax.Array) -> jax.Array:
    return getattr(jg, layer.op)(
        x,
        layer.per_axis(layer.window),
        stride=layer.stride,
        padding=layer.padding,
        dilation=layer.dilation,
        layout=layout,
        implementation="native",
    )


def _stock_pool(layer: Layer, layout: str, x: jax.Array) -> jax.Array:
    def on_all_axes(spatial: int, other: int) -> tuple[int, ...]:
        if layout == CHANNELS_LAST:
            return (other, *layer.per_axis(spatial), other)
        return (other, other, *layer.per_axis(spatial))

    reduce = partial(
        lax.reduce_window,
        window_dimensions=on_all_axes(layer.window, 1),
        window_strides=on_all_axes(layer.stride, 1),
        padding=[(width, width) for width in on_all_axes(layer.padding, 0)],
        window_dilation=on_all_axes(layer.dilation, 1),
    )
    if layer.op == "max_pool":
        return reduce(x, -np.inf, lax.max)
    return reduce(x, 0.0, lax.add) / layer.taps


def _jax_forward_backward(
    pool: Callable[..., jax.Array], layout: str, x: jax.Array, dy: jax.Array
) -> list[jax.Array]:
    y, pullback = jax.vjp(partial(pool, layout), x)
    return [y, *pullback(dy)]


def _torch_pool(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    pool = getattr(torch.nn.functional, f"{layer.op}{layer.rank}d")
    # PyTorch's average pools have no such argument.
    dilation = {"dilation": layer.dilation} if layer.dilation > 1 else {}
    return pool(x, layer.window, layer.stride, layer.padding, **dilation)


def _torch_forward_backward(layer: Layer, x: torch.Tensor, dy: torch.Tensor) -> list[torch.Tensor]:
    x = x.detach().requires_grad_()
    y = _torch_pool(layer, x)
    return [y.detach(), *torch.autograd.grad(y, x, dy)]
