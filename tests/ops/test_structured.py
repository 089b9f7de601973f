"""Each kind of structured data through each fast method, which drawn cases reach by chance."""

import itertools

import jax
import numpy as np
import pytest
from support.backends import run_modes, whatever_the_vector_width
from support.cases import ConvTranspose, Pool, dense, depthwise, grouped, with_gradients
from support.operators.conv import conv_problem, conv_transpose_problem
from support.operators.pool import avg_pool_problem, max_pool_problem
from support.structured import ACTIVATIONS, DESIGNED_WEIGHTS, LEARNED_WEIGHTS
from support.structured_case import StructuredCase

CAUSAL = ((2, 0), 1)
# By name, a layer and a kernel that it must run.
LAYERS = {
    "dense": (dense((9, 10), 2, 21, 35, padding=((1, 0), 1)), "conv_forward/dense"),
    "strided": (dense((12, 13), 3, 21, 35, stride=2, padding=1), "conv_forward/dense"),
    "pointwise": (dense((9, 11), 1, 37, 21), "conv_forward/pointwise"),
    "few channels": (dense((15, 17), 5, 3, 19, stride=2, padding=2), "conv_forward/few_channels"),
    "few filters": (dense((13, 14), 3, 37, 1, padding=1), "conv_forward/scatter"),
    "scatter": (dense((4, 6), 3, 6, 48), "conv_input_grad/scatter"),
    "wide steps": (dense((640,), 128, 1, stride=64, padding=64), "conv_forward/few_channels"),
    "narrow groups": (grouped((9, 8), 13, 2, 2, padding=CAUSAL), "conv_forward/narrow_groups"),
    "square groups": (grouped((9, 8), 9, 4, 4, padding=1), "conv_forward/narrow_groups"),
    "depthwise": (depthwise((9, 17), channels=37, padding=CAUSAL), "conv_forward/depthwise"),
    "depthwise, staged": (depthwise((9, 17), 5, padding=2), "conv_forward/depthwise"),
    "multiplier": (depthwise((40,), multiplier=3, padding=((2, 0),)), "conv_forward/depthwise"),
    "along the width": (depthwise((9, 17), channels=3, padding=CAUSAL), "conv_forward/along_width"),
    "winograd": (dense((12, 12), 3, 32, 32, padding=1), "conv_weight_grad/winograd"),
}
POOLS = {
    "channels in the lanes": Pool((11, 12), 3, 19, stride=2, padding=1, rounding="ceil"),
    "images in the lanes": Pool((11, 12), 3, 1, stride=2, padding=1, batch=19),
    "neighbours in the lanes": Pool((35, 47), 2, 1, stride=2, batch=3),
    "few channels at stride 1": Pool((6, 23), 3, 3, padding=CAUSAL),
    "many taps": Pool((19, 20), 16, 5, stride=2),
    "whole images": Pool((7, 7), 7, 1, batch=37),
}
on_both_layouts = pytest.mark.parametrize("channels_first", [False, True])


def kernels_on_all_data(problem, channels_first):
    """The set that ran, for each kind of data and each instruction set."""
    function = jax.jit(with_gradients(problem.bind(channels_first, "native")))
    rng, kernels = np.random.default_rng(channels_first), []
    weights = itertools.cycle(LEARNED_WEIGHTS + DESIGNED_WEIGHTS)
    # Every kind serves once as x and once as dy.
    errors = rng.permutation(ACTIVATIONS)
    for kinds in zip(ACTIVATIONS, weights, errors, strict=False):
        case = StructuredCase(problem, "float32", kinds, rng)
        for context in run_modes("native").values():
            with context:
                kernels.append(case.check(function, channels_first))
    return kernels


@on_both_layouts
@pytest.mark.parametrize(("layer", "kernel"), LAYERS.values(), ids=LAYERS)
def test_convolutions(layer, kernel, channels_first):
    with whatever_the_vector_width(kernel.split("/")[1]):
        assert all(
            kernel in ran for ran in kernels_on_all_data(conv_problem(layer), channels_first)
        )


def test_flat_depthwise_rows():
    problem = conv_problem(depthwise((9, 17), channels=5, padding=CAUSAL))
    assert all("conv_forward/depthwise_rows" in ran for ran in kernels_on_all_data(problem, False))


@pytest.mark.parametrize("name", ["strided", "scatter", "depthwise", "winograd"])
def test_transposed_convolutions(name):
    layer, kernel = LAYERS[name]
    kernel += "_rows" * (name == "depthwise")
    problem = conv_transpose_problem(ConvTranspose(**vars(layer)))
    assert all(kernel in ran for ran in kernels_on_all_data(problem, channels_first=False))


@pytest.mark.parametrize("describe", [max_pool_problem, avg_pool_problem])
@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_pools(pool, describe):
    problem = describe(pool.x_shape, pool.geometry | {"window": pool.window})
    for ran in kernels_on_all_data(problem, channels_first=False):
        assert {kernel.split("/")[0] for kernel in ran} == set(problem.passes)
