"""The CUDA kernels for common windows and for large ones, on a GPU or else emulated."""

from collections import Counter
from contextlib import contextmanager
from functools import partial

import jax
import numpy as np
import pytest
from ops import test_pool
from support import reference
from support.backends import native_extension, run_modes
from support.cases import SPECIAL_VALUES, Adaptive, ConvTranspose, Pool, depthwise, with_gradients
from support.compare import assert_equal, assert_same_bits
from support.inputs import arrays

import jax_gradops as jg

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

TYPES = ["float32", "bfloat16", "float16"]
# A transposed layer, or one of three axes, has a kernel for each gradient.
APART = ("conv_forward", "conv_input_grad", "conv_weight_grad")
TOGETHER = ("conv_forward", "conv_backward")
# (size, stride)
CONV_WINDOWS = [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
POOL_WINDOWS = [(2, 1), (2, 2), (3, 1), (3, 2), (5, 1)]


@contextmanager
def running(kernel, *passes):
    """Checks that `kernel` served these passes, and no others."""
    before = Counter(native_extension().kernel_runs())
    yield
    runs = Counter(native_extension().kernel_runs()) - before
    assert {key for key in runs if key.endswith(f"/{kernel}")} == {
        f"gradops_{name}_v1/{kernel}" for name in passes
    }


def check_pools(pool, dtype="float32", values=None, **rule):
    with running("pool_stencil", "max_pool", "max_pool_scatter"):
        pool.check_max("native", dtype, values)
    with running("pool_stencil", "avg_pool", "avg_pool_grad"):
        pool.check_avg("native", dtype, **rule)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("size", "stride"), CONV_WINDOWS)
def test_every_depthwise_stencil(size, stride, dtype):
    # Several segments and strips, of which the last are ragged.
    case = depthwise((37, 11), size, 8, stride=stride, padding=size // 2)
    with running("depthwise_stencil", *TOGETHER):
        case.check("native", dtype)
    with running("depthwise_stencil", *APART):
        ConvTranspose(**vars(case)).check("native", dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("size", "stride"), POOL_WINDOWS)
def test_every_pool_stencil(size, stride, dtype):
    pool = Pool((21, 11), size, 8, stride=stride, padding=size // 2)
    check_pools(pool, dtype, SPECIAL_VALUES, count_include_pad=False)


def borders(size, stride):
    """Images and paddings: none, lopsided either way, and wider than the image."""
    most = size - 1
    yield (size + stride + 3, size + 8), 0
    yield (6, 7), ((0, most), (most, 0))
    yield (1, 2), ((most, most), (most, most - 1))


@pytest.mark.parametrize(("size", "stride"), CONV_WINDOWS)
def test_depthwise_borders(size, stride):
    for image, padding in borders(size, stride):
        case = depthwise(image, size, 4, stride=stride, padding=padding)
        with running("depthwise_stencil", *TOGETHER, *APART):
            case.check("native")
            ConvTranspose(**vars(case)).check("native")


@pytest.mark.parametrize(("size", "stride"), POOL_WINDOWS)
def test_pool_borders(size, stride):
    for place, (image, padding) in enumerate(borders(size, stride)):
        pool = Pool(image, size, 4, stride=stride, padding=padding)
        check_pools(pool, count_include_pad=place % 2 == 0)


@pytest.mark.parametrize("rule", test_pool.RULES[:3], ids=str)
def test_windows_that_overhang(rule):
    check_pools(Pool((8, 10), 3, 4, stride=2, padding=1, rounding="ceil"), **rule)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TYPES)
def test_three_axes(dtype):
    with running("depthwise_stencil", *APART):
        depthwise((3, 4, 5), 3, 4, padding=1).check("native", dtype)
    for options in ({}, {"rounding": "ceil"}, {"padding": 1}):
        pool = Pool((5, 3, 5), 2, 8, stride=2, **options)
        check_pools(pool, dtype, SPECIAL_VALUES, count_include_pad=False)


@pytest.mark.parametrize("channels", [4, 36, 68, 132, 516])
def test_channels_that_leave_a_block_ragged(channels):
    case = depthwise((3, 5), 3, channels, padding=1, batch=5)
    with running("depthwise_stencil", *TOGETHER, *APART):
        case.check("native")
        ConvTranspose(**vars(case)).check("native")


@pytest.mark.parametrize(
    "case",
    [
        depthwise((9, 9), 3, 4, dilation=2),
        depthwise((9, 9), 3, 4, padding=3),
        depthwise((9, 9), 3, 4, padding=((-1, 1), (3, 1))),
        depthwise((9, 9), 3, 4, stride=(1, 2)),
        depthwise((9, 9), 3, 4, multiplier=2),
    ],
    ids=str,
)
def test_other_layers_take_the_general_kernel(case):
    with running("depthwise_stencil"):
        case.check("native")


@pytest.mark.parametrize("axes", [(0, 0, 0), (None, 0, 0), (0, None, 0)], ids=str)
def test_problems_that_share_an_operand_or_not(axes):
    def block(implementation, x, w):
        options = {"padding": 1, "implementation": implementation}
        return jg.max_pool(jg.depthwise_conv(x, w, **options), 3, stride=2, **options)

    shapes = (2, 7, 6, 4), (3, 3, 4, 1), (2, 4, 3, 4)
    inputs = arrays(*(s if axis is None else (3, *s) for s, axis in zip(shapes, axes, strict=True)))
    got, want = (
        jax.jit(jax.vmap(with_gradients(partial(block, route)), axes))
        for route in ("native", "xla")
    )
    with (
        running("pool_stencil", "max_pool", "max_pool_scatter"),
        running("depthwise_stencil", *TOGETHER),
    ):
        got = jax.block_until_ready(got(*inputs))
    with jax.default_device(jax.devices("cpu")[0]):
        assert_equal(got, want(*inputs))


@pytest.mark.parametrize(("size", "stride"), CONV_WINDOWS)
def test_a_nan_in_x_reaches_only_the_taps_that_meet_it(size, stride):
    """A strip overhangs the row, and a segment starts amid the image: neither may spread it."""
    case = depthwise((size + 36 * stride, size + 4 * stride), size, 4, stride=stride)
    x, w, bias, dy = (np.array(a) for a in arrays(*case.shapes))
    x[0, 0, 0, 0] = x[0, -1, -1, 1] = x[1, 19, -1, 2] = np.nan
    passes = case.passes("native")
    with running("depthwise_stencil", *TOGETHER, "conv_weight_grad"):
        got = jax.block_until_ready(jax.jit(passes)(x, w, bias, dy))
        alone = jax.block_until_ready(jax.jit(lambda *a: passes(*a)[2])(x, w, bias, dy))
    assert_equal(got, reference.conv(x, w, bias, dy, **case.options), "float32")
    assert_equal(alone, got[2])
    assert np.isnan(got[2]).sum((0, 1, 2)).tolist()[:2] == [1, 1]


def line(length, taps, channels, padding, first=False, **options):
    return depthwise((length,), taps, channels, padding=(padding,), first=first, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("first", [False, True], ids=["last", "first"])
@pytest.mark.parametrize(("taps", "padding"), [(4, (3, 0)), (31, (15, 15))], ids=str)
def test_every_form_for_lines(taps, padding, first, dtype):
    with running("depthwise_line", *TOGETHER):
        line(88, taps, 4, padding, first).check("native", dtype)


@pytest.mark.parametrize("first", [False, True], ids=["last", "first"])
@pytest.mark.parametrize(
    ("length", "taps", "channels", "padding", "batch"),
    [
        # Every shift within a pack; rows that fill no whole packs, of x, of y or of both.
        (24, 2, 4, (1, 0), 2),
        (24, 3, 8, (1, 1), 2),
        (24, 3, 3, (2, 2), 2),
        (27, 4, 4, (0, 0), 2),
        (5, 7, 2, (0, 6), 3),
        (2, 32, 2, (31, 31), 1),
        # Several slices, whose runs pass from one example to the next; ragged sets of lanes.
        (52, 4, 4, (3, 0), 41),
        (12, 5, 37, (2, 2), 9),
    ],
    ids=str,
)
def test_borders_of_lines(length, taps, channels, padding, batch, first):
    case = line(length, taps, channels, padding, first, batch=batch)
    with running("depthwise_line", *TOGETHER, *APART):
        case.check("native")
        ConvTranspose(**vars(case)).check("native")


@pytest.mark.parametrize(("taps", "first"), [(3, False), (3, True), (9, False), (9, True)])
def test_a_causal_line_keeps_a_nan_out_of_the_past(taps, first):
    case = line(40, taps, 4, (taps - 1, 0), first)
    x, w, bias, dy = (np.array(a) for a in arrays(*case.shapes))
    x[0, 17, 0] = dy[1, 20, 1] = np.nan
    with running("depthwise_line", *TOGETHER):
        got = jax.block_until_ready(jax.jit(case.passes("native"))(x, w, bias, dy))
    assert_equal(got, reference.conv(x, w, bias, dy, **case.options), "float32")
    assert np.isnan(got[0]).sum() == np.isnan(got[1]).sum() == taps


@pytest.mark.parametrize("dtype", TYPES)
def test_a_tie_of_zeros_keeps_the_first_ones_sign(dtype):
    x = np.random.default_rng(0).choice([0.0, -0.0], (1, 6, 6, 8)).astype(dtype)
    with running("pool_stencil", "max_pool"):
        y = jax.block_until_ready(jg.max_pool(x, 3, stride=1, implementation="native"))
    assert_same_bits(y, x[:, :4, :4])


def test_an_average_rounds_as_a_division_does():
    rng = np.random.default_rng(0)
    x = np.zeros((1, 3, 3, 4096), np.float32)
    # Smaller ones leave a subnormal remainder, which XLA's CPU threads would flush to zero.
    x[0, 1, 1] = rng.standard_normal(4096) * 10.0 ** rng.integers(-20, 38, 4096)
    x[0, 1, 1, :3] = np.inf, -np.inf, np.nan
    options = {"stride": 1, "padding": 1, "count_include_pad": False, "implementation": "native"}
    with running("pool_stencil", "avg_pool"):
        y = jax.block_until_ready(jg.avg_pool(x, 3, **options))
    assert_same_bits(y[0], x[0, 1, 1] / np.outer([2, 3, 2], [2, 3, 2])[..., None].astype(x.dtype))


LARGE_WINDOWS = [
    Pool((12, 11), (12, 11), 8),
    Pool((19, 17), (19, 17), 3),
    Pool((23, 23), 23, 1, batch=3),
    Pool((20, 21), (7, 9), 4, stride=(5, 6), padding=((9, 3), (2, 4)), dilation=(1, 2)),
    Pool((4, 5, 6), (4, 4, 5), 4, rounding="ceil", stride=2),
]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("pool", "dtype"),
    [(pool, "float32") for pool in LARGE_WINDOWS]
    + [(LARGE_WINDOWS[0], dtype) for dtype in ("bfloat16", "float16", "float64")],
    ids=str,
)
def test_threads_share_a_large_window(pool, dtype):
    with running("pool_shared_windows", "max_pool", "avg_pool"):
        pool.check_max("native", dtype)
        pool.check_avg("native", dtype, count_include_pad=False)


@pytest.mark.parametrize("values", [[-np.inf], [0, 1], [-np.inf, 0, np.inf] * 20 + [np.nan]])
def test_ties_and_nan_in_a_shared_window(values):
    with running("pool_shared_windows", "max_pool", "adaptive_max_pool", "adaptive_avg_pool"):
        LARGE_WINDOWS[3].check_max("native", values=values)
        Adaptive((17, 20), (2, 3), 4).check_max("native", values=values)
        Adaptive((17, 20), (2, 3), 4).check_avg("native")


def test_a_global_average_repeats_bit_for_bit():
    x = np.random.default_rng(0).standard_normal((2, 40, 40, 8), np.float32)
    pool = jax.jit(partial(jg.avg_pool, window=40, implementation="native"))
    with running("pool_shared_windows", "avg_pool"), next(iter(run_modes("native").values())):
        first, second = (jax.block_until_ready(pool(x)) for _ in range(2))
    assert_same_bits(first, second)
    np.testing.assert_allclose(first, np.float64(x).mean((1, 2), keepdims=True), atol=1e-7)
