"""Grouped layers and ensembles on a mesh, in a form that reaches cuDNN without a gather.

XLA gathers the batch of a convolution with feature groups of several channels. But it splits one
with batch groups by whole groups, and on each device turns that into the other kind. So each shard
of the batch becomes more batch groups, and the transposes that this takes cancel with XLA's.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_gradops._backend import partition
from jax_gradops._core.spec import Call
from jax_gradops._ops.conv.axes import Axes, activation_axes, rearrange, weight_axes
from jax_gradops._ops.conv.options import ConvOptions

_CUDNN_AXES = 3


def forward(call: Call[ConvOptions], x: jax.Array, w: jax.Array) -> jax.Array:
    options = call.options
    padding = [(axis.low, max(axis.high, 0)) for axis in options.window.axes]
    return _convolve(call, x, w, weight_axes(options, "i", "go"), options.window.stride, padding)


def input_grad(call: Call[ConvOptions], dy: jax.Array, w: jax.Array) -> jax.Array:
    options = call.options
    window, axes = options.window, weight_axes(options, "o", "gi")
    w = lax.rev(w, [1 + place for place, axis in enumerate(axes) if axis.isdigit()])
    padding = [
        (a.extent - 1 - a.low, a.size + a.low - 1 - (a.outputs - 1) * a.stride) for a in window.axes
    ]
    if max(window.stride) > 1:
        # XLA inserts these zeros for any grouped layer. See `_convolve` for why it must not here.
        spatial = [(*pair, step - 1) for pair, step in zip(padding, window.stride, strict=True)]
        names = ["p", *activation_axes(options, "n", "c")]
        widths = [spatial[int(name)] if name.isdigit() else (0, 0, 0) for name in names]
        dy, padding = lax.pad(dy, dy.dtype.type(0), widths), [(0, 0)] * window.rank
    return _convolve(call, dy, w, axes, (1,) * window.rank, padding)


def _convolve(
    call: Call[ConvOptions],
    source: jax.Array,
    w: jax.Array,
    w_axes: Axes,
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> jax.Array:
    """In the names of axes, `d` counts the shards, and `i` and `o` are a group's channels."""
    options, problems = call.options, call.results[0].shape[0]
    sizes = {"p": problems, "d": partition.count_shards(call), "g": options.groups}
    # XLA splits groups only by their outermost factor, and either an ensemble's members or its
    # batch may be sharded. So there the shards lie along one more spatial axis, if there is room.
    extra = int(min(problems, sizes["d"]) > 1 and options.window.rank < _CUDNN_AXES)
    groups = "pg" if extra else "dpg"

    def with_shards(axes: Axes) -> list[str]:
        return [*axes[: axes.index("0")], *"d" * extra, *axes[axes.index("0") :]]

    lhs_axes = with_shards(activation_axes(options, groups + "n", "i"))
    rhs_axes = with_shards(weight_axes(options, "i", groups + "o"))
    result_axes = with_shards(activation_axes(options, "n", groups + "o"))
    source = jnp.broadcast_to(source, (problems, *source.shape[1:]))
    lhs = rearrange(source, ["p", *activation_axes(options, "dn", "gi")], lhs_axes, sizes)
    # XLA would take reversed weights or a dilated source for an input gradient, and would then
    # drop the batch groups, which gives a wrong result.
    w, copies = lax.optimization_barrier(w), 1 if extra else sizes["d"]
    w = jnp.broadcast_to(w, (copies, problems, *w.shape[1:]))
    rhs = rearrange(w, ["d", "p", *w_axes], rhs_axes, sizes | {"d": copies})

    def spec(axes: Axes, first: str, second: str) -> tuple[int, ...]:
        spatial = [*"d" * extra, *filter(str.isdigit, axes)]
        return tuple(map(axes.index, (first, second, *spatial)))

    numbers = lax.ConvDimensionNumbers(
        spec(lhs_axes, groups + "n", "i"),
        spec(rhs_axes, groups + "o", "i"),
        spec(result_axes, "n", groups + "o"),
    )
    result = lax.conv_general_dilated(
        lhs,
        rhs,
        (*[1] * extra, *stride),
        [*[(0, 0)] * extra, *padding],
        rhs_dilation=(*[1] * extra, *options.window.dilation),
        dimension_numbers=numbers,
        batch_group_count=math.prod(sizes[factor] for factor in groups),
        precision=options.precision,
    )
    return rearrange(result, result_axes, ["p", *activation_axes(options, "dn", "go")], sizes)
