"""A layer whose padding copies cells of `x`, as that padding and a layer without any.

Only the CPU's kernels read the copied cells where they lie. Every other route takes these two.
"""

from collections.abc import Callable
from dataclasses import replace

import jax

from jax_gradops._core.dtypes import widen
from jax_gradops._core.geometry import Window
from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._ops.pad.copies import CopyPadOptions, pad_with_copies, sum_copies

Pass = Callable[..., jax.Array]


def split(options: ConvOptions) -> tuple[CopyPadOptions, ConvOptions]:
    def per_axis(widths: tuple[int, ...]) -> tuple[int, ...]:
        return (0, 0, *widths) if options.channels_first else (0, *widths, 0)

    window = options.window
    route = "xla" if options.implementation == "xla" else None
    widths = per_axis(window.padding_low), per_axis(window.padding_high)
    unpadded = Window(tuple(replace(a, size=a.padded, low=0, high=0) for a in window.axes))
    return (
        CopyPadOptions(route, *widths, options.padding_mode),
        replace(options, window=unpadded, padding_mode="constant"),
    )


def of_padded(run: Pass, options: ConvOptions, x: jax.Array, *others: jax.Array) -> jax.Array:
    """For the forward pass or the weight gradient."""
    padding, plain = split(options)
    return run(plain, pad_with_copies(padding, x), *others)


def input_grad(run: Pass, options: ConvOptions, dy: jax.Array, w: jax.Array) -> jax.Array:
    padding, plain = split(options)
    # Widened, or each copy would be rounded before it is added.
    return sum_copies(padding, run(plain, widen(dy), widen(w))).astype(dy.dtype)
