"""Each gradient of a layer that is mapped over its weights, as the one convolution of `lax`.

On a GPU's XLA route, that gets other calls of cuDNN than each member's gradient would, mapped.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Primitive

from jax_gradops._backend import route
from jax_gradops._ops.conv.axes import Axes, activation_axes, rearrange, weight_axes
from jax_gradops._ops.conv.options import ConvOptions


def is_left_to_cudnn(primitive: Primitive, options: ConvOptions, *operands: Any) -> bool:
    """Whether this pass is of several problems that share nothing, and takes that route."""
    platform, problems = route.expected_platform(), operands[0].shape[0]
    if not route.is_cuda(platform) or jax.export.is_symbolic_dim(problems):
        return False
    if problems < 2 or operands[1].shape[0] != problems or any(0 in a.shape for a in operands):
        return False
    call = route.call_for(primitive, options, *map(jax.typeof, operands))
    return isinstance(route.choose(platform, call), str)


def _as_one(options: ConvOptions, array: jax.Array, source: Axes, target: Axes) -> jax.Array:
    sizes = {"p": array.shape[0], "g": options.groups}
    return rearrange(array, ["p", *source], target, sizes)[None]


def summed(
    run: Callable[..., jax.Array],
    options: ConvOptions,
    source: jax.Array,
    w: jax.Array,
    is_forward: bool,
) -> jax.Array:
    """The sum over the problems of a forward pass or an input gradient, as more channels."""
    source = _as_one(options, source, *(activation_axes(options, "n", c) for c in ("gc", "gpc")))
    merged = weight_axes(options, *(("pi", "go") if is_forward else ("i", "gpo")))
    return run(options, source, _as_one(options, w, weight_axes(options, "i", "go"), merged))


def weight_grad(
    run: Callable[..., jax.Array], options: ConvOptions, x: jax.Array, dy: jax.Array
) -> jax.Array:
    """With the problems as more groups."""
    sizes = {"p": x.shape[0], "g": options.groups}
    axes = [activation_axes(options, "n", channels) for channels in ("gc", "pgc")]
    merged = replace(options, groups=sizes["p"] * sizes["g"])
    dw = run(merged, _as_one(options, x, *axes), _as_one(options, dy, *axes))[0]
    target = ["p", *weight_axes(options, "i", "go")]
    return rearrange(dw, weight_axes(options, "i", "pgo"), target, sizes)
