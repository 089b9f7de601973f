"""The specs of convolution's three passes."""

from dataclasses import replace
from typing import Any

from jax import lax

from jax_gradops._backend.stand_ins import keeping_multiples
from jax_gradops._core.geometry import PADDING_MODES
from jax_gradops._core.images import CHANNELS_FIRST, step_attributes
from jax_gradops._core.layout import Layout, Parts, Shape
from jax_gradops._core.spec import Attributes, Call, LayoutFlag, Operand, Result, Role, Spec, Target
from jax_gradops._core.switches import switches
from jax_gradops._ops.conv import lax_cudnn, lax_grouped, lax_route
from jax_gradops._ops.conv.options import ConvOptions

# (P, C_out, C_in/groups, *window)
_FILTERS_FIRST = LayoutFlag("filters_first", lambda rank: (0, *range(3, rank), 2, 1))


def _layouts(options: ConvOptions) -> tuple[Layout, Layout]:
    """Of the activations and of the weights."""
    rank = options.window.rank
    return Layout(options.channels_first, rank), Layout(options.filters_first, rank)


def _channels(options: ConvOptions, w: Any) -> tuple[int, int]:
    """The inputs of each group, and all the outputs."""
    _, inputs, outputs = _layouts(options)[1].split_weights(w.shape[1:])
    return (outputs, inputs) if options.mirrored else (inputs, outputs)


def _output_shape(options: ConvOptions, x: Any, w: Any, *bias: Any) -> Shape:
    activations, _ = _layouts(options)
    _, filters = _channels(options, w)
    return activations.join(Parts((), options.output_size, filters))


def _input_shape(options: ConvOptions, dy: Any, w: Any, *bias: Any) -> Shape:
    activations, _ = _layouts(options)
    per_group, _ = _channels(options, w)
    return activations.join(Parts((), options.input_size, per_group * options.groups))


def _weights_shape(options: ConvOptions, x: Any, dy: Any) -> Shape:
    activations, weights = _layouts(options)
    inputs, filters = (activations.split("operand", a.shape).channels for a in (x, dy))
    channels = (filters, inputs) if options.mirrored else (inputs // options.groups, filters)
    return weights.join_weights(options.window.shape, *channels)


def _attributes(options: ConvOptions) -> Attributes:
    return step_attributes(options) | {"groups": options.groups}


def _cpu_attributes(options: ConvOptions) -> Attributes:
    winograd = switches.value.winograd and options.precision != lax.Precision.HIGHEST
    optional = {
        "mirrored": options.mirrored,
        "padding_mode": PADDING_MODES.index(options.padding_mode),
    }
    return {"winograd": winograd} | {name: value for name, value in optional.items() if value}


def _stand_in(call: Call[ConvOptions], axis: int, size: Any, number: int) -> int:
    return keeping_multiples(size, call.options.groups, number)


def target(name: str) -> Target:
    return Target(name, _attributes, _stand_in, _cpu_attributes)


_X = Operand("x", Role.PER_EXAMPLE, layout=CHANNELS_FIRST)
_DY = replace(_X, name="dy")
_W = Operand("w", Role.PER_PROBLEM, layout=_FILTERS_FIRST)
_BIAS = Operand("bias", Role.PER_PROBLEM, optional=True)

FORWARD = Spec(
    "conv_forward",
    operands=(_X, _W, _BIAS),
    results=(Result("y", Role.PER_EXAMPLE, _output_shape, layout=CHANNELS_FIRST),),
    target=target("gradops_conv_forward_v1"),
    lax_route=lax_route.forward,
    sharded_lax_route=lax_grouped.forward,
    cuda_lax_route=lax_cudnn.forward,
)
# With a bias, it is the forward pass of a transposed convolution.
INPUT_GRAD = Spec(
    "conv_input_grad",
    operands=(_DY, _W, _BIAS),
    results=(Result("dx", Role.PER_EXAMPLE, _input_shape, layout=CHANNELS_FIRST),),
    target=target("gradops_conv_input_grad_v1"),
    lax_route=lax_route.input_grad,
    sharded_lax_route=lax_grouped.input_grad,
    cuda_lax_route=lax_cudnn.input_grad,
)
WEIGHT_GRAD = Spec(
    "conv_weight_grad",
    operands=(_X, _DY),
    results=(Result("dw", Role.BATCH_SUM, _weights_shape, layout=_FILTERS_FIRST),),
    target=target("gradops_conv_weight_grad_v1"),
    lax_route=lax_route.weight_grad,
    cuda_lax_route=lax_cudnn.weight_grad,
)
