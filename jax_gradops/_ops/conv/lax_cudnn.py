"""Convolution's three passes as JAX itself writes them, which XLA turns into calls of cuDNN.

The portable route widens half types, changes layouts and spells out the input gradient. On a GPU
that would lose the tensor cores, and the kernels that skip a stride's zeros.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_gradops._backend import partition
from jax_gradops._core.lax_window import transpose
from jax_gradops._core.spec import Call
from jax_gradops._ops.conv import lax_cudnn_shards
from jax_gradops._ops.conv.lax_grouped import xla_would_gather
from jax_gradops._ops.conv.lax_route import lax_conv
from jax_gradops._ops.conv.options import ConvOptions

_Route = Callable[..., jax.Array]


def _convolve(options: ConvOptions, x: jax.Array, w: jax.Array) -> jax.Array:
    padding = [(axis.low, max(axis.high, 0)) for axis in options.window.axes]
    return lax_conv(options, x, w, window_strides=options.window.stride, padding=padding)


def _add_bias(options: ConvOptions, y: jax.Array, bias: jax.Array | None) -> jax.Array:
    if bias is None:
        return y
    return y + lax.broadcast_in_dim(bias, y.shape, [1 if options.channels_first else y.ndim - 1])


def _forward(options: ConvOptions, shape: Any, x: Any, w: Any, bias: Any = None) -> jax.Array:
    return _add_bias(options, _convolve(options, x, w), bias)


def _input_grad(options: ConvOptions, shape: Any, dy: Any, w: Any, bias: Any = None) -> jax.Array:
    return _add_bias(options, transpose(partial(_convolve, options, w=w), shape, dy), bias)


def _weight_grad(options: ConvOptions, shape: Any, x: Any, dy: Any) -> jax.Array:
    return transpose(partial(_convolve, options, x), shape, dy)


def _is_ordinary(call: Call[ConvOptions]) -> bool:
    """Floats, nothing empty, and no padding that crops a window or fills one."""
    for axis in call.options.window.axes:
        # Cropping the cells beyond the last window is the same as leaving them.
        outputs = (axis.size + axis.low + max(axis.high, 0) - axis.extent) // axis.stride + 1
        is_narrow = 0 <= axis.low < axis.extent and axis.high < axis.extent
        if not (is_narrow and outputs == axis.outputs):
            return False
    arrays = (*call.operands, *call.results)
    return jnp.issubdtype(arrays[0].dtype, jnp.floating) and all(0 not in a.shape for a in arrays)


def _each_problem(one_problem: _Route, *operands: jax.Array) -> jax.Array:
    axes = [None if operand.shape[0] == 1 else 0 for operand in operands]
    arrays = [a[0] if axis is None else a for a, axis in zip(operands, axes, strict=True)]
    return jax.vmap(one_problem, axes)(*arrays) if 0 in axes else one_problem(*arrays)[None]


def _by_shards(run: _Route, call: Call[ConvOptions], source: Any, w: Any, *bias: Any) -> jax.Array:
    y = run(call, source, w)
    return _each_problem(partial(_add_bias, call.options), y, *bias) if bias else y


def _weight_grad_by_shards(call: Call[ConvOptions], x: jax.Array, dy: jax.Array) -> jax.Array:
    """The transpose of the mapped layer, which XLA splits. It gathers for the mapped transpose."""
    layer = partial(jax.vmap(partial(_convolve, call.options)), x)
    return transpose(layer, call.results[0].shape, dy)


def _route(one_problem: _Route, call: Call[ConvOptions]) -> _Route | None:
    if not _is_ordinary(call):
        return None
    if partition.applies_to(call):
        if one_problem is _weight_grad:
            if all(operand.shape[0] > 1 for operand in call.operands):
                return partial(_weight_grad_by_shards, call)
        elif xla_would_gather(call):
            is_forward = one_problem is _forward
            run = lax_cudnn_shards.forward if is_forward else lax_cudnn_shards.input_grad
            return partial(_by_shards, run, call)
    return partial(_each_problem, partial(one_problem, call.options, call.results[0].shape[1:]))


forward = partial(_route, _forward)
input_grad = partial(_route, _input_grad)
weight_grad = partial(_route, _weight_grad)
