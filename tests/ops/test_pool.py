"""What the pools and their backward passes compute, on both routes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import reference
from support.cases import AVG_PASSES, MAX_PASSES, SPECIAL_VALUES, Adaptive, Pool, random_pool
from support.compare import assert_equal
from support.inputs import arrays
from support.runs import ROUTES, run_on

import jax_gradops as jg

DEGENERATE = [
    Pool((5, 4), 2, 3, batch=0),
    Pool((5, 4), 2, 0),
    Pool((0, 4), 2, 3, padding=2),
    Pool((2, 4), 3, 3),
    Pool((2, 4), 3, 3, stride=2, rounding="ceil"),
    Pool((4,), 2, 3, padding=((-6, 5),)),
    Pool((3,), 2, 3, padding=4),
    Pool((2,), 2, 3, padding=2, dilation=4),
    Pool((9,), 3, 3, stride=2, padding=((-1, -2),), rounding="ceil"),
    Pool((4,), 2, 3, padding=((0, 3),), rounding="ceil"),
]
RULES = [{}, {"count_include_pad": False}, {"divisor": 7}, {"count_include_pad": False}]


# test_properties.py and the C++ driver draw more.
@pytest.mark.parametrize("seed", range(30))
def test_random_geometry_on_the_kernels(seed):
    random_pool(seed).check_max("native")
    random_pool(seed).check_avg("native", **RULES[seed % 4])


@pytest.mark.parametrize("seed", range(15))
def test_random_geometry_on_xla(seed):
    random_pool(seed).check_max("xla")
    random_pool(seed).check_avg("xla", **RULES[seed % 4])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("case", DEGENERATE, ids=str)
def test_empty_arrays_and_windows(case, route):
    case.check_max(route)
    case.check_avg(route, count_include_pad=len(case.size) == 1)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ties_nan_and_infinity(route, dtype):
    Pool((9, 8), (3, 2), 21, stride=(2, 1), padding=1).check_max(route, dtype, SPECIAL_VALUES)
    Adaptive((9, 5), (4, 3), 21).check_max(route, dtype, SPECIAL_VALUES)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("x", "padding", "y", "indices", "dx"),
    [
        ([7, 7, 7], 0, [7], [0], [1, 0, 0]),
        ([-np.inf, -np.inf], [(1, 0)], [-np.inf], [0], [1, 0]),
        ([np.nan, 9, np.nan], 0, [np.nan], [2], [0, 0, 1]),
        ([1, 2, 3], [(3, 0)], [-np.inf, 3], [-1, 2], [0, 0, 1]),
    ],
    ids=["first of equals", "padding never wins", "last NaN", "no real element"],
)
def test_who_wins(route, x, padding, y, indices, dx):
    def function(x):
        options = {"padding": padding, "implementation": route}
        y, indices = jg.max_pool(x, (3,), return_indices=True, **options)
        return y, indices, jg.max_pool_backward(jnp.ones_like(y), x, (3,), **options)

    got = run_on(route, MAX_PASSES, jax.jit(function), np.float32(x)[:, None])
    assert_equal([a.ravel() for a in got], [np.float32(y), np.int32(indices), np.float32(dx)])


@pytest.mark.parametrize(
    ("size", "window", "stride", "padding", "outputs"),
    [
        (8, 3, 4, 0, {"floor": 2, "round": 2, "ceil": 2}),
        (9, 3, 4, 0, {"floor": 2, "round": 3, "ceil": 3}),
        (8, 4, 3, 0, {"floor": 2, "round": 2, "ceil": 3}),
        (5, 2, 2, 1, {"floor": 3, "round": 4, "ceil": 3}),
    ],
)
def test_rounding_of_the_output_size(size, window, stride, padding, outputs):
    x = jnp.ones((1, size, 1))
    for rounding, count in outputs.items():
        y = jg.max_pool(x, window, stride=stride, padding=padding, rounding=rounding)
        assert y.shape == (1, count, 1)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_channels_first_with_any_batch_axes(route, batch):
    case = Pool((7, 9), (2, 4), 3, (2, 3), 1, (2, 1), int(np.prod(batch)), "ceil")
    options = {"window": case.window, **case.geometry}
    x, dy = arrays(case.x_shape, case.y_shape(3))
    y, indices = reference.max_pool(x, **options)
    dx = reference.scatter(dy, indices, x.shape)
    want = (y, indices, dx, *reference.avg_pool(x, dy, **options, divisor=4))

    def first(a):
        a = np.moveaxis(a if a.dtype == np.int32 else np.float32(a), -1, 1)
        return a.reshape(*batch, *a.shape[1:])

    def function(x, dy):
        ours = options | {"layout": "NCHW", "implementation": route}
        return (
            *jg.max_pool(x, return_indices=True, **ours),
            jg.max_pool_backward(dy, x, **ours),
            jg.avg_pool(x, divisor=4, **ours),
            jg.avg_pool_backward(dy, x.shape, divisor=4, **ours),
        )

    got = run_on(route, MAX_PASSES + AVG_PASSES, jax.jit(function), first(x), first(dy))
    assert_equal(got, list(map(first, want)))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "case",
    [
        Adaptive((11, 3), (4, 7), 3),
        Adaptive((0, 4), (2, 2), 3),
        Adaptive((5, 4), (0, 2), 3),
        Adaptive((5,), (2,), 0),
    ],
    ids=str,
)
def test_adaptive_windows_that_overlap_or_are_empty(case, route):
    case.check_max(route)
    case.check_avg(route)
    case.check_unpool(route)


@pytest.mark.parametrize("route", ROUTES)
def test_infinity_stays_within_its_adaptive_windows(route):
    def function(x):
        y, backward = jax.vjp(lambda x: jg.adaptive_avg_pool(x, (3,), implementation=route), x)
        return y, *backward(y)

    passes = ("adaptive_avg_pool", "adaptive_avg_pool_grad")
    y, dx = run_on(route, passes, jax.jit(function), np.float32([[np.inf], [1], [2], [3], [5]]))
    assert_equal(y.ravel(), np.float32([np.inf, 2, 4]))
    assert np.isfinite(dx).ravel().tolist() == [False, False, True, True, True]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("dtype", "outside"),
    [("int8", -1), ("uint8", 255), ("uint32", 2**32 - 1), ("int64", 2**32), ("uint64", 2**63 + 1)],
)
def test_unpooling_indices_do_not_wrap_into_range(dtype, outside, on_device):
    y, indices = np.float32([[1], [2], [4]]), np.array([[2], [outside], [2]], dtype)
    with jax.enable_x64(on_device):
        indices = jnp.asarray(indices) if on_device else indices
        x = run_on("native", ["unpool"], lambda: jg.max_unpool(y, indices, (3,)))
    assert_equal(x.ravel(), np.float32([0, 0, 5]))
