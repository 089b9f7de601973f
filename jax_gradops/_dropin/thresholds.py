"""When XLA is faster than our kernels, so that `enable()` leaves an operation to it."""

from jax_gradops._geometry import Window
from jax_gradops._options import ConvOptions


def of_conv(
    options: ConvOptions, problems: int, examples: int, inputs: int, filters: int
) -> str | None:
    """`inputs` and `filters` are those of one group."""
    return None


def of_pool(window: Window, examples: int, channels: int) -> str | None:
    if any(
        a.stride == 1 and 1 < a.size == a.taps == a.outputs and 0 in (a.low, a.high)
        for a in window.axes
    ):
        return "XLA computes a cumulative reduction in linear time"
    return None
