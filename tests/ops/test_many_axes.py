"""Convolutions over 4 to 6 axes, which are sums of 3-D ones."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from jax import lax
from support import reference
from support.cases import CONV_PASSES, dense, depthwise, grouped, with_gradients
from support.compare import assert_equal
from support.inputs import arrays
from support.runs import ROUTES, calls_per_pass, run_counting, run_on

import jax_gradops as jg

PLAIN = dense((4, 3, 4, 5), 3, 5, 6, padding=1)
CASES = [
    PLAIN,
    grouped((7, 3, 4, 2), 2, 2, 3, (3, 2, 1, 2), stride=(2, 1, 2, 1), padding=((-1, 2), 0, 1, 1)),
    depthwise((2, 3, 3, 4), 3, 3, dilation=(3, 1, 1, 1), padding=(3, 1, 1, 0)),
    dense((3, 4, 2, 3, 2), 2, 2, 3, stride=(1, 2, 1, 1, 1)),
    dense((2, 3, 2, 2, 3, 2), (2, 1, 2, 1, 2, 2), 2, 3, padding=1),
]


@pytest.mark.parametrize(("route", "first"), [("native", False), ("native", True), ("xla", False)])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, route, first):
    inputs = arrays(*case.shapes)
    got = run_on(route, CONV_PASSES, jax.jit(replace(case, first=first).passes(route)), *inputs)
    assert_equal(got, reference.conv(*inputs, **case.options), "float32")


@pytest.mark.parametrize("route", ROUTES)
def test_a_half_type_is_rounded_once(route):
    inputs = arrays(*PLAIN.shapes, dtype="bfloat16")
    assert_equal(PLAIN.passes(route)(*inputs), reference.conv(*inputs, **PLAIN.options), "bfloat16")


def test_windows_of_only_padding_give_the_bias():
    case = dense((1, 2, 2, 2), 1, 2, 3, stride=(3, 1, 1, 1), padding=(1, 0, 0, 0))
    inputs = arrays(*case.shapes)
    assert_equal(case.passes("native")(*inputs), reference.conv(*inputs, **case.options), "float32")


def test_the_transpose_and_the_backward_pass():
    case = CASES[3]
    x, w, bias, dy = arrays(*case.shapes)
    _, dx, dw, dbias = reference.conv(x, w, bias, dy, **case.options)
    assert_equal(jg.conv_backward(dy, x, w, **case.options), (dx, dw, dbias), "float32")
    shift = bias[: case.channels]
    assert_equal([jg.conv_transpose(dy, w, shift, **case.options)], [dx + shift], "float32")


def test_an_ensemble_is_its_members():
    xs, ws, biases, dys = arrays(*((3, *shape) for shape in PLAIN.shapes))
    members = [
        reference.conv(xs[0], *own, **PLAIN.options) for own in zip(ws, biases, dys, strict=True)
    ]
    got = jax.vmap(PLAIN.passes("native"), (None, 0, 0, 0))(xs[0], ws, biases, dys)
    assert_equal(got, [np.stack(own) for own in zip(*members, strict=True)], "float32")


@pytest.mark.parametrize("lhs_dilation", [(1, 1, 1, 1), (2, 1, 1, 2)])
def test_lax_layers_get_the_kernels_under_enable(lhs_dilation):
    layer = partial(
        lax.conv_general_dilated,
        window_strides=(1,) * 4,
        padding=[(1, 1)] * 4,
        lhs_dilation=lhs_dilation,
    )
    x, w = arrays((2, 8, 5, 6, 5, 6), (8, 8, 3, 3, 3, 3))
    (dy,) = arrays(jax.eval_shape(layer, x, w).shape)
    # Unoptimised, XLA's loops over four axes would take seconds.
    function = jax.jit(
        with_gradients(layer), compiler_options={"xla_backend_optimization_level": 2}
    )
    with jg.enabled():
        got, runs = run_counting(function, x, w, dy)
    assert set(calls_per_pass(runs)) >= set(CONV_PASSES) - {"bias_grad"}
    assert_equal(got, function(x, w, dy), "float32")


def test_seven_axes_are_refused():
    with pytest.raises(ValueError, match="7 spatial axes; there must be 1 to 6"):
        jg.conv(np.ones((1,) * 9), np.ones((1,) * 9))
