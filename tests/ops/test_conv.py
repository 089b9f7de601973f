"""What the convolutions and `conv_backward` compute, on both routes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import reference
from support.cases import CONV_PASSES, Conv, ConvTranspose, random_conv
from support.compare import assert_equal
from support.inputs import arrays
from support.runs import ROUTES, calls_per_pass, run_counting, run_on

import jax_gradops as jg

ORDINARY = [
    Conv((9, 11), (3, 2), 6, filters=9, stride=(2, 1), padding=(1, (0, 1)), dilation=(1, 3)),
    Conv((8, 7), (2, 3), 6, filters=9, groups=3, stride=(1, 2), padding=1),
    Conv((8, 7), 3, 5, filters=10, groups=5, padding=1),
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


# test_properties.py and the C++ driver draw more.
@pytest.mark.parametrize("seed", range(60))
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


@pytest.mark.parametrize("mask", list(itertools.product([False, True], repeat=3)), ids=str)
def test_masked_gradients_are_none_and_not_computed(mask):
    case = ORDINARY[1]
    x, w, bias, dy = arrays(*case.shapes)
    got, runs = run_counting(lambda: jg.conv_backward(dy, x, w, output_mask=mask, **case.options))
    want = reference.conv(x, w, bias, dy, **case.options)[1:]
    assert tuple(gradient is not None for gradient in got) == mask
    assert_equal(got, list(itertools.compress(want, mask)), "float32")
    assert calls_per_pass(runs) == dict.fromkeys(itertools.compress(CONV_PASSES[1:], mask), 1)


@pytest.mark.parametrize("case", ORDINARY, ids=str)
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


@pytest.mark.parametrize(
    ("route", "seed"),
    [*(("native", seed) for seed in range(24)), *(("xla", seed) for seed in range(8))],
)
def test_random_transposed_geometry(route, seed):
    random_conv(1000 + seed, ConvTranspose).check(route)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("case", DEGENERATE[1:3] + DEGENERATE[4:5] + DEGENERATE[6:], ids=str)
def test_transposed_cells_that_no_window_reaches_hold_the_bias(case, route):
    ConvTranspose(**vars(case)).check(route)


@pytest.mark.parametrize(("window", "stride", "dilation"), [(3, 2, 1), (4, 1, 2), (2, 5, 1)])
@pytest.mark.parametrize("name", ["SAME", "SAME_LOWER", "CAUSAL"])
def test_named_transposed_padding_is_that_of_the_convolution(name, window, stride, dilation):
    options = {"stride": stride, "padding": name, "dilation": dilation}
    x, w = arrays((2, 4, 3), (window, 2, 3))
    image = np.zeros((2, 3 * stride + 1 if name == "CAUSAL" else 4 * stride, 2), np.float32)
    assert_equal(jg.conv_transpose(x, w, **options), jg.conv_backward(x, image, w, **options)[0])


@pytest.mark.parametrize("route", ROUTES)
def test_output_padding_may_exceed_the_stride(route):
    x, w, bias = np.float32([[1], [2]]), np.float32([1, 10]).reshape(2, 1, 1), np.float32([0.5])
    options = {"padding": 1, "output_padding": 3, "implementation": route}
    y = run_on(route, ["conv_input_grad"], lambda: jg.conv_transpose(x, w, bias, **options))
    assert_equal(y.ravel(), np.float32([12.5, 20.5, 0.5, 0.5]))
    dx, _, _ = jg.conv_backward(jnp.ones_like(y), x, w, transposed=True, **options)
    assert_equal(dx.ravel(), np.float32([10, 11]))


@pytest.mark.parametrize(("padding", "size"), [("VALID", 1), ("SAME", 0), (4, 0)])
def test_transposed_convolution_of_no_cells(padding, size):
    x, w = np.ones((2, 0, 3), np.float32), np.ones((3, 1, 3), np.float32)
    y = jg.conv_transpose(x, w, np.float32([7]), stride=2, padding=padding)
    assert_equal(y, np.full((2, size, 1), 7), "float32")


def test_transposed_convolution_multiplies_no_inserted_zero():
    x, w = np.float32([[1], [2]]), np.float32([np.inf, 3]).reshape(2, 1, 1)
    y = run_on("native", ["conv_input_grad"], lambda: jg.conv_transpose(x, w, stride=3))
    assert_equal(y.ravel(), np.float32([np.inf, 3, 0, np.inf, 6]))
