"""The options of the convolutions and of their bias."""

from dataclasses import dataclass

from jax import lax

from jax_gradops._core.options import Options, WindowOptions


@dataclass(frozen=True)
class ConvOptions(WindowOptions):
    groups: int
    precision: lax.Precision
    # Activations are (P, N, C, *spatial), not (P, N, *spatial, C).
    channels_first: bool = False
    # Weights are (P, C_out, C_in/groups, *window), not (P, *window, C_in/groups, C_out).
    filters_first: bool = False
    # Weights are reversed along the window, with C_in and C_out exchanged. Only the pass over whole
    # programs sets this, for calls that go straight to the CPU's handlers.
    mirrored: bool = False
    padding_mode: str = "constant"


@dataclass(frozen=True)
class BiasOptions(Options):
    channels_first: bool


@dataclass(frozen=True)
class BroadcastOptions(BiasOptions):
    # (N, *spatial): the axes along which the bias is broadcast.
    sizes: tuple[int, ...]

    def shape(self, channels: int) -> tuple[int, ...]:
        """Of one problem's result."""
        examples, *spatial = self.sizes
        if self.channels_first:
            return (examples, channels, *spatial)
        return (examples, *spatial, channels)
