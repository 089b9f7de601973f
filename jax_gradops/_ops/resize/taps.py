"""A resize along one axis: each output is a weighted sum of a run of inputs."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from jax_gradops._core.options import Options


@dataclass(frozen=True, repr=False)
class Taps:
    inputs: int
    # For each output, its first input and their number.
    starts: tuple[int, ...]
    counts: tuple[int, ...]
    weights: tuple[float, ...]

    def __repr__(self) -> str:
        return f"{self.inputs} to {len(self.starts)}"

    @cached_property
    def transposed(self) -> "Taps":
        # The output and the input of each weight.
        counts = np.array(self.counts, int)
        outputs = np.repeat(np.arange(len(counts)), counts)
        shifts = np.array(self.starts, int) - (np.cumsum(counts) - counts)
        inputs = np.arange(len(outputs)) + shifts[outputs]
        return taps_of((self.inputs, len(self.starts)), inputs, outputs, np.array(self.weights))


@dataclass(frozen=True)
class TapOptions(Options):
    axes: tuple[Taps, ...]

    @property
    def output_size(self) -> tuple[int, ...]:
        return tuple(len(axis.starts) for axis in self.axes)

    @property
    def transposed(self) -> "TapOptions":
        return TapOptions(self.implementation, tuple(axis.transposed for axis in self.axes))


def taps_of(
    shape: tuple[int, int], outputs: np.ndarray, inputs: np.ndarray, weights: np.ndarray
) -> Taps:
    """From the entries of a matrix of outputs by inputs."""
    outputs, inputs, weights = (own[weights != 0] for own in (outputs, inputs, weights))
    starts, ends = np.full(shape[0], shape[1]), np.zeros(shape[0], int)
    np.minimum.at(starts, outputs, inputs)
    np.maximum.at(ends, outputs, inputs + 1)
    counts = np.maximum(ends - starts, 0)
    # An output with no taps stands by its neighbour, so that no tile reaches far for it.
    starts = np.where(counts > 0, starts, np.maximum.accumulate(np.where(counts > 0, starts, 0)))
    runs = np.zeros(counts.sum())
    runs[(np.cumsum(counts) - counts - starts)[outputs] + inputs] = weights
    return Taps(shape[1], *(tuple(own.tolist()) for own in (starts, counts, runs)))


def picking(inputs: int, picks: np.ndarray) -> Taps:
    return taps_of((len(picks), inputs), np.arange(len(picks)), picks, np.ones(len(picks)))


def _cubic(x: np.ndarray) -> np.ndarray:
    """Keys's kernel (1981), with a = -1/2."""
    near, far = 1 - x**2 * (2.5 - 1.5 * x), -0.5 * (x - 1) * (x - 2) ** 2
    return np.where(x < 1, near, far * (x < 2))


_KERNELS = {"linear": (1, lambda x: np.maximum(1 - x, 0)), "cubic": (2, _cubic)}


@lru_cache(maxsize=256)
def interpolating(method: str, inputs: int, outputs: int) -> Taps:
    """With pixels' centres at halves. To shrink, the kernel is widened against aliasing."""
    if inputs == 0 or outputs == 0:
        return Taps(inputs, (0,) * outputs, (0,) * outputs, ())
    doubled_centres = (2 * np.arange(outputs) + 1) * inputs
    if method == "nearest" or inputs == outputs:
        return picking(inputs, doubled_centres // (2 * outputs))
    (radius, kernel), width = _KERNELS[method], max(inputs / outputs, 1)
    centres = (doubled_centres - outputs)[:, None] / (2 * outputs)
    cells = np.ceil(centres - radius * width).astype(int) + np.arange(int(2 * radius * width) + 1)
    # From whole numbers, so that a cell on the kernel's edge gets no weight, and spreads no NaN.
    offsets = (2 * cells + 1) * outputs - doubled_centres[:, None]
    distances = abs(offsets) / (2 * max(inputs, outputs))
    weights = kernel(distances) * ((cells >= 0) & (cells < inputs))
    weights /= weights.sum(1, keepdims=True)
    return taps_of((outputs, inputs), np.indices(cells.shape)[0], cells, weights)
