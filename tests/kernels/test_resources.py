"""Threads and memory: no deadlock, the same bits for any pool size, and bounded scratch."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import reference, structured
from support.backends import using_isa
from support.cases import CONV_PASSES, Conv
from support.compare import assert_equal, differing_bits
from support.inputs import arrays
from support.runs import calls_per_pass, run_counting, run_on, run_python, working_memory

import jax_gradops as jg
from jax_gradops import _cpu

# One per kernel, large enough to be split among threads.
SPLIT_LAYERS = [
    Conv((28, 28), 3, 48, filters=40, padding=1, batch=4),
    Conv((28, 28), 1, 96, filters=72, batch=6),
    Conv((96, 96), 7, 3, filters=32, stride=2, padding=3),
    Conv((40, 40), 3, 64, filters=64, groups=32, padding=1, batch=4),
    Conv((56, 56), 5, 72, filters=72, groups=72, padding=2, batch=4),
]
# Each is cut up, or transforms its weights, differently for different numbers of threads.
REPEATABLE_LAYERS = [
    Conv((28, 28), 3, 48, filters=40, padding=1, batch=4, precision="default"),
    Conv((14, 14), 3, 200, filters=150, padding=1, batch=4, precision="default", first=True),
    Conv((56, 56), 3, 72, filters=72, groups=72, padding=1, batch=4),
    Conv((56, 56), 3, 72, filters=72, groups=72, stride=2, padding=1, batch=4, first=True),
    Conv((90, 91), 3, 10, filters=10, groups=10, padding=1, batch=2),
    Conv((56, 56), 3, 64, filters=64, padding=1, batch=1, precision="default"),
    Conv((14, 14), 3, 256, filters=256, padding=1, batch=1, precision="default"),
    Conv((224, 224), 16, 3, filters=384, stride=16, batch=1),
]
WINOGRAD_LAYERS = [case for case in REPEATABLE_LAYERS if case.precision == "default"]
# With gaps between its windows, the way that it is staged changes with the size of a tile.
GAPPED_LAYER = Conv((30, 448), 2, 32, filters=32, stride=3, padding=1, batch=1)
REAL_LAYERS = {
    "resnet_56": partial(Conv, (56, 56), 3, 64, filters=64, padding=1),
    "resnet_7": partial(Conv, (7, 7), 3, 512, filters=512, padding=1),
    "resnet_stem": partial(Conv, (224, 224), 7, 3, filters=64, stride=2, padding=3),
    "resnet_reduce": partial(Conv, (28, 28), 1, 512, filters=128),
    "resnext_28": partial(Conv, (28, 28), 3, 256, filters=256, groups=32, padding=1),
    "convnext_14": partial(Conv, (14, 14), 7, 768, filters=768, groups=768, padding=3),
}


def in_fresh_process(function, threads):
    """What `function` of this module prints when XLA's pool has `threads` threads."""
    code = f"import {__name__}; {__name__}.{function.__name__}()"
    result = run_python("-c", code, NPROC=str(threads), PJRT_NPROC=str(threads))
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def call_from_four_threads():
    case = SPLIT_LAYERS[0]
    w, *inputs = map(jnp.asarray, arrays(case.shapes[1], *[case.x_shape] * 10))
    function = jax.jit(lambda inputs: [jg.conv(x, w, **case.options) for x in inputs])
    want = jax.block_until_ready(function(inputs))

    def work(_):
        for _ in range(10):
            got = jax.block_until_ready(function(inputs))
        assert_equal(got, want)

    with ThreadPoolExecutor(4) as pool:
        _, runs = run_counting(lambda: list(pool.map(work, range(4))))
    print(calls_per_pass(runs)["conv_forward"])


@pytest.mark.parametrize("threads", [2, 4])
def test_handlers_that_run_on_the_pool_do_not_wait_for_it(threads):
    assert in_fresh_process(call_from_four_threads, threads) == ["400"]


def pool_passes(x):
    y, backward = jax.vjp(lambda x: jg.max_pool(x, 3, stride=2) * jg.avg_pool(x, 3, stride=2), x)
    return y, backward(y)


def other_passes(x, value):
    def function(x, value):
        y = jg.pad(x, [(0, 0), (9, 9), (9, -1), (0, 0)], value)
        y = y + jg.col2im(jg.im2col(y, 3), y.shape[1:3], 3)
        y = y + jg.col2im(jg.im2col(y, 2, layout="NCHW"), y.shape[2:], 2, layout="NCHW")
        y = jg.max_unpool(*jg.adaptive_max_pool(y, 45, return_indices=True), y.shape[1:3])
        return jg.adaptive_avg_pool(y, 13)

    y, backward = jax.vjp(function, x, value)
    return y, backward(y)


def uneven_inputs(rng, case):
    """Winograd's method leaves some tiles of these to the direct one, for each of its reasons."""

    def activations(shape):
        values = structured.blank_hole(rng, shape) * np.where(structured.box(rng, shape), 30, 1)
        # Beside this corner, only the filter that is set apart below rounds too coarsely.
        corner = np.s_[:, : shape[1] // 2, : shape[2] // 2]
        values[corner] = structured.grey_levels(rng, shape)[corner]
        values[-1, -1, -1, -1] = np.inf
        return values

    x_shape, w_shape, bias_shape, y_shape = case.shapes
    w = structured.learned(rng, w_shape)
    w[..., -1:] = structured.strong_corner(rng, w[..., -1:].shape)
    inputs = activations(x_shape), w, rng.standard_normal(bias_shape), activations(y_shape)
    return [np.float32(a) for a in inputs]


@pytest.mark.parametrize("case", WINOGRAD_LAYERS, ids=str)
def test_uneven_inputs_need_both_methods(case):
    inputs = uneven_inputs(np.random.default_rng(0), case)
    mixed, direct = (
        run_on("native", CONV_PASSES, jax.jit(layer.passes("native")), *inputs)[:2]
        for layer in (case, replace(case, precision="highest"))
    )
    x, _, _, dy = inputs
    peaks = reference.conv_peaks(x, dy, case.window, **case.options)
    for a, b, peak in zip(mixed, direct, peaks, strict=True):
        # Of pixels with a finite window that is not blank, those with the direct method's bits.
        filled = ((peak > 0) & np.isfinite(peak)).all(-1)
        assert 0.02 < (~differing_bits(a, b).any(-1))[filled].mean() < 0.98


def print_digest():
    rng, digest, results = np.random.default_rng(0), hashlib.sha256(), []
    for case in (GAPPED_LAYER, *REPEATABLE_LAYERS, *SPLIT_LAYERS):
        # Real values, so that any change in the order of a sum shows.
        inputs = [rng.standard_normal(shape, np.float32) for shape in case.shapes]
        uneven = [uneven_inputs(np.random.default_rng(0), case)] * (case in WINOGRAD_LAYERS)
        passes = jax.jit(case.passes("native"))
        for isa in _cpu.isas():
            with using_isa(isa):
                results += [run_on("native", CONV_PASSES, passes, *a) for a in (inputs, *uneven)]
                results.append(jax.block_until_ready(jax.jit(pool_passes)(inputs[0])))
    results.append(jax.jit(other_passes)(inputs[0], 0.1))
    for array in jax.tree.leaves(results):
        digest.update(np.asarray(array).tobytes())
    print(digest.hexdigest())


def test_the_number_of_threads_changes_no_bit():
    digests = [in_fresh_process(print_digest, threads)[0] for threads in (1, 2, 5, 64)]
    assert len(set(digests)) == 1


@pytest.mark.parametrize("name", REAL_LAYERS)
def test_convolution_scratch_is_bounded(name):
    small, large = (
        sum(working_memory(case.passes("native"), *case.shapes))
        for case in (REAL_LAYERS[name](batch=8), REAL_LAYERS[name](batch=32))
    )
    assert 0 < large < 64e6
    assert large <= max(small, 2**21)  # A weight gradient's partial sums may grow up to that.


def test_pools_hold_only_the_winners():
    def function(x, dy):
        options = {"stride": 2, "padding": 1}
        dx = jg.max_pool_backward(dy, x, 3, **options)
        return dx, jg.avg_pool(x, 3, **options), jg.avg_pool_backward(dy, x.shape, 3, **options)

    (small, _), (large, held) = (
        working_memory(function, (batch, 112, 112, 64), (batch, 56, 56, 64)) for batch in (4, 16)
    )
    assert large <= small < 64e6
    assert held <= 16 * 56 * 56 * 64 + 1024
