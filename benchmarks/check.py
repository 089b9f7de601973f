"""Refuses to time a wrong result."""

from collections.abc import Sequence

import numpy as np


class WrongResultError(Exception):
    """Two contenders disagree."""


def check_results(
    label: str, results: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float
) -> None:
    """Raises unless each result's largest error is within `tolerance` of its largest value."""
    described, wanted = _describe(results), _describe(expected)
    if described != wanted:
        raise WrongResultError(f"{label}: gave {described}, expected {wanted}")
    for index, (result, reference) in enumerate(zip(results, expected, strict=True)):
        error, largest = _largest(result - reference), _largest(reference)
        if not error <= tolerance * largest:  # Written so that NaN fails.
            raise WrongResultError(
                f"{label}: result {index} is off by {error:.3g}, more than {tolerance:g} "
                f"of its largest value, {largest:.3g}"
            )


def _describe(arrays: Sequence[np.ndarray]) -> str:
    return ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)


def _largest(array: np.ndarray) -> float:
    return float(np.maximum(array.max(), -array.min()))
