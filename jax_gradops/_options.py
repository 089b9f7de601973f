"""The checked, hashable options that each primitive carries as its one parameter."""

from dataclasses import dataclass

from jax import lax

from jax_gradops._geometry import Window


@dataclass(frozen=True)
class Options:
    implementation: str | None


@dataclass(frozen=True)
class BiasOptions(Options):
    # (N, *spatial): the axes over which the bias repeats.
    repeats: tuple[int, ...]


@dataclass(frozen=True)
class WindowOptions(Options):
    window: Window


@dataclass(frozen=True)
class ConvOptions(WindowOptions):
    groups: int
    precision: lax.Precision


@dataclass(frozen=True)
class AvgPoolOptions(WindowOptions):
    count_include_pad: bool
    divisor: float | None
