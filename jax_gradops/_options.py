"""The checked, hashable options that each primitive carries as its one parameter."""

from dataclasses import dataclass

from jax import lax

from jax_gradops._geometry import Window


@dataclass(frozen=True)
class Options:
    implementation: str | None


@dataclass(frozen=True)
class BiasOptions(Options):
    channels_first: bool


@dataclass(frozen=True)
class BroadcastOptions(BiasOptions):
    # (N, *spatial): the axes over which the bias repeats.
    repeats: tuple[int, ...]

    def shape(self, channels: int) -> tuple[int, ...]:
        """Of one problem's result."""
        examples, *spatial = self.repeats
        if self.channels_first:
            return (examples, channels, *spatial)
        return (examples, *spatial, channels)


@dataclass(frozen=True)
class WindowOptions(Options):
    window: Window

    @property
    def input_size(self) -> tuple[int, ...]:
        return self.window.input_size

    @property
    def output_size(self) -> tuple[int, ...]:
        return self.window.output_size


@dataclass(frozen=True)
class ConvOptions(WindowOptions):
    groups: int
    precision: lax.Precision
    # Activations are (P, N, C, *spatial), not (P, N, *spatial, C).
    channels_first: bool = False
    # Weights are (P, C_out, C_in/groups, *window), not (P, *window, C_in/groups, C_out).
    filters_first: bool = False


@dataclass(frozen=True)
class AvgPoolOptions(WindowOptions):
    count_include_pad: bool
    divisor: float | None


@dataclass(frozen=True)
class PatchOptions(WindowOptions):
    channels_first: bool


@dataclass(frozen=True)
class ResizeOptions(Options):
    """The spatial sizes before and after a pool that has no one window."""

    input_size: tuple[int, ...]
    output_size: tuple[int, ...]


@dataclass(frozen=True)
class PadOptions(Options):
    low: tuple[int, ...]
    high: tuple[int, ...]

    @property
    def negated(self) -> "PadOptions":
        low, high = (tuple(-width for width in side) for side in (self.low, self.high))
        return PadOptions(self.implementation, low, high)
