"""The specs of padding and of the gradient of its value."""

from typing import Any

from jax_gradops._core.geometry import padded_shape
from jax_gradops._core.layout import Shape
from jax_gradops._core.spec import Attributes, Call, Operand, Result, Role, Spec, Target
from jax_gradops._ops.pad import lax_route
from jax_gradops._ops.pad.options import PadOptions


def has_batch(options: PadOptions) -> bool:
    """A first axis that is neither padded nor cropped can be sharded like a batch."""
    return options.low[:1] + options.high[:1] == (0, 0)


def result_shape(options: PadOptions, x: Any, *value: Any) -> Shape:
    shape = padded_shape(x.shape[1:], options.low, options.high)
    return shape[1:] if has_batch(options) else shape


def attributes(options: PadOptions) -> Attributes:
    return {"padding_low": options.low, "padding_high": options.high}


def stand_in(call: Call[PadOptions], axis: int, size: Any, number: int) -> int:
    """The result is longer than the operand by the widths, and neither may be negative."""
    if axis == 0:
        return number
    widths = call.options.low[axis - 1] + call.options.high[axis - 1]
    return number + abs(widths) + int(size - call.operands[0].shape[axis])


def _target(name: str) -> Target:
    slower = "XLA can fuse padding with its neighbours"
    return Target(name, attributes, stand_in, slower_on_cuda=slower)


PAD = Spec(
    "pad",
    operands=(Operand("x", Role.PER_EXAMPLE), Operand("value", Role.PER_PROBLEM)),
    results=(Result("y", Role.PER_EXAMPLE, result_shape),),
    target=_target("gradops_pad_v1"),
    lax_route=lax_route.pad,
    has_batch=has_batch,
)
VALUE_GRAD = Spec(
    "pad_value_grad",
    operands=(Operand("dy", Role.PER_EXAMPLE),),
    results=(Result("dvalue", Role.BATCH_SUM, lambda options, dy: ()),),
    target=_target("gradops_pad_value_grad_v1"),
    lax_route=lax_route.value_grad,
    has_batch=has_batch,
)
