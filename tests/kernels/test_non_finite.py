"""An inf or NaN reaches the gradients that it has a product in, and no others."""

import itertools
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from jax import lax
from support import reference
from support.backends import run_modes, whatever_the_vector_width
from support.cases import dense, depthwise, grouped, with_gradients
from support.compare import assert_equal
from support.inputs import allowing, arrays
from support.runs import run_counting, run_on

import jax_gradops as jg

LAYERS = {
    "dense": dense((7, 9), 3, 21, 35, padding=1),
    "winograd": dense((12, 12), 3, 32, 32, padding=1, precision="default"),
    "few_channels": dense((13, 14), 3, 37, 1),
    "pointwise": dense((5, 6), 1, 17, 19, stride=2, padding=1),
    "depthwise": depthwise((9, 17), 5, stride=2, padding=((2, 3), (-1, 4))),
    "depthwise_rows": depthwise((9, 17), channels=5, padding=1),
    "along_width": depthwise((9, 17), 5, stride=2, padding=((2, 3), (-1, 4))),
    "narrow_groups": grouped((4, 3, 5), 5, 2, 2, dilation=2, padding=2),
}
FORMS = [(False, "float32"), (True, "float32"), (False, "float16")]


def spoilt_at_the_corners(array, value):
    array.flat[0], array.flat[-1] = value, -value


@pytest.mark.parametrize(
    ("kernel", "first", "dtype"),
    [(k, first, t) for k in LAYERS for first, t in FORMS if not (first and k == "depthwise_rows")],
)
def test_weight_gradients(kernel, first, dtype):
    case = replace(LAYERS[kernel], first=first)
    function = jax.jit(case.passes("native"))
    for place, value in itertools.product((0, 3), (np.inf, np.nan)):
        inputs = arrays(*case.shapes, dtype=dtype)
        spoilt_at_the_corners(inputs[place], value)
        with np.errstate(invalid="ignore"):
            want = reference.conv(*inputs, **case.options)[2]
        for isa, context in run_modes("native").items():
            with context, whatever_the_vector_width(kernel):
                (_, _, dw, _), runs = run_counting(function, *inputs)
            assert f"conv_weight_grad/{kernel}" in runs
            assert_equal(dw, want, dtype, f"{isa}, {value} in operand {place}")


@pytest.mark.parametrize(("first", "dtype"), [*FORMS, (True, "float64")])
@pytest.mark.parametrize(("size", "channels"), [((13, 12), 24), ((5, 4), 40)], ids=str)
def test_an_infinite_weight_in_a_strided_input_gradient(size, channels, first, dtype):
    case = dense(size, 3, channels, channels, stride=2, first=first)
    inputs = arrays(*case.shapes, dtype=dtype)
    spoilt_at_the_corners(inputs[1], np.inf)
    with np.errstate(invalid="ignore"):
        want = reference.conv(*inputs, **case.options)[1]
    for context in run_modes("native").values():
        with allowing(dtype), context:
            (_, dx, *_), runs = run_counting(case.passes("native"), *inputs)
        assert "conv_input_grad/dense" in runs
        assert_equal(dx, want, dtype)


def test_each_problem_is_repaired_on_its_own():
    case = dense((13, 12), 3, 24, 24, stride=2, padding=1)
    inputs = arrays(*[(3, *shape) for shape in case.shapes])
    spoilt_at_the_corners(inputs[1][1], np.inf)
    spoilt_at_the_corners(inputs[3][2], np.inf)
    with np.errstate(invalid="ignore"):
        want = [reference.conv(*own, **case.options)[1:3] for own in zip(*inputs, strict=True)]
    (_, *got, _), runs = run_counting(jax.vmap(case.passes("native")), *inputs)
    assert {"conv_input_grad/dense", "conv_weight_grad/dense"} <= set(runs)
    assert_equal(got, [np.stack(own) for own in zip(*want, strict=True)], "float32")


def test_a_transposed_layers_dw_under_enable_is_stock_jaxs():
    layer = partial(lax.conv_transpose, strides=(2, 2), padding="SAME")
    x, w, dy = arrays((4, 16, 16, 24), (4, 4, 24, 20), (4, 32, 32, 20))
    x[0, 0, 0, 0] = np.nan
    function = jax.jit(lambda *inputs: with_gradients(layer)(*inputs)[2])
    with jg.enabled():
        dw = run_on("native", ["conv_weight_grad"], function, x, w, dy)
    assert np.isnan(dw).sum() == 3 * 3 * 20
    assert_equal(dw, function(x, w, dy))
