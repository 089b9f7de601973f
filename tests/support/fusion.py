"""Runs programs through the pass over whole programs, beside stock JAX in float64."""

import contextlib

import jax
import numpy as np
import pytest
from jax import lax

import jax_gradops as jg
from jax_gradops._program.attention import choice, scores
from jax_gradops._program.layout import choice as layouts
from jax_gradops._program.rewrites import products, random_bits, resizes
from jax_gradops._program.schedule import cost, gain, joins, regions, rows, through_views
from support.inputs import making_reference, widened
from support.lax_cases import at_any_size
from support.runs import calls_per_pass, run_counting

NHWC = ("NHWC", "HWIO", "NHWC")
_LEAST_SIZES = [
    *((products, name) for name in ("LEAST_ROWS", "LEAST_CHANNELS", "LEAST_MULTIPLICATIONS")),
    *((scores, "LEAST_KEYS"), (scores, "LEAST_QUERIES"), (choice, "LEAST_SCORES")),
    *((random_bits, "LEAST_ELEMENTS"), (resizes, "LEAST_ELEMENTS"), (through_views, "LEAST_RUN")),
    *((joins, "LEAST_RUN"), (rows, "LEAST_ROWS")),
]


@contextlib.contextmanager
def fusing_at_any_size(least_elements=8, weigh=gain.suits_loops, band_bytes=None, moves=False):
    """From a region's loops, `weigh` gives its gain. `band_bytes` chains at any size too.

    `moves` says whether channels-first images get their channels last.
    """

    def of_region(loops, xla):
        return weigh(loops) if loops[0].elements >= least_elements else 0

    with pytest.MonkeyPatch.context() as patch, at_any_size():
        patch.setattr(regions, "LEAST_ELEMENTS", least_elements)
        patch.setattr(gain, "of_region", of_region)
        patch.setattr(cost, "product_gain", lambda *_: 1)
        patch.setattr(layouts, "gain_of", lambda group: moves)
        if band_bytes:
            patch.setattr(cost, "chain_gain", lambda *_: 1)
            patch.setattr(cost, "BAND_BYTES", band_bytes)
        for module, name in _LEAST_SIZES:
            patch.setattr(module, name, 2)
        yield


def conv(x, w, padding="SAME", stride=1, numbers=NHWC, **options):
    strides = (stride,) * (x.ndim - 2)
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=numbers, **options)


def normal(*shapes, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def fresh(function):
    """Jitted, and sharing nothing that was compiled under other thresholds."""
    return jax.jit(lambda *arrays: function(*arrays))


def run_fused(function, *arrays, **options):
    """The results, and how often each handler ran."""
    with fusing_at_any_size(**options):
        results, runs = run_counting(fresh(function), *arrays)
    return results, calls_per_pass(runs)


def run_enabled(function, *arrays):
    """The same, with the choices that users get."""
    with jg.enabled():
        results, runs = run_counting(fresh(function), *arrays)
    return results, calls_per_pass(runs)


def lowered(function, *arrays):
    with fusing_at_any_size():
        return fresh(function).lower(*arrays).as_text()


def stock_in_float64(function, *arrays):
    with making_reference():
        return jax.tree.map(np.asarray, function(*widened(arrays)))


def with_vjp(function):
    """The result and the gradients, for a cotangent of small integers."""

    def run(*arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return y, pull_back((np.arange(y.size) % 7 - 3).reshape(y.shape).astype(y.dtype))

    return run


def errors(got, want):
    """For each array, the largest error over the largest magnitude. NaN and inf must agree."""
    found = []
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        finite = np.isfinite(b)
        np.testing.assert_array_equal(np.isfinite(a), finite)
        np.testing.assert_array_equal(a[~finite], b[~finite])
        error = abs(a[finite] - b[finite]).max(initial=0)
        found.append(error / max(abs(b[finite]).max(initial=0), 1))
    return np.array(found)
