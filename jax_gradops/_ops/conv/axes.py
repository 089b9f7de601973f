"""Moves axes by name. An axis is a string of one-letter factors, outermost first."""

import math
from collections.abc import Mapping, Sequence

import jax
from jax import lax

from jax_gradops._ops.conv.options import ConvOptions

Axes = Sequence[str]


def activation_axes(options: ConvOptions, batch: str, channels: str, order: Axes = ()) -> list[str]:
    """Those of one problem. The spatial axes are digits, which count up unless in this `order`."""
    spatial = order or map(str, range(options.window.rank))
    return [batch, channels, *spatial] if options.channels_first else [batch, *spatial, channels]


def weight_axes(options: ConvOptions, inputs: str, filters: str, order: Axes = ()) -> list[str]:
    spatial = order or map(str, range(options.window.rank))
    return [filters, inputs, *spatial] if options.filters_first else [*spatial, inputs, filters]


def rearrange(array: jax.Array, source: Axes, target: Axes, groups: Mapping[str, int]) -> jax.Array:
    """`groups` has the sizes of some factors; an axis has at most one other, which fills it.

    This is a split, a transpose and a merge, as in JAX's own rules, so that XLA cancels the two.
    """
    sizes = dict(groups)
    for axis, size in zip(source, array.shape, strict=True):
        for factor in set(axis) - set(groups):
            sizes[factor] = size // math.prod(groups.get(other, 1) for other in axis)
    before, after = ([f for f in "".join(axes) if groups.get(f) != 1] for axes in (source, target))
    if before != after:
        array = lax.reshape(array, [sizes[factor] for factor in before])
        array = lax.transpose(array, [before.index(factor) for factor in after])
    return lax.reshape(array, [math.prod(sizes[factor] for factor in axis) for axis in target])
