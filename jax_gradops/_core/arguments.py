"""Turns arguments as people write them into one clean form, or says what is wrong with them."""

import math
import numbers
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gradops._core.geometry import (
    PADDING_MODES,
    PADDING_NAMES,
    ROUNDINGS,
    SIZE_LIMIT,
    Axis,
    Window,
)
from jax_gradops._core.layout import Layout, Shape

Sizes = SupportsIndex | Sequence[SupportsIndex] | np.ndarray
Padding = str | SupportsIndex | Sequence[Sizes] | np.ndarray

# The most cells that a flat index or a winner can tell apart.
INDEX_LIMIT = 2**31 - 1

_PYTORCH_MODES = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}
MOST_CONV_AXES = 6

# Spelling -> (channels first, the spatial rank that it implies).
_LAYOUTS: dict[str, tuple[bool, int | None]] = {
    "channels_last": (False, None),
    "channels_first": (True, None),
} | {
    spelling: (first, len(letters))
    for letters in ("W", "L", "H", "HW", "DHW")
    for first, spelling in ((False, f"N{letters}C"), (True, f"NC{letters}"))
}


def is_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def on_host(value: Any) -> Any:
    """A JAX array whose values are known, as NumPy's. Inside `jit` its entries would be traced."""
    known = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return np.asarray(value) if known else value


def parse_array(name: str, value: Any) -> jax.Array:
    try:
        array = value if isinstance(value, jax.Array) else jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers; got {value!r:.80}") from error
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"{name} must be an array of numbers; got dtype {array.dtype}")
    return array


def parse_addends(name: str, value: Any) -> jax.Array:
    """An array whose elements are added up in their own type."""
    array = parse_array(name, value)
    if array.dtype == bool:
        raise TypeError(f"{name} is summed, so it must have a number type; got dtype bool")
    return array


def parse_ordered(name: str, value: Any) -> jax.Array:
    array = parse_array(name, value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(
            f"{name} must be real, as complex numbers have no order; got dtype {array.dtype}"
        )
    return array


def check_indexable(name: str, size: Shape) -> None:
    if math.prod(size) > INDEX_LIMIT:
        raise ValueError(
            f"{name} must have at most {INDEX_LIMIT} cells, as indices are int32; got {size}"
        )


def parse_choice(name: str, value: object, choices: Sequence[str]) -> str:
    """The one of `choices` that `value` spells, in any letter case."""
    if isinstance(value, str):
        for choice in choices:
            if value.lower() == choice.lower():
                return choice
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def parse_padding_mode(name: str, value: object) -> str:
    mode = parse_choice(name, value, [*PADDING_MODES, *_PYTORCH_MODES])
    return _PYTORCH_MODES.get(mode, mode)


def check_cells_to_copy(name: str, mode: str, sizes: Shape, *widths: Shape) -> None:
    """`widths` are the low and the high ones of axes that have `sizes` before padding."""
    for size, low, high in zip(sizes, *widths, strict=True):
        if mode != "constant" and (low or high) and (jax.export.is_symbolic_dim(size) or size == 0):
            raise ValueError(
                f"{name} {mode!r} copies cells, so a padded axis must have some, and a size that "
                f"is known while tracing; got sizes {sizes}"
            )


def parse_flag(name: str, value: object) -> bool:
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False; got {value!r}")


def _integer(name: str, entry: Any, given: object, least: int) -> int:
    """One `entry` of the argument `name`; errors show all that was `given`."""
    try:
        number = None if isinstance(entry, bool) else operator.index(entry)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} takes integers that are known while tracing; got {given!r}")
    if not least <= number <= SIZE_LIMIT:
        raise ValueError(f"{name} takes integers from {least} to {SIZE_LIMIT}; got {given!r}")
    return number


def parse_count(name: str, value: object) -> int:
    return _integer(name, value, value, least=1)


def parse_shape(name: str, value: Any) -> tuple[Any, ...]:
    """A shape whose sizes may be symbolic, as under `jax.export`."""
    if not is_sequence(value):
        raise TypeError(f"{name} must be a sequence of integers; got {value!r}")
    return tuple(
        size if jax.export.is_symbolic_dim(size) else _integer(name, size, value, least=0)
        for size in on_host(value)
    )


def parse_sizes(name: str, value: Any, rank: int, least: int = 1) -> Shape:
    if not is_sequence(value):
        return (_integer(name, value, value, least),) * rank
    if len(value) != rank:
        raise ValueError(
            f"{name} must be an int, or one int for each of the {rank} spatial axes; got {value!r}"
        )
    return tuple(_integer(name, entry, value, least) for entry in on_host(value))


def parse_output_size(output_size: Any, size: Shape) -> Shape:
    """None keeps an axis's size."""
    if is_sequence(output_size) and any(entry is None for entry in output_size):
        output_size = [n if m is None else m for n, m in zip(size, output_size, strict=True)]
    return parse_sizes("output_size", output_size, len(size), least=0)


def _padding_pairs(padding: Any, rank: int) -> list[Shape]:
    entries = on_host(padding) if is_sequence(padding) else [padding] * rank
    pairs = [on_host(entry) if is_sequence(entry) else (entry, entry) for entry in entries]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"padding must be a name, an int, or an int or a (low, high) pair for each of the "
            f"{rank} spatial axes, such as {[(1, 2)] * rank}; got {padding!r}"
        )
    return [
        tuple(_integer("padding", side, padding, -SIZE_LIMIT) for side in pair) for pair in pairs
    ]


def parse_pad_width(pad_width: Any, rank: int) -> tuple[Shape, Shape]:
    """The low and the high width of each axis, from any form that `jnp.pad` takes."""
    widths = on_host(pad_width)
    nested = is_sequence(widths) and all(map(is_sequence, widths))
    rows = [on_host(row) if is_sequence(row) else [row] for row in (widths if nested else [widths])]
    if len(rows) not in (1, rank) or any(
        len(row) not in (1, 2) or any(map(is_sequence, row)) for row in rows
    ):
        raise ValueError(
            f"pad_width must be an int, a (low, high) pair, or a pair for each of the {rank} "
            f"axes, such as {[(1, 2)] * rank}; got {pad_width!r}"
        )
    rows = rows * rank if len(rows) == 1 else rows
    low, high = (
        tuple(_integer("pad_width", row[side], pad_width, -SIZE_LIMIT) for row in rows)
        for side in (0, -1)
    )
    return low, high


def _unpadded_axes(size: Shape, shape: Shape, stride: object, dilation: object) -> list[Axis]:
    strides = parse_sizes("stride", stride, len(shape))
    dilations = parse_sizes("dilation", dilation, len(shape))
    axes = [Axis(*sizes) for sizes in zip(size, shape, strides, dilations, strict=True)]
    if any(axis.extent > SIZE_LIMIT for axis in axes):
        raise ValueError(
            f"dilation must not stretch the window {shape} beyond {SIZE_LIMIT} cells; "
            f"got {dilation!r}"
        )
    return axes


def _with_pairs(axes: list[Axis], padding: object) -> list[Axis]:
    pairs = zip(axes, _padding_pairs(padding, len(axes)), strict=True)
    return [replace(axis, low=low, high=high) for axis, (low, high) in pairs]


def parse_window(
    input_size: Shape,
    shape: Shape,
    stride: object,
    padding: object,
    dilation: object,
    rounding: object = "floor",
) -> Window:
    axes = _unpadded_axes(input_size, shape, stride, dilation)
    if isinstance(padding, str):
        if padding.lower() in (*PADDING_MODES, *_PYTORCH_MODES):
            raise ValueError(
                f"padding says how much to pad, as in 'SAME'; got {padding!r}, "
                "which is a convolution's padding_mode"
            )
        name = parse_choice("padding", padding, PADDING_NAMES)
        axes = [axis.with_named_padding(name) for axis in axes]
    else:
        axes = _with_pairs(axes, padding)
    if any(axis.padded < 0 for axis in axes):
        raise ValueError(
            f"padding must not crop more than the input's spatial size {input_size}; "
            f"got {padding!r}"
        )
    mode = parse_choice("rounding", rounding, ROUNDINGS)
    return Window(tuple(axis.with_rounding(mode) for axis in axes))


def parse_transposed_window(
    outputs: Shape,
    shape: Shape,
    stride: object,
    padding: object,
    dilation: object,
    output_padding: object,
) -> Window:
    """The window of the convolution that has `outputs`, the transposed one's input size."""
    axes = _unpadded_axes(outputs, shape, stride, dilation)
    extras = parse_sizes("output_padding", output_padding, len(shape), least=0)
    if isinstance(padding, str):
        name = parse_choice("padding", padding, PADDING_NAMES)
        if name.startswith("SAME") and any(extras):
            raise ValueError(
                f"output_padding must be 0 with padding {padding!r}, which already sets the "
                f"result's size; give the padding as numbers instead; got {output_padding!r}"
            )
        axes = [a.with_named_padding_for(n, name) for a, n in zip(axes, outputs, strict=True)]
    else:
        axes = _with_pairs(axes, padding)
    window = Window(tuple(map(Axis.with_size_for, axes, outputs, extras)))
    if not all(0 <= size <= SIZE_LIMIT for size in window.input_size):
        raise ValueError(
            f"stride {stride!r}, padding {padding!r} and output_padding {output_padding!r} give "
            f"a result of spatial size {window.input_size}; sizes must be from 0 to {SIZE_LIMIT}"
        )
    return window


def spelled_rank(layout: object) -> int | None:
    """The spatial axes of a layout such as "NHWC"."""
    return _LAYOUTS[parse_choice("layout", layout, list(_LAYOUTS))][1]


def parse_layout(layout: object, rank: int, rank_source: str, most: int = 3) -> Layout:
    """`rank_source` names the argument, with its value, from which `rank` was read."""
    if not 1 <= rank <= most:
        allowed = "1, 2 or 3" if most == 3 else f"1 to {most}"
        raise ValueError(f"{rank_source} means {rank} spatial axes; there must be {allowed}")
    channels_first, spelled = _LAYOUTS[parse_choice("layout", layout, list(_LAYOUTS))]
    if spelled not in (None, rank):
        raise ValueError(
            f"layout {layout!r} has {spelled} spatial axes, but {rank_source} means {rank}"
        )
    return Layout(channels_first, rank)


def parse_layout_by_sizes(layout: object, name: str, shape: Shape, **sizes: Any) -> Layout:
    """The layout of the array `name`, whose rank the first sequence among `sizes` tells."""
    for argument, value in sizes.items():
        if is_sequence(value):
            return parse_layout(layout, len(value), f"{argument} {value!r}")
    argument, value = next(iter(sizes.items()))
    source = f"{argument} {value!r} (an int: one batch axis) with {name} of shape {shape}"
    return parse_layout(layout, max(0, len(shape) - 2), source)


def parse_implementation(implementation: object) -> str | None:
    if implementation is None:
        return None
    return parse_choice("implementation", implementation, ("native", "xla"))


def parse_divisor(divisor: Any) -> float | None:
    if divisor is None:
        return None
    number = divisor.item() if isinstance(divisor, np.ndarray) and not divisor.ndim else divisor
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"divisor must be None or a Python or NumPy number; got {divisor!r}")
    if number == 0 or not math.isfinite(number):
        raise ValueError(f"divisor must be finite and not zero; got {divisor!r}")
    return float(number)


def _one_precision(entry: Any, given: object) -> lax.Precision:
    if isinstance(entry, str):
        entry = lax.DotAlgorithmPreset.__members__.get(entry.upper(), entry.lower())
    if entry is lax.DotAlgorithmPreset.DEFAULT:
        return lax.Precision.DEFAULT
    if isinstance(entry, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        # Convolutions have no such algorithms; full precision is never less than was asked for.
        return lax.Precision.HIGHEST
    try:
        return lax.Precision(entry)
    except (TypeError, ValueError):
        raise ValueError(
            "precision must be None, 'default', 'high', 'highest', a lax.Precision or a pair of "
            f"them; got {given!r}"
        ) from None


def parse_precision(precision: object) -> lax.Precision:
    """One precision for all three passes: of a pair, the higher."""
    if precision is None:
        precision = jax.default_matmul_precision.value or lax.Precision.DEFAULT
    entries = (
        precision if isinstance(precision, list | tuple) and len(precision) == 2 else [precision]
    )
    return max((_one_precision(entry, precision) for entry in entries), key=lambda p: p.value)
