"""The passes of a max or average pooling layer in each library."""

from functools import partial

import jax
import numpy as np
import torch
from jax import lax

import jax_gradops as jg
from benchmarks.case import Case, Role, on_all_axes, random_arrays
from benchmarks.layers import Layer
from benchmarks.passes import Operator


def pool_cases(layer: Layer) -> list[Case]:
    x, dy = random_arrays(layer.dtype, layer.x_shape, layer.y_shape)
    flops = dy.size * layer.taps
    backward_flops = dy.size if layer.op == "max_pool" else flops
    forward_bytes = x.nbytes * layer.covered_fraction + dy.nbytes
    pool = Operator(
        partial(_our_pool, layer), [partial(_stock_pool, layer)], [partial(_torch_pool, layer)]
    )
    inputs = [(Role.ACTIVATION, x)]
    return [
        pool.case(inputs, flops, forward_bytes),
        pool.training_case(
            inputs, dy, flops + backward_flops, forward_bytes + dy.nbytes + x.nbytes
        ),
    ]


def _our_pool(layer: Layer, layout: str, x: jax.Array) -> jax.Array:
    pool, window = getattr(jg, layer.op), layer.per_axis(layer.window)
    return pool(x, window, **layer.window_options, layout=layout, implementation="native")


def _stock_pool(layer: Layer, layout: str, x: jax.Array) -> jax.Array:
    reduce = partial(
        lax.reduce_window,
        window_dimensions=on_all_axes(layout, layer.per_axis(layer.window), 1),
        window_strides=on_all_axes(layout, layer.per_axis(layer.stride), 1),
        padding=on_all_axes(layout, [(layer.padding, layer.padding)] * layer.rank, (0, 0)),
        window_dilation=on_all_axes(layout, layer.per_axis(layer.dilation), 1),
    )
    if layer.op == "max_pool":
        return reduce(x, -np.inf, lax.max)
    return reduce(x, 0.0, lax.add) / layer.taps


def _torch_pool(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    pool = getattr(torch.nn.functional, f"{layer.op}{layer.rank}d")
    # PyTorch's average pools have no such argument.
    dilation = {"dilation": layer.dilation} if layer.dilation > 1 else {}
    return pool(x, layer.window, layer.stride, layer.padding, **dilation)
