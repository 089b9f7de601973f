"""Layers on which stock JAX wastes time or memory: our kernels run, in little scratch."""

import math
import os
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.cases import CONV_PASSES, Conv, ConvTranspose
from support.compare import assert_equal
from support.inputs import arrays
from support.runs import run_counting, working_memory

import jax_gradops as jg


def test_gradients_inside_scan_get_the_kernels_that_they_get_outside():
    case = Conv((14, 14), 3, 32, filters=32, padding=1)
    inputs, passes = arrays(*case.shapes), case.passes(None)
    want, outside = run_counting(jax.jit(passes), *inputs)
    stacked = [jnp.stack([a] * 3) for a in inputs]
    got, inside = run_counting(jax.jit(partial(lax.map, lambda a: passes(*a))), stacked)
    assert_equal([a[2] for a in got], want)
    assert len(outside) == len(CONV_PASSES)
    assert inside == dict.fromkeys(outside, 3)


def test_depthwise_weight_gradient_needs_scratch_near_the_size_of_its_result():
    x, w, _, dy = Conv((7, 7), 7, 768, filters=768, groups=768, padding=3, batch=8).shapes
    function = partial(jg.conv_backward, output_mask=(False, True, False), groups=768, padding=3)
    scratch, held = working_memory(function, dy, x, w)
    result_bytes = math.prod(w) * 4
    assert held <= result_bytes
    # Each thread also stages a tile of x and of dy.
    assert scratch <= 4 * result_bytes + os.cpu_count() * 2**18


def test_max_pool_gradient_holds_the_winners_alone():
    def function(x, dy):
        return jax.vjp(partial(jg.max_pool, window=3, stride=2, padding=1), x)[1](dy)

    scratch, held = working_memory(function, (2, 112, 112, 64), (2, 56, 56, 64))
    outputs = 2 * 56 * 56 * 64
    # A byte per winner. The handler also writes the values, which nothing reads here.
    assert held <= outputs * (1 + 4) + 1024
    assert scratch < outputs


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_large_patches_need_no_temporary_copy(layout):
    shape = (1, 288, 384, 3) if layout == "NHWC" else (1, 3, 288, 384)
    options = {"window": 96, "stride": 96, "layout": layout}
    im2col = partial(jg.im2col, **options)
    cols = jax.eval_shape(im2col, jnp.ones(shape)).shape
    col2im = partial(jg.col2im, output_size=(288, 384), **options)
    for scratch, held in (working_memory(im2col, shape), working_memory(col2im, cols)):
        assert held == 0
        # No elements: at most a table with an entry for each row and each column.
        assert scratch <= 64 * (288 + 384)


@pytest.mark.parametrize(
    ("case", "dtype", "kernel"),
    [
        (ConvTranspose((3072,), 1024, 1, stride=256, filters=33), "float32", "scatter"),
        (Conv((64, 64), 16, 3, stride=16, filters=96), "float32", "scatter"),
        (Conv((20, 20), 3, 8, filters=8, padding=1), "float64", "dense"),
    ],
    ids=str,
)
def test_layers_that_xla_leaves_to_a_scalar_loop(case, dtype, kernel):
    assert f"conv_input_grad/{kernel}" in case.check("native", dtype)
