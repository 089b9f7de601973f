"""Refuses to time a wrong result."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

# Bytes per element -> the largest error over the largest value. Half types sum in float32.
TOLERANCES = {2: 1e-4, 4: 1e-4, 8: 1e-12}
# What our CPU kernels promise against float64, Winograd's included.
OUR_CPU_TOLERANCE = 2e-5
# A peer may sum in the half type itself. This only shows that it computes the same thing.
PEER_HALF_TOLERANCE = 0.1


class WrongResultError(Exception):
    """Two contenders disagree."""


def check_results(
    label: str,
    results: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    tolerance: float,
    rounded_to: np.dtype | None = None,
) -> None:
    """Raises unless each result's largest error is within `tolerance` of its largest value.

    Results may be `rounded_to` a type narrower than `expected`. In a half type, they may also be
    off by one rounding of each element.
    """
    described, wanted = _describe(results), _describe(expected, rounded_to)
    if described != wanted:
        raise WrongResultError(f"{label}: gave {described}, expected {wanted}")
    for index, (result, reference) in enumerate(zip(results, expected, strict=True)):
        errors = np.subtract(result, reference, dtype=reference.dtype)
        np.abs(errors, out=errors)
        if rounded_to is not None and rounded_to.itemsize == 2:
            errors -= np.abs(reference) * (float(jnp.finfo(rounded_to).eps) / 2)
        error, largest = float(errors.max()), _largest(reference)
        if not error <= tolerance * largest:  # Written so that NaN fails.
            raise WrongResultError(
                f"{label}: result {index} is off by {error:.3g}, more than {tolerance:g} "
                f"of its largest value, {largest:.3g}"
            )


def _describe(arrays: Sequence[np.ndarray], dtype: np.dtype | None = None) -> str:
    return ", ".join(
        f"{array.dtype if dtype is None else dtype}{list(array.shape)}" for array in arrays
    )


def _largest(array: np.ndarray) -> float:
    return float(np.maximum(array.max(), -array.min()))
