"""Reads `conv_general_dilated` as a forward pass, an input gradient or a weight gradient.

JAX writes all three as that one primitive. A reading is one way to see an equation as one of our
passes. Every reading that applies gives the same result, so the choice among them decides only how
many arrays must be transposed.

Axes are named as in `axes.py`, by their factors: `b` and `f` are `lax`'s batch and feature groups,
`n` is the batch, `i` and `o` are a group's input and output features, and the digits are the
spatial axes. So an axis "fi" holds `f` groups of `i` features each.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jax_gradops._core.arguments import MOST_CONV_AXES, parse_precision
from jax_gradops._core.dtypes import cast
from jax_gradops._core.geometry import Axis, Window
from jax_gradops._dropin.equation import (
    NOT_BY_BATCH,
    Equation,
    Translation,
    beyond_limits,
    sharded_axes,
)
from jax_gradops._ops.conv.axes import Axes, activation_axes, rearrange, weight_axes
from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._ops.conv.primitives import conv_forward, conv_input_grad, conv_weight_grad

# A convolution with both a stride and inserted zeros stores those: at most this many cells for each
# input, or it stays with XLA.
_MOST_CELLS_PER_INPUT = 4


class _LaxAxis(NamedTuple):
    """One spatial axis, in `lax`'s terms."""

    lhs: int
    rhs: int
    result: int
    stride: int
    lhs_dilation: int
    rhs_dilation: int
    low: int
    high: int


def _with_high_padding(axis: Axis, outputs: int) -> Axis:
    """`axis` with a high padding that gives `outputs` windows, and crops only if it must."""
    exact = (outputs - 1) * axis.stride + axis.extent - axis.size - axis.low
    return replace(axis, high=exact if exact > 0 or exact <= -axis.stride else 0)


def _forward_axis(s: _LaxAxis) -> Axis:
    size = (s.lhs - 1) * s.lhs_dilation + 1
    axis = Axis(size, s.rhs, s.stride, s.rhs_dilation, s.low)
    # Even padding stays even if no window reaches its end, or the layer would count as causal.
    return replace(axis, high=s.high) if s.low == s.high > 0 else _with_high_padding(axis, s.result)


def _input_grad_axis(s: _LaxAxis) -> Axis:
    low = (s.rhs - 1) * s.rhs_dilation - s.low
    return _with_high_padding(Axis(s.result, s.rhs, s.lhs_dilation, s.rhs_dilation, low), s.lhs)


def _weight_grad_axis(s: _LaxAxis) -> Axis:
    size = (s.lhs - 1) * s.lhs_dilation + 1
    return _with_high_padding(Axis(size, s.result, s.rhs_dilation, s.stride, s.low), s.rhs)


def _transposed_weight_grad_axis(s: _LaxAxis) -> Axis:
    low = (s.result - 1) * s.stride - s.low
    return _with_high_padding(Axis(s.rhs, s.result, s.lhs_dilation, s.stride, low), s.lhs)


class _Factors(NamedTuple):
    """The factor that plays each part in one of our passes."""

    problems: str
    examples: str
    groups: str
    inputs: str
    filters: str


class _Reading(NamedTuple):
    run: Callable[..., jax.Array]
    axis: Callable[[_LaxAxis], Axis]
    # Which of "lhs", "rhs" and "result" each of our arrays is.
    x: str
    w: str
    y: str
    factors: _Factors
    # The weights are reversed, and the dilation of `lhs` is our stride.
    transposed: bool


_FORWARD = _Reading(
    conv_forward, _forward_axis, "lhs", "rhs", "result", _Factors(*"bnfio"), transposed=False
)
_INPUT_GRAD = _Reading(
    conv_input_grad, _input_grad_axis, "result", "rhs", "lhs", _Factors(*"bnfoi"), transposed=True
)
_WEIGHT_GRAD = _Reading(
    conv_weight_grad,
    _weight_grad_axis,
    "lhs",
    "result",
    "rhs",
    _Factors(*"fibno"),
    transposed=False,
)
_TRANSPOSED_WEIGHT_GRAD = _Reading(
    conv_weight_grad,
    _transposed_weight_grad_axis,
    "rhs",
    "result",
    "lhs",
    _Factors(*"fibon"),
    transposed=True,
)


def has_swapped_weights(numbers: lax.ConvDimensionNumbers) -> bool:
    """Whether `rhs` is HWOI or IOHW, as the usual weights are when JAX writes an input gradient."""
    outputs, inputs, *spatial = numbers.rhs_spec
    return (inputs < outputs) == (inputs < min(spatial))


def _choose_reading(numbers: lax.ConvDimensionNumbers, lax_axes: Sequence[_LaxAxis]) -> _Reading:
    (batch, feature, *_), (_, inputs, *_), _ = numbers
    dilated = any(s.lhs_dilation > 1 for s in lax_axes)
    sums_over_leading_axes = feature == inputs == 0
    taps, outputs = math.prod(s.rhs for s in lax_axes), math.prod(s.result for s in lax_axes)
    if sums_over_leading_axes or (batch != 0 and taps > outputs):
        can_transpose = dilated and all(s.rhs_dilation == 1 or s.rhs == 1 for s in lax_axes)
        return _TRANSPOSED_WEIGHT_GRAD if can_transpose else _WEIGHT_GRAD
    # Where a forward pass would mostly multiply padding, an input gradient does not.
    mostly_padding = outputs >= 2 * math.prod(s.lhs for s in lax_axes)
    looks_transposed = dilated or mostly_padding or has_swapped_weights(numbers)
    if looks_transposed and all(s.stride == 1 for s in lax_axes):
        return _INPUT_GRAD
    return _FORWARD


def _lax_axes(equation: Equation, numbers: lax.ConvDimensionNumbers) -> list[_LaxAxis]:
    params, lax_axes = equation.params, []
    arrays = (*equation.operands, equation.result)
    for place in range(len(numbers.lhs_spec) - 2):
        sizes = (array.shape[spec[2 + place]] for array, spec in zip(arrays, numbers, strict=True))
        steps = (params[name][place] for name in ("window_strides", "lhs_dilation", "rhs_dilation"))
        lax_axes.append(_LaxAxis(*sizes, *steps, *params["padding"][place]))
    return lax_axes


def _named(spec: Sequence[int], *names: str) -> Axes:
    names += tuple(str(place) for place in range(len(spec) - 2))
    return [names[spec.index(axis)] for axis in range(len(spec))]


def _spatial(axes: Axes) -> list[int]:
    return [place for place, axis in enumerate(axes) if axis.isdigit()]


def _leads(factor: str, axes: Axes) -> bool:
    """Whether `factor` comes before the spatial axes."""
    return factor in "".join(axes[: _spatial(axes)[0]])


def _our_axes(reading: _Reading, options: ConvOptions, spatial: Axes) -> dict[str, Axes]:
    problems, examples, groups, inputs, filters = reading.factors
    return {
        reading.x: [problems, *activation_axes(options, examples, groups + inputs, spatial)],
        reading.y: [problems, *activation_axes(options, examples, groups + filters, spatial)],
        reading.w: [problems, *weight_axes(options, inputs, groups + filters, spatial)],
    }


def _sum_dtype(operands: np.dtype, result: np.dtype) -> np.dtype:
    """The narrowest type that holds both, whatever JAX's rule of promotion is set to."""
    if operands == result:
        return result
    return np.dtype(np.float64 if 8 in (operands.itemsize, result.itemsize) else np.float32)


@dataclass(frozen=True)
class _Pass:
    """One of our passes, called on `lax`'s arrays."""

    reading: _Reading
    options: ConvOptions
    # The axes of "lhs", "rhs" and "result", in `lax`'s order and in ours.
    theirs: dict[str, Axes]
    ours: dict[str, Axes]
    groups: dict[str, int]
    # The zeros to put between the cells of `lhs`, where no stride of ours can stand for them.
    inserted_zeros: list[int]
    dtype: np.dtype

    def _move(self, name: str, array: jax.Array, source: Axes, target: Axes) -> jax.Array:
        move = partial(rearrange, source=source, target=target, groups=self.groups)
        if not (self.reading.transposed and name == self.reading.w):
            return move(array)
        # XLA cancels only neighbouring steps. So these undo, last first, what `lax.conv_transpose`
        # does to weights (reverse, swap) or what JAX's grouped gradient does (regroup, reverse).
        if name == "rhs" and self.options.groups == 1:
            return lax.rev(move(array), _spatial(target))
        return move(lax.rev(array, _spatial(source)))

    def __call__(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        if any(self.inserted_zeros):
            lhs = lax.pad(lhs, lhs.dtype.type(0), [(0, 0, count) for count in self.inserted_zeros])
        reading, arrays = self.reading, {"lhs": lhs, "rhs": rhs}
        # With one problem, add and drop its axis right at the kernel. Anywhere else the reshape
        # would stand between two transposes that XLA could otherwise cancel.
        single = self.groups[reading.factors.problems] == 1
        ours = {name: axes[1:] if single else axes for name, axes in self.ours.items()}
        operands = [
            cast(self._move(name, arrays[name], self.theirs[name], ours[name]), self.dtype)
            for name in (reading.x, reading.y, reading.w)
            if name in arrays
        ]
        if single:
            operands = [lax.expand_dims(operand, [0]) for operand in operands]
        result = reading.run(self.options, *operands)
        result = lax.squeeze(result, [0]) if single else result
        return self._move("result", result, ours["result"], self.theirs["result"])


def translate(equation: Equation) -> Translation | str:
    params, (lhs, rhs), result = equation.params, equation.operands, equation.result
    numbers = params["dimension_numbers"]
    groups = {"b": params["batch_group_count"], "f": params["feature_group_count"]}
    lax_axes = _lax_axes(equation, numbers)
    if not 1 <= len(lax_axes) <= MOST_CONV_AXES:
        return f"the kernels take 1 to {MOST_CONV_AXES} spatial axes, not {len(lax_axes)}"
    if any(map(jax.export.is_symbolic_dim, chain(groups.values(), *lax_axes))):
        return "a spatial size or a number of groups is symbolic"
    lax_axes = [_LaxAxis(*map(int, lax_axis)) for lax_axis in lax_axes]
    groups = {factor: int(count) for factor, count in groups.items()}
    reading = _choose_reading(numbers, lax_axes)
    factors = reading.factors

    theirs = {
        "lhs": _named(numbers.lhs_spec, "bn", "fi"),
        "rhs": _named(numbers.rhs_spec, "bfo", "i"),
        "result": _named(numbers.out_spec, "n", "bfo"),
    }
    spatial = [axis for axis in theirs["lhs"] if axis.isdigit()]
    options = ConvOptions(
        implementation=None,
        window=Window(tuple(reading.axis(lax_axes[int(axis)]) for axis in spatial)),
        groups=groups[factors.groups],
        # `lax` has applied the default that held while tracing.
        precision=parse_precision(params["precision"] or lax.Precision.DEFAULT),
        channels_first=_leads(factors.inputs, theirs[reading.x]),
        filters_first=_leads(factors.filters, theirs[reading.w]),
    )
    if reason := beyond_limits(options.window):
        return reason
    lhs_dilations = {} if reading.transposed else dict(enumerate(params["lhs_dilation"]))
    run = _Pass(
        reading,
        options,
        theirs,
        _our_axes(reading, options, spatial),
        groups,
        [lhs_dilations.get(int(axis), 1) - 1 if axis.isdigit() else 0 for axis in theirs["lhs"]],
        _sum_dtype(lhs.dtype, result.dtype),
    )
    # XLA's convolution reads outside its input under negative padding.
    if any(min(lax_axis.low, lax_axis.high) < 0 for lax_axis in lax_axes):
        return Translation(run, required=True)
    for name, operand in (("lhs", lhs), ("rhs", rhs)):
        if any(factors.examples not in theirs[name][axis] for axis in sharded_axes(operand)):
            return Translation(run, gathers=NOT_BY_BATCH)
    if math.prod(count + 1 for count in run.inserted_zeros) > _MOST_CELLS_PER_INPUT:
        reason = "the kernels would store the zeros of lhs_dilation, which XLA does not"
        return Translation(run, slower=reason)
    return Translation(run)
