"""Parts of specs that the operators on images, (P, N, *spatial, C), have in common."""

from collections.abc import Callable
from typing import Any

from jax_gradops._core.layout import Shape
from jax_gradops._core.options import ResizeOptions, WindowOptions
from jax_gradops._core.spec import Attributes, LayoutFlag, Operand, Result, Role, Spec, Target

# (P, N, C, *spatial)
CHANNELS_FIRST = LayoutFlag("channels_first", lambda rank: (0, 1, *range(3, rank), 2))


def output_shape(options: WindowOptions | ResizeOptions, x: Any, *rest: Any) -> Shape:
    """The shape rule of a pool."""
    return (*options.output_size, x.shape[-1])


def input_shape(options: WindowOptions | ResizeOptions, dy: Any, *rest: Any) -> Shape:
    """The shape rule of a pool's transpose."""
    return (*options.input_size, dy.shape[-1])


X, DY = Operand("x", Role.PER_EXAMPLE), Operand("dy", Role.PER_EXAMPLE)
Y, DX = Result("y", Role.PER_EXAMPLE, output_shape), Result("dx", Role.PER_EXAMPLE, input_shape)


def image_spec(
    name: str, operands: list[Operand], result: Result, lax_route: Callable[..., Any], **target: Any
) -> Spec:
    """For the target `gradops_<name>_v1`, whose other fields are in `target`."""
    return Spec(name, (*operands,), (result,), Target(f"gradops_{name}_v1", **target), lax_route)


def step_attributes(options: WindowOptions) -> Attributes:
    """How the window moves."""
    window = options.window
    return {
        "stride": window.stride,
        "dilation": window.dilation,
        "padding_low": window.padding_low,
        "padding_high": window.padding_high,
    }


def window_attributes(options: WindowOptions) -> Attributes:
    """For a handler that has no weights from which to read the window's shape."""
    window = options.window
    return step_attributes(options) | {"window": window.shape, "overhang": window.overhang}
