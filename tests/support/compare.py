"""Comparisons of results: exact, within a tolerance, or within a bound for each element."""

import jax
import jax.numpy as jnp
import numpy as np

from support.structured import rounded

# Of the largest magnitude in a result's own window, times the sum of its filter's magnitudes.
WINDOW_ERROR = 1e-5
# Of the largest value, for a weight gradient by Winograd's method.
WINOGRAD_ERROR = 2e-5


def assert_equal(got, want, dtype=None, context=""):
    """Exact equality of two trees of arrays; with `dtype`, `want` is first rounded to that."""
    assert_close(got, want, 0, dtype, context)


def assert_close(got, want, tolerance, dtype=None, context=""):
    """`assert_equal`, but for errors up to `tolerance` times an array's largest finite value.

    A tolerance other than 0 also allows one step of the type, as rounding may go the other way.
    """
    got, want = jax.tree.leaves(got), jax.tree.leaves(want)
    assert len(got) == len(want)
    for place, (a, b) in enumerate(zip(got, want, strict=True)):
        a, b = np.asarray(a), np.asarray(b, dtype)
        message = f"result {place} {context}"
        assert (a.shape, a.dtype) == (b.shape, b.dtype), message
        if np.array_equal(a, b):  # Many times faster than NumPy's assertions.
            continue
        wide = np.complex128 if np.iscomplexobj(a) else np.float64
        if not (tolerance and jnp.issubdtype(a.dtype, jnp.inexact)):
            np.testing.assert_array_equal(a.astype(wide), b.astype(wide), message)
            continue
        step, a, b = float(jnp.finfo(a.dtype).eps), a.astype(wide), b.astype(wide)
        error = tolerance * abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=step, atol=error, err_msg=message)


def weighted_sum(tree):
    """A scalar that depends on every element differently, yet stays small enough to be exact."""
    return sum((a.ravel() * (jnp.arange(a.size) % 5 - 2)).sum() for a in jax.tree.leaves(tree))


def _refuse(wrong, problem, context, **arrays):
    if wrong.any():
        place = tuple(map(int, np.argwhere(wrong)[0]))
        values = ", ".join(
            f"{k} {np.broadcast_to(a, wrong.shape)[place]}" for k, a in arrays.items()
        )
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} results {problem}; at {place}: {values}; {context}"
        )


def assert_within(got, want, allowed, context=""):
    """`got` is `want`, off by at most `allowed` and then rounded to its type.

    So where `allowed` is 0 it is exact. NaN and inf must be just where `want` has them.
    """
    got = np.asarray(got)
    assert got.shape == np.shape(want), context
    allowed = np.where(np.isfinite(want), allowed, 0)
    # Half types are summed in float32.
    sums = np.float64 if got.dtype == np.float64 else np.float32
    low, high = (
        rounded(rounded(end, sums), got.dtype).astype(sums)
        for end in (want - allowed, want + allowed)
    )
    got = got.astype(sums)
    right = np.where(np.isnan(want), np.isnan(got), (low <= got) & (got <= high))
    _refuse(~right, "are wrong", context, got=got, wanted=want, allowed=allowed)


def differing_bits(a, b):
    """Where two arrays differ. Any NaN counts as the same, but the sign of a zero does not."""
    a, b = np.asarray(a), np.asarray(b)
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    bits = f"u{a.itemsize}"
    return (a.view(bits) != b.view(bits)) & ~(np.isnan(a) & np.isnan(b))


def assert_same_bits(got, want, where=True, context=""):
    _refuse(differing_bits(got, want) & where, "changed", context, got=got, wanted=want)
