"""What `conv` and `conv_backward` compute, on both routes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from cases import CONV_PASSES, Conv, random_conv
from jax import lax
from support import ROUTES, arrays, assert_equal, calls_per_pass, run_counting, run_on

import jax_gradops as jg

ORDINARY = [
    Conv((19,), 4, 5, filters=7, stride=2, padding=((2, 1),), dilation=2),
    Conv((9, 11), (3, 2), 6, filters=9, stride=(2, 1), padding=(1, (0, 1)), dilation=(1, 3)),
    Conv((8, 7), (2, 3), 6, filters=9, groups=3, stride=(1, 2), padding=1),
    Conv((8, 7), 3, 5, filters=10, groups=5, padding=1),
    Conv((5, 6, 7), (2, 3, 2), 3, filters=4, stride=(1, 2, 3), padding=(0, 1, 1)),
]
DEGENERATE = [
    Conv((5, 4), 3, 3, filters=4, batch=0),
    Conv((5, 4), 3, 0, filters=4),
    Conv((5, 4), 3, 3, filters=0),
    Conv((0, 4), 1, 3, filters=4),
    Conv((0, 4), 2, 3, filters=4, padding=2),
    Conv((2, 4), 3, 4, filters=4, groups=4),
    Conv((4,), 2, 3, filters=4, padding=((-6, 5),)),
    Conv((4,), 2, 3, filters=4, padding=((5, -6),)),
    Conv((3,), 1, 3, filters=4, stride=9, padding=4),
]


def lax_passes(case, x, w, bias, dy):
    def function(x, w, bias):
        spatial = "DHW"[-len(case.size) :]
        numbers = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
        y = lax.conv_general_dilated(
            x, w, case.stride, case.padding, None, case.dilation, numbers, case.groups
        )
        return y + bias

    y, backward = jax.vjp(function, x, w, bias)
    return y, *backward(dy)


@pytest.mark.parametrize("case", ORDINARY, ids=str)
def test_agrees_with_lax_and_its_gradients(case):
    inputs = arrays(*case.shapes)
    want = jax.jit(lambda *inputs: lax_passes(case, *inputs))(*inputs)
    assert_equal(want, reference.conv(*inputs, **case.options), "float32")
    for route in ROUTES:
        assert_equal(run_on(route, CONV_PASSES, jax.jit(case.passes(route)), *inputs), want)


@pytest.mark.parametrize("seed", range(120))
def test_random_geometry_on_the_kernels(seed):
    random_conv(seed).check("native")


@pytest.mark.parametrize("seed", range(30))
def test_random_geometry_on_xla(seed):
    random_conv(seed).check("xla")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("case", DEGENERATE, ids=str)
def test_nothing_to_sum_gives_empty_or_zero_results(case, route):
    case.check(route)


@pytest.mark.parametrize("name", ["VALID", "SAME", "SAME_LOWER", "CAUSAL"])
def test_named_padding(name):
    # The first axis needs an odd amount of padding, which tells SAME from SAME_LOWER.
    size, extent, stride = (7, 9), (4, 5), (3, 1)
    pairs = [(3, 0), (4, 0)]
    if name != "CAUSAL":
        pairs = lax.padtype_to_pads(size, extent, stride, name)
    case = Conv(size, (4, 3), 3, stride, tuple(pairs), (1, 2), filters=2)
    x, w, bias, dy = arrays(*case.shapes)
    y = jg.conv(x, w, bias, stride=stride, padding=name, dilation=(1, 2))
    assert_equal(y, reference.conv(x, w, bias, dy, **case.options)[0], "float32")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("case", ORDINARY[::2], ids=str)
def test_channels_first(case, route):
    def first(a):
        return np.moveaxis(a, -1, 1)

    def weights_first(w):
        return np.moveaxis(w, (-1, -2), (0, 1))

    def function(x, w, bias, dy):
        options = case.options | {"layout": "channels_first", "implementation": route}
        y, backward = jax.vjp(lambda *operands: jg.conv(*operands, **options), x, w, bias)
        return y, backward(dy), jg.conv_backward(dy, x, w, **options)

    x, w, bias, dy = arrays(*case.shapes)
    y, dx, dw, dbias = reference.conv(x, w, bias, dy, **case.options)
    gradients = first(dx), weights_first(dw), dbias
    got = run_on(route, CONV_PASSES, jax.jit(function), first(x), weights_first(w), bias, first(dy))
    assert_equal(got, (first(y), gradients, gradients), "float32")


@pytest.mark.parametrize("mask", list(itertools.product([False, True], repeat=3)), ids=str)
def test_masked_gradients_are_none_and_not_computed(mask):
    case = ORDINARY[2]
    x, w, bias, dy = arrays(*case.shapes)
    got, runs = run_counting(lambda: jg.conv_backward(dy, x, w, output_mask=mask, **case.options))
    want = reference.conv(x, w, bias, dy, **case.options)[1:]
    assert tuple(gradient is not None for gradient in got) == mask
    assert_equal(got, list(itertools.compress(want, mask)), "float32")
    assert calls_per_pass(runs) == dict.fromkeys(itertools.compress(CONV_PASSES[1:], mask), 1)


@pytest.mark.parametrize("batch", [(), (2, 3), (2, 1, 3)], ids=str)
def test_any_number_of_batch_axes(batch):
    case = Conv((6, 5), (3, 2), 4, filters=3, batch=int(np.prod(batch)))
    x, w, bias, dy = arrays(*case.shapes)
    y, dx, dw, dbias = reference.conv(x, w, bias, dy, **case.options)
    x, dy, y, dx = (a.reshape(*batch, *a.shape[1:]) for a in (x, dy, y, dx))
    got = run_on("native", CONV_PASSES, jax.jit(case.passes(None)), x, w, bias, dy)
    assert_equal((got, jg.conv_backward(dy, x, w)), (y, dx, dw, dbias, dx, dw, dbias), "float32")


@pytest.mark.parametrize("case", ORDINARY[1:4], ids=str)
def test_infinity_reaches_only_the_windows_that_hold_it(case):
    x, w, bias, dy = (np.abs(a) + 1 for a in arrays(*case.shapes))
    x[1, 4, 3, 2] = dy[0, 1, 2, 1] = np.inf
    with np.errstate(invalid="ignore"):
        want = reference.conv(x, w, bias, dy, **case.options)
    got = run_on("native", CONV_PASSES, jax.jit(case.passes("native")), x, w, bias, dy)
    assert_equal(got, want, "float32")


def test_real_valued_inputs_lose_only_rounding_error():
    case = Conv((28, 28), 3, 48, filters=40, padding=1, batch=4)
    rng = np.random.default_rng(0)
    inputs = [rng.normal(0.5, 1, shape).astype(np.float32) for shape in case.shapes]
    got = run_on("native", CONV_PASSES, jax.jit(case.passes("native")), *inputs)
    for a, b in zip(got, reference.conv(*inputs, **case.options), strict=True):
        assert jnp.abs(a - b).max() < 1e-5 * np.abs(b).max()
