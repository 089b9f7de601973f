"""Estimates how long XLA's CPU backend takes over a convolution, in nanoseconds.

It either generates a loop or calls a library's matrix product. See `_dropin/costs.py`.
"""

import math

from jax_gradops._dropin.costs import XLA_MOVE, narrowness
from jax_gradops._dropin.equation import Equation

# A convolution as a generated loop, for each multiply-add: with every tap unrolled, with many
# filters in the vector, with one sum for each group or a few long sums, and otherwise.
UNROLLED_LOOP, WIDE_LOOP, SCALAR_LOOP, PLAIN_LOOP = 0.055, 0.05, 0.5, 0.2
UNROLLED_TAPS, WIDE_FILTERS = 27, 8
# As a library's matrix product: for each group unless it is trivial, multiply-add and weight.
PRODUCT_CALL, PRODUCT, PACK = 7000, 0.02, 1.2
# For each multiply-add of a layer with several channels in each of several groups.
GROUPED_PRODUCT = 0.1
TRIVIAL_WORK = 700
# With at most this many rows, the product reads the weights where they lie, at this rate.
FEW_ROWS, READ = 4, 0.08
# A 1x1 layer with at most this many weights becomes an elementwise loop, at this rate per element.
FEW_WEIGHTS, ELEMENTWISE = 12, 0.1
# Gathering its patches, for each tap of up to 8 channels: plain copies for one filter, and others.
COPIED_PATCH, GATHERED_PATCH = 0.12, 0.9


def estimate(equation: Equation) -> float:
    params, (lhs, rhs), result = equation.params, equation.operands, equation.result
    numbers, rank = params["dimension_numbers"], lhs.ndim - 2
    groups = params["feature_group_count"] * params["batch_group_count"]
    filters, channels = (rhs.shape[axis] for axis in numbers.rhs_spec[:2])
    filters //= groups
    window = tuple(rhs.shape[axis] for axis in numbers.rhs_spec[2:])
    taps = math.prod(window)
    dilated_cells = math.prod(params["lhs_dilation"])
    if groups == dilated_cells == 1:
        # XLA slides whichever of the two arrays is smaller.
        taps = min(taps, math.prod(lhs.shape[axis] for axis in numbers.lhs_spec[2:]))
    work = result.size * taps * channels
    moves = XLA_MOVE * (lhs.size + result.size)

    last = (0, rank + 1, *range(1, rank + 1))
    is_canonical = numbers == (last, (rank + 1, rank, *range(rank)), last)
    is_double = result.dtype.itemsize == 8
    has_long_sums = taps > math.prod(result.shape[axis] for axis in numbers.out_spec[2:])
    loop = SCALAR_LOOP if groups > 1 or (has_long_sums and not is_double) else PLAIN_LOOP
    # Only outside control flow does XLA transpose arrays into the layout that its libraries take.
    if equation.in_control_flow and (is_double or not is_canonical):
        if groups == 1 and taps * channels <= UNROLLED_TAPS:
            return UNROLLED_LOOP * work * (1 + is_double) * (1 + (rank == 3))
        # The gradient of such a stencil's weights is fused with its neighbours too.
        if groups == 1 and result.size <= UNROLLED_TAPS:
            return 2 * UNROLLED_LOOP * work * (1 + is_double)
        return loop * work + moves
    unpadded = dilated_cells == 1 and not any(low or high for low, high in params["padding"])
    is_plain, is_wide = is_canonical and groups == 1, filters >= WIDE_FILTERS
    is_few = is_plain and channels * filters <= FEW_WEIGHTS and result.dtype != "float16"
    if unpadded and taps == 1 and (is_few or rhs.size == 1):
        elements = lhs.size / math.prod(params["window_strides"]) + result.size
        return ELEMENTWISE * elements * min(result.dtype.itemsize / 4, 1)
    if is_plain and unpadded and is_wide and not is_double and result.size <= FEW_ROWS * filters:
        return moves + READ * work
    # In a weight gradient the result is transposed too.
    weights = rhs.size + result.size * (numbers.out_spec[0] != 0)
    time = moves + PACK * weights * (1 + is_double)
    if is_wide and groups == dilated_cells == 1 < taps == math.prod(window) and not is_double:
        # A window inside its image is the usual case, whose weights are packed twice as fast.
        time -= PACK * weights / 2
    if is_double:
        return time + (loop if not is_wide else WIDE_LOOP if groups == 1 else PLAIN_LOOP) * work
    if is_plain and is_wide and dilated_cells > 1:
        # The library skips the inserted zeros.
        time, work = time - PACK * weights / 2, work // dilated_cells
    time += (
        GROUPED_PRODUCT if min(groups, channels, filters) > 1 else PRODUCT * narrowness()
    ) * work
    disjoint = unpadded and tuple(params["window_strides"]) == window
    if disjoint and is_wide and groups > 1:
        # As in `lax`'s patches, whose weights are constants that XLA packs once.
        return time - PACK * weights / 2
    if work < TRIVIAL_WORK or taps == groups == 1 or (disjoint and is_wide):
        return time
    patches = result.size // filters * taps * -(channels // -8)
    rate = COPIED_PATCH if unpadded and filters == 1 and rank < 3 else GATHERED_PATCH
    return time + PRODUCT_CALL * groups + rate * patches
