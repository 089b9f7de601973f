"""Refuses to time a wrong result. The arrays stay on the device, which is many times faster."""

from collections.abc import Sequence

import torch

from benchmarks.check import WrongResultError


def check_on_device(
    label: str,
    results: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    tolerance: float,
    dtype: torch.dtype,
) -> None:
    """As `benchmarks.check.check_results`, for results of `dtype` and a float64 reference."""
    described = [(result.dtype, list(result.shape)) for result in results]
    wanted = [(dtype, list(reference.shape)) for reference in expected]
    if described != wanted:
        raise WrongResultError(f"{label}: gave {described}, expected {wanted}")
    rounding = torch.finfo(dtype).eps / 2 if dtype.itemsize == 2 else 0
    for index, (result, reference) in enumerate(zip(results, expected, strict=True)):
        sizes = reference.abs()
        errors = (result - reference).abs_().sub_(sizes, alpha=rounding)
        error, largest = float(errors.max()), float(sizes.max())
        if not error <= tolerance * largest:  # Written so that NaN fails.
            raise WrongResultError(
                f"{label}: result {index} is off by {error:.3g}, more than {tolerance:g} "
                f"of its largest value, {largest:.3g}"
            )
