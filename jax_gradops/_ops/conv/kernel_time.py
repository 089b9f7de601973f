"""Estimates how long our CPU convolutions take, in nanoseconds. See `_dropin/costs.py`."""

import math
from collections.abc import Sequence

from jax_gradops._backend.backends import CPU
from jax_gradops._core.spec import Call
from jax_gradops._dropin.costs import count_lanes, count_vectors, memory_time
from jax_gradops._dropin.equation import Equation
from jax_gradops._ops.conv import specs
from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._ops.conv.translate import has_swapped_weights

# Entering the handler and planning, and planning each tap: at stride 1, and at larger strides.
CALL, TAP, STRIDED_TAP = 4000, 36, 80
# For each vector of weights that is packed, and each weight that must be transposed first.
PACK, TRANSPOSE = 3.0, 0.55
# For each weight that XLA must reverse and transpose for us, as in `lax.conv_transpose`.
REARRANGE = 1.7

# For each vector multiply-add, by what a vector holds: neighbouring pixels (the kernels
# along the width), the channels of one group, or those of many groups.
ALONG_WIDTH, DENSE, ACROSS_GROUPS = 0.2, 0.09, 0.6
# For each row of a channel, each vector of channels, and each piece of a scattered window.
ROW, PIXEL, SCATTER = 13, 2.8, 0.9


def estimate(equation: Equation, calls: Sequence[Call]) -> float:
    """For the calls that take the equation's place."""
    # In a simulation's loop, XLA would also fuse the slices and updates round a stencil.
    options = calls[0].options
    assert isinstance(options, ConvOptions)
    is_depthwise = options.channels_first and options.groups > 1
    is_stencil = (
        equation.in_control_flow and not is_depthwise and CPU.plan(calls[0]).kernel == "along_width"
    )
    time = sum(map(memory_time, calls)) * (3 if is_stencil else 1) + sum(map(_arithmetic, calls))
    numbers = equation.params["dimension_numbers"]
    if calls[0].spec is specs.INPUT_GRAD and not has_swapped_weights(numbers):
        time += REARRANGE * equation.operands[1].size
    return time


def _arithmetic(call: Call) -> float:
    options = call.options
    assert isinstance(options, ConvOptions)
    window, groups, lanes = options.window, options.groups, count_lanes(call)
    backward, first = call.spec is specs.INPUT_GRAD, call.operands[0]
    second = call.operands[1] if call.spec is specs.WEIGHT_GRAD else call.results[0]
    sources, results = (
        a.shape[2 if options.channels_first else -1] // groups for a in (first, second)
    )
    images = call.results[0].shape[0] * first.shape[1]
    size = window.input_size if backward else window.output_size
    terms = images * math.prod(window.output_size) * window.taps * sources
    time = CALL + window.taps * (TAP if max(window.stride) == 1 else STRIDED_TAP)

    kernel = CPU.plan(call).kernel
    if kernel == "along_width":
        width = math.prod(size) if window.taps == 1 else window.output_size[-1]
        vectors = terms / width * count_vectors(width, lanes) * groups * max(results, 1.5)
        rows = images * math.prod(size) / width * groups * (sources + results)
        return time + ALONG_WIDTH * vectors + ROW * rows
    is_single = groups > 1 and (results if backward else sources) == 1
    is_narrow = groups > 1 and (
        (sources == results and lanes % max(results, 1) == 0) or 2 * results <= lanes
    )
    if backward and (
        kernel == "scatter" or (kernel == "few_channels" and not (is_single or is_narrow))
    ):
        vectors = groups * sources * count_vectors(window.taps * results, lanes)
        pieces = groups * window.taps // window.shape[-1] * min(window.shape[-1] * results, 4)
        outputs = images * math.prod(window.output_size)
        return time + outputs * (DENSE * vectors + SCATTER * pieces) + PACK * vectors
    across = kernel not in ("winograd", "empty") and (results < lanes if is_single else is_narrow)
    vectors = (
        count_vectors(groups * results, lanes) if across else groups * count_vectors(results, lanes)
    )
    weights = window.taps * sources * vectors
    time += weights * (PACK + TRANSPOSE * lanes * (options.filters_first and window.taps > 1))
    time += PIXEL * images * math.prod(size) * vectors
    return time + (ACROSS_GROUPS if across else DENSE) * terms * vectors
