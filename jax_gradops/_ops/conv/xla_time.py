"""Counts the work that XLA's CPU backend does for a convolution. See `_dropin/costs.py`.

XLA generates a loop, multiplies a plain layer's matrices where they lie, or gathers patches first.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jax_gradops._dropin.costs import Work, count_bytes, count_lanes, count_loop_vectors
from jax_gradops._dropin.equation import Equation

# The most terms of a sum that a loop unrolls, and the fewest elements that XLA puts in a vector.
UNROLLED_TERMS, WIDE = 27, 8
# The most weights with which a 1x1 layer becomes elementwise, and the most rows with which a
# matrix product does not pack its weights.
FEW_WEIGHTS, FEW_ROWS = 12, 4
# Storing a vector of sums takes as long as this many more terms.
STORE_TERMS = 4
# With no more channels and filters than this, a layer does not get the library that streams.
FEW_CHANNELS = 16


def is_in_library(lhs: Any, rhs: Any, result: Any, params: Mapping[str, Any]) -> bool:
    """Whether YNNPACK takes it, once it is channels last."""
    arrays = zip((lhs, rhs, result), params["dimension_numbers"], strict=True)
    (_, channels, *size), (_, _, *window), (_, filters, *made) = (
        [array.shape[axis] for axis in spec] for array, spec in arrays
    )
    is_plain = len(size) == 2 and params["batch_group_count"] == max(params["lhs_dilation"]) == 1
    fits = all(n >= max(others) for n, *others in zip(size, window, made, strict=True))
    return is_plain and fits and max(channels, filters) > FEW_CHANNELS


def count_work(equation: Equation) -> Work:
    params, (lhs, rhs), result = equation.params, equation.operands, equation.result
    if result.dtype.kind == "c":  # JAX makes three real layers of it.
        *parts, made = (own.update(dtype=np.finfo(own.dtype).dtype) for own in (lhs, rhs, result))
        each = count_work(replace(equation, operands=tuple(parts), result=made))
        return {kind: 3 * amount for kind, amount in each.items()}
    numbers, rank = params["dimension_numbers"], lhs.ndim - 2
    groups = params["feature_group_count"] * params["batch_group_count"]
    filters, channels, *window = (rhs.shape[axis] for axis in numbers.rhs_spec)
    batch, _, *size = (lhs.shape[axis] for axis in numbers.lhs_spec)
    filters, taps, holes = filters // groups, math.prod(window), math.prod(params["lhs_dilation"])
    # Its libraries take only NHWC and HWIO.
    last = (0, rank + 1, *range(1, rank + 1))
    wanted = (last, (rank + 1, rank, *range(rank)), last)
    layouts = zip((lhs, rhs, result), numbers, wanted, strict=True)
    transposes = sum(array.size for array, own, other in layouts if own != other)
    is_wide, pixels = groups == 1 and filters >= WIDE, math.prod(size)
    if groups == holes == 1 < pixels < taps:
        # XLA slides the smaller array over the larger, so they change places.
        filters, taps, transposes = batch, pixels, lhs.size + rhs.size + result.size
        if is_wide:
            return {"transposes": transposes, "scalar_steps": result.size * taps * channels}
    # For a grouped weight gradient, it multiplies every group by every other.
    rows, terms = result.size // filters * params["batch_group_count"], taps * channels
    is_pointwise, is_padded = groups == holes == taps == 1, any(map(any, params["padding"]))

    work: dict[str, float] = {"bytes": count_bytes(lhs, rhs, result)}
    is_few = rhs.size <= FEW_WEIGHTS and not transposes and result.dtype != "float16"
    if rhs.size == 1 or (is_pointwise and is_few):
        return work
    # Only outside control flow does it transpose for its libraries, and they take no float64.
    work["transposes"] = 0 if equation.in_control_flow else transposes
    if result.dtype.itemsize == 8 or (transposes and equation.in_control_flow):
        steps = rows * filters * terms
        if is_wide and not equation.in_control_flow:
            return work | {"vector_steps": count_loop_vectors(steps)}
        # With groups, only the loop over a signal without padding gets vectors.
        is_signal = numbers.lhs_spec == (0, 1, 2) and not is_padded
        if (groups == 1 or is_signal) and terms <= UNROLLED_TERMS:
            return work | {"unrolled_steps": count_loop_vectors(steps)}
        return work | {"scalar_steps": steps}

    lanes, packs = count_lanes(), rhs.size * (rows > FEW_ROWS)
    products = rows * (terms / holes + STORE_TERMS) * math.ceil(filters / lanes)
    # A weight gradient, whose batch is not first, and a strided input gradient are not plain.
    if is_pointwise or (is_wide and numbers.lhs_spec[0] == 0 and not (holes > 1 and transposes)):
        work |= {"product_calls": 1, "packs": packs, "products": products}
        return work | {"layer_bonus": packs + products if packs and taps <= pixels else 0}
    work |= {"patch_calls": groups, "packs": packs}
    patches = rows * taps * math.ceil(channels / WIDE) / lanes
    has_long_rows = filters == holes == 1 and window[-1] * channels >= WIDE
    if has_long_rows and rank < 3 and not is_padded:
        return work | {"copied_patches": patches}
    return work | {"gathered_patches": patches, "products": products * holes}
