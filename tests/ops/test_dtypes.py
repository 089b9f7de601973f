"""Promotion, and the types that only the XLA route serves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import reference
from support.cases import CONV_PASSES, Conv, Pool
from support.compare import assert_equal
from support.inputs import FLOATS, arrays
from support.runs import ROUTES, run_on

import jax_gradops as jg

CONV = Conv((9, 8), 3, 40, filters=6, groups=2, stride=(2, 1), padding=1)
POOL = Pool((7, 6), 3, 4, stride=2, padding=((3, 0), 1))


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_xla_route_sums_exactly_and_rounds_once(dtype):
    CONV.check("xla", dtype)
    POOL.check_max("xla", dtype)
    POOL.check_avg("xla", dtype, count_include_pad=False)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "dtypes", [("bfloat16", "float32", "float16"), ("float16", "bfloat16", "bfloat16")], ids=str
)
def test_mixed_inputs_promote_and_each_gradient_keeps_its_type(route, dtypes):
    *operands, dy = arrays(*CONV.shapes)
    y, *gradients = reference.conv(*operands, dy, **CONV.options)
    x, w, bias = (a.astype(dtype) for a, dtype in zip(operands, dtypes, strict=True))
    dx, dw, dbias = (a.astype(dtype) for a, dtype in zip(gradients, dtypes, strict=True))
    got = run_on(route, CONV_PASSES, jax.jit(CONV.passes(route)), x, w, bias, dy)
    assert_equal(got, (np.float32(y), dx, dw, dbias))
    direct = jg.conv_backward(dy, x, w, **CONV.options, implementation=route)
    assert_equal(direct, (dx, dw, np.float32(gradients[2])))


def test_weak_types_do_not_promote():
    y = jg.conv(jnp.full((1, 4, 1), 2.0), jnp.ones((2, 1, 1), "bfloat16"))
    assert_equal(y, np.full((1, 3, 1), 4), "bfloat16")


def test_integer_images_meet_float_weights_in_the_kernels():
    x, w, bias, dy = arrays(*CONV.shapes)
    y, dx, dw, dbias = reference.conv(np.abs(x), w, bias, dy, **CONV.options)
    image = np.abs(x).astype(np.uint8)

    def function():
        return jg.conv(image, w, bias, **CONV.options), jg.conv_backward(
            dy, image, w, **CONV.options
        )

    assert_equal(run_on("native", CONV_PASSES, function), (y, dx, dw, dbias), "float32")


def test_integer_convolution_is_exact_beyond_float32():
    x, w, bias, dy = arrays(*CONV.shapes, dtype="int32")
    x *= 1_000_003
    y = run_on("xla", (), lambda: jg.conv(x, w, bias, **CONV.options))
    assert_equal(y, reference.conv(x, w, bias, dy, **CONV.options)[0], "int32")


def test_gradients_of_integers_are_floats():
    x, w, bias, dy = arrays(*CONV.shapes, dtype="int8")
    want = reference.conv(x, w, bias, dy, **CONV.options)[1:]
    assert_equal(jg.conv_backward(dy, x, w, **CONV.options), want, "float32")
    dx = jg.max_pool_backward(np.int8([[3]]), np.int8([[1], [2]]), (2,))
    assert_equal(dx, np.float32([[0], [3]]))


def test_complex_convolution_and_average():
    x, w, bias, dy = arrays(*CONV.shapes)
    y, dx, dw, dbias = reference.conv(x, w, 0 * bias, dy, **CONV.options)
    inputs = np.complex64(x * (1 + 2j)), np.complex64(w * 1j), np.complex64(bias), np.complex64(dy)
    want = y * (1 + 2j) * 1j + bias, dx * 1j, dw * (1 + 2j), dbias
    assert_equal(run_on("xla", (), jax.jit(CONV.passes("xla")), *inputs), want, "complex64")
    average = jg.avg_pool(np.complex64([[1 + 2j], [3 - 4j]]), (2,))
    assert_equal(average, np.complex64([[2 - 1j]]))


@pytest.mark.parametrize(("dtype", "lowest"), [("int8", -128), ("uint8", 0), ("bool", False)])
def test_integer_max_pool(dtype, lowest):
    x = arrays(POOL.x_shape, dtype="int8")[0].astype(dtype)
    y, indices = reference.max_pool(x, POOL.window, **POOL.geometry)
    y = np.where(indices < 0, lowest, y).astype(dtype)
    assert_equal(jg.max_pool(x, POOL.window, **POOL.geometry), y)
    assert_equal(jg.max_pool(x, POOL.window, **POOL.geometry, return_indices=True), (y, indices))


def test_integers_are_averaged_as_floats():
    assert_equal(jg.avg_pool(np.uint8([[255], [254]]), (2,)), np.float32([[254.5]]))


def test_max_pool_backward_compares_in_the_type_of_x():
    x = np.int32([[2**24], [2**24 + 1]])
    assert_equal(jg.max_pool_backward(np.float32([[0.5]]), x, (2,)), np.float32([[0], [0.5]]))
    dx = jg.max_pool_backward(np.float32([[3]]), jnp.array([[1], [0]], "bfloat16"), (2,))
    assert_equal(dx, np.array([[3], [0]]), "bfloat16")


@pytest.mark.parametrize(
    ("x", "value", "dtype"),
    [
        ("bool", 0, "bool"),
        ("uint8", 255, "uint8"),
        ("int8", 0.5, "float32"),
        ("bfloat16", -np.inf, "bfloat16"),
        ("float32", 2**40, "float32"),
        ("float16", np.float32(2), "float32"),
        ("float32", 1j, "complex64"),
    ],
)
def test_pad_promotes_with_its_value(x, value, dtype):
    assert_equal(jg.pad(np.ones(1, x), (1, 0), value), np.array([value, 1], dtype))


def test_gradients_of_pad_and_separable_conv_keep_their_types():
    def total(x, value, depthwise, pointwise):
        return jg.separable_conv(jg.pad(x, [(1, 0), (0, 0)], value), depthwise, pointwise).sum()

    dtypes = ("bfloat16", "float32", "float16", "bfloat16")
    inputs = list(map(np.ones, [(1, 1), (), (2, 1, 1), (1, 1, 1)], dtypes))
    assert_equal(jax.grad(total, (0, 1, 2, 3))(*inputs), [*inputs[:3], inputs[3] + inputs[3]])


def test_integer_copies_and_sums_are_exact_beyond_float32():
    x = np.int32([[2**24 + 1], [2], [2**30 + 1]])
    assert_equal(jg.col2im(jg.im2col(x, (2,)), 3, (2,)), x * np.int32([[1], [2], [1]]))
    assert_equal(jg.max_unpool(*jg.adaptive_max_pool(x, (3,), return_indices=True), (3,)), x)
    assert_equal(jg.conv_transpose(x, np.int32([[[1]]])), x)
    assert_equal(jg.col2im(x[:0], 0, (1,)), x[:0])
    assert_equal(jg.im2col(x > 2, (2,)), np.array([[True, False], [False, True]]))


def test_max_pool_of_a_float_without_infinity():
    x = -jnp.arange(4.0).reshape(1, 4, 1).astype(jnp.float8_e4m3fn)
    assert jg.max_pool(x, 2, padding=1).astype(float).ravel().tolist() == [0, -1, -3]
