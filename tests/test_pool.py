"""What the pools and their backward passes compute, on both routes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from cases import AVG_PASSES, MAX_PASSES, Pool, random_pool
from jax import lax
from support import ROUTES, arrays, assert_equal, run_on

import jax_gradops as jg

ORDINARY = [
    Pool((17,), 4, 3, stride=2, padding=((2, 1),)),
    Pool((9, 11), (4, 2), 5, stride=(2, 1), padding=(1, (0, 1))),
    Pool((5, 6, 7), (2, 1, 4), 2, stride=(1, 2, 3), padding=(1, 0, 1)),
]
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
SPECIAL_VALUES = [-np.inf, -np.inf, -np.inf, np.nan, np.inf, -1, 0, 0, 1]


@pytest.mark.parametrize("case", ORDINARY, ids=str)
def test_agrees_with_lax_and_its_gradients(case):
    def stock(x, identity, operation):
        padding = [(0, 0), *case.padding, (0, 0)]
        window, stride = (1, *case.window, 1), (1, *case.stride, 1)
        return lax.reduce_window(x, identity, operation, window, stride, padding)

    def passes(*pools):
        y, backward = jax.vjp(lambda x: [pool(x) for pool in pools], x)
        return y, [backward([dy, 0 * dy]), backward([0 * dy, dy])]

    x, dy = arrays(case.x_shape, case.y_shape(case.channels))
    want = jax.jit(
        lambda: passes(
            lambda x: stock(x, -np.inf, lax.max),
            lambda x: stock(x, 0.0, lax.add) / np.prod(case.window),
        )
    )()
    for route in ROUTES:
        options = {"window": case.window, **case.geometry, "implementation": route}
        pools = [jax.tree_util.Partial(pool, **options) for pool in (jg.max_pool, jg.avg_pool)]
        assert_equal(run_on(route, MAX_PASSES + AVG_PASSES, passes, *pools), want)


@pytest.mark.parametrize("seed", range(60))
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


def test_the_reference_follows_pytorch():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    rng = np.random.default_rng(0)
    for _ in range(200):
        window, stride, dilation = (tuple(rng.integers(1, 4, 2).tolist()) for _ in range(3))
        padding = tuple(int(rng.integers(k // 2 + 1)) for k in window)
        ceil, include = map(bool, rng.integers(2, size=2))
        size, rounding = tuple(rng.integers(7, 12, 2).tolist()), "ceil" if ceil else "floor"
        case = Pool(size, window, 2, stride, padding, dilation, rounding=rounding)

        x = rng.choice(SPECIAL_VALUES, case.x_shape)
        want = functional.max_pool2d(
            torch.tensor(x).movedim(-1, 1), window, stride, padding, dilation, ceil, True
        )
        y, indices = reference.max_pool(x, window, **case.geometry)
        assert_equal((y, np.int64(indices)), [a.movedim(1, -1).numpy() for a in want])

        case.dilation = (1, 1)
        x, dy = arrays(case.x_shape, case.y_shape(2), dtype="float64")
        want = functional.avg_pool2d(
            torch.tensor(x).movedim(-1, 1), window, stride, padding, ceil, include
        )
        y, _ = reference.avg_pool(x, dy, window, count_include_pad=include, **case.geometry)
        assert_equal(y, want.movedim(1, -1).numpy())
