"""The CUDA kernels on both sides of their tile edges, on a GPU or else emulated.

The emulator runs each case three times: in order, reversed, and as if the arrays were huge, which
means 64-bit indices and split launches. It is slow, so the shapes are small.
"""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops import test_conv, test_pool
from support.backends import cuda_kernels, on_gpu, run_modes, using_emulator_settings
from support.cases import (
    SPECIAL_VALUES,
    Adaptive,
    Conv,
    ConvTranspose,
    Pad,
    Patches,
    Pool,
    dense,
    depthwise,
    grouped,
    random_conv,
    random_geometry,
    random_pool,
    with_gradients,
)
from support.compare import assert_equal
from support.inputs import FLOATS, arrays
from support.runs import calls_per_pass, run_counting, run_python

import jax_gradops as jg
from jax_gradops._ops.conv import together

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

# Packs hold 2, 4 or 8 elements, and warps 32.
CHANNELS = [1, 2, 4, 7, 8, 31, 32, 33]
SLICED_DENSE = dense((20, 20), 2, 8, 8, padding=1, batch=1)
SLICED_DEPTHWISE = depthwise((13, 15), channels=8, padding=1)
SLICED_LINE = depthwise((600,), channels=8, padding=1, first=True)
# The first of each list takes packs where there are any, and the second cannot.
CONVS = {
    "dense": [
        dense((5, 6), (3, 2), 8, 16, stride=(2, 1), padding=(1, (0, 2))),
        dense((5, 6), (3, 2), 5, 7, stride=(2, 1), padding=(1, (0, 2))),
        # A tile has 128 rows, 64 columns and 16 terms, which each pass takes from other axes.
        *(dense((n,), 1, 4, 4, batch=1) for n in (1, 15, 16, 17, 127, 128, 129)),
        *(dense((5,), 1, n, 4) for n in (15, 16, 17, 63, 64, 65, 68, 127, 128, 129, 132)),
        *(dense((5,), 1, 4, n) for n in (1, 15, 17, 63, 64, 65, 68)),
        *(dense((n,), 1, 3, 5, batch=1) for n in (255, 256, 257, 385)),
        dense((67,), 3, 44, 68, padding=1),
        *(dense((7, 8), k, 3, 4, stride=s, padding=1) for k in (2, 5) for s in (2, (3, 1))),
        dense((259,), 3, 4, 4, stride=2, batch=1),
        dense((9, 10), 3, 4, 4, stride=(2, 3), dilation=(2, 3), padding=2),
        dense((25,), 4, 4, 4, stride=4, dilation=6, padding=5),
        dense((9, 8), 1, 4, 4, padding=((1, -2), (-1, 3))),
        dense((5,), 3, 4, 4, stride=2**39, dilation=2**38, padding=2**39),
        dense((3, 4, 5), (2, 3, 2), 3, 4, stride=(2, 1, 2), padding=1, dilation=(1, 2, 1)),
        grouped((6,), 2, 16, 16, stride=2, padding=1),
        grouped((6,), 3, 17, 19, window=2),
        SLICED_DENSE,
    ],
    "depthwise": [
        depthwise((5, 9), channels=16, stride=(2, 1), padding=1),
        depthwise((5, 9), channels=5, stride=(1, 2), padding=1),
        *(depthwise((3, 5), channels=n, padding=1) for n in CHANNELS[1:]),
        # Strips have 4 results, and the weight gradient's stretches 63.
        *(depthwise((2, n), (1, 3), 4, padding=(0, 1)) for n in (1, 3, 4, 5, 8, 9, 63, 64, 127)),
        # Its runs have 3 or 7 taps.
        *(depthwise((2, 19), (2, k), 4, padding=(0, k // 2)) for k in (1, 2, 4, 6, 7, 8, 14, 15)),
        *(depthwise((23,), k, 4, stride=s, padding=2) for k in (3, 6, 7, 15) for s in (2, 3)),
        *(depthwise((5, 6), channels=4, multiplier=m, stride=(1, 2)) for m in (2, 17)),
        depthwise((9, 27), channels=4, dilation=(3, 2), padding=(3, 2)),
        depthwise((9, 35), 5, 4, stride=2, dilation=(2, 3), padding=((-2, 7), (9, -1))),
        depthwise((41,), 4, 4, stride=4, dilation=6, padding=5),
        depthwise((150,), channels=4, dilation=100, padding=100),
        depthwise((4, 5), channels=4, stride=(1, 1000), padding=(3, 2000)),
        depthwise((5,), channels=4, stride=2**39, dilation=2**38, padding=2**39),
        depthwise((3, 4, 6), channels=4, stride=(2, 1, 1), padding=1),
        depthwise((2, 2), 7, 4, padding=3, batch=30),
        SLICED_DEPTHWISE,
    ],
    "narrow_groups": [
        grouped((5, 6), 4, 4, 4, stride=(2, 1), padding=1),
        grouped((5, 6), 5, 3, 2, stride=(1, 2), padding=1),
        *(grouped((9,), 2, i, o, padding=1) for i, o in [(2, 1), (15, 15), (40, 1)]),
        grouped((70,), 3, 2, 2, window=8, dilation=2),
        grouped((3, 4, 5), 3, 2, 2, stride=(1, 2, 3), padding=2, dilation=(2, 1, 2)),
    ],
}


@pytest.mark.parametrize(
    ("kernel", "case"), [(kernel, case) for kernel in CONVS for case in CONVS[kernel]], ids=str
)
def test_convolution_tile_edges(kernel, case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(together, "gradients", lambda *_: None)  # It has tests of its own.
        assert {f"conv_forward/{kernel}", f"conv_weight_grad/{kernel}"} <= case.check("native")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kernel", CONVS)
def test_convolutions_in_every_float_type(kernel, dtype):
    for case in CONVS[kernel][:2]:
        assert f"conv_input_grad/{kernel}" in ConvTranspose(**vars(case)).check("native", dtype)


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("case", [SLICED_DENSE, SLICED_DEPTHWISE, SLICED_LINE], ids=str)
def test_sliced_sums_round_once(case, dtype):
    case.check("native", dtype)


def test_each_pass_picks_its_own_kernel():
    kernels = grouped((6,), 2, 16, 3).check("native")
    assert {"conv_forward/narrow_groups", "conv_input_grad/dense"} <= kernels


@pytest.mark.parametrize("case", test_conv.DEGENERATE, ids=str)
def test_convolutions_with_nothing_to_sum(case):
    case.check("native")


@pytest.mark.parametrize("seed", range(12))
def test_random_geometry(seed):
    random_conv(seed).check("native")
    random_pool(seed).check_max("native")
    random_pool(seed).check_avg("native", **test_pool.RULES[seed % 4])
    Patches(**random_geometry(np.random.default_rng(seed)), channels=1 + seed).check("native")


POOLS = [
    Pool((7, 6), 3, 8, stride=2, padding=1, rounding="ceil"),
    Pool((7, 6), (2, 3), 5, stride=(2, 1), padding=1, dilation=(2, 1), rounding="round"),
    # A block has 256 threads.
    *(Pool((n,), 1, 1, batch=1) for n in (255, 256, 257)),
    *(Pool((7, 8), k, 4, stride=s) for k, s in [(2, 2), (2, 3), (5, 1), (7, 7)]),
    # Winners take one byte up to 255 taps, and averages are summed in blocks of 1024.
    *(Pool((17, 19), window, 4, stride=2, batch=1) for window in [(15, 17), (16, 16)]),
    *(Pool((n + 1,), n, 4, batch=1) for n in (1024, 1025)),
    Pool((150,), 3, 4, padding=100, dilation=100),
    Pool((4, 5), 3, 4, stride=(1000, 1), padding=(2000, 3)),
    Pool((5,), 3, 4, stride=2**39, padding=2**39, dilation=2**38),
    Pool((3, 4, 5), 2, 4, stride=2, rounding="ceil"),
    *test_pool.DEGENERATE,
]
# A warp unpools 32 pixels of 32 channels, and looks through up to 256 segments of 8 or more.
ADAPTIVE = [
    Adaptive((9, 8), (4, 5), 8),
    Adaptive((5, 7), (3, 9), 5),
    *(Adaptive((7,), (3,), n) for n in (31, 32, 33, 65)),
    *(Adaptive((n,), (m,), 2) for n, m in [(1, 9), (31, 15), (32, 16), (33, 17), (300, 1)]),
    *(Adaptive((n,), (m,), 1, batch=1) for n, m in [(400, 256), (400, 265), (70, 2057)]),
    Adaptive((5, 3, 7), (2, 4, 3), 4),
    Adaptive((0, 4), (2, 2), 3),
    Adaptive((5, 4), (0, 2), 3),
    Adaptive((5,), (2,), 0),
]
PATCHES = [
    Patches((5, 6), (2, 3), 8, stride=(1, 2), padding=1),
    Patches((5, 6), (3, 2), 3, stride=(2, 1), padding=((2, -1), 0), dilation=(1, 2)),
    Patches((3, 4, 5), 2, 4, stride=(1, 3, 2), padding=1),
    Patches((5,), 3, 4, stride=2**39, padding=2**39, dilation=2**38),
    Patches((0, 4), 2, 3, padding=2),
    Patches((2, 4), 3, 3),
    Patches((4,), 2, 3, padding=((-6, 5),)),
]
SLICED_PAD = Pad((40, 8), ((30, 30), (64, 56)))
PADS = [
    Pad((3, 5, 8), ((0, 0), (2, -1), (0, 0))),
    Pad((3, 5), ((1, 0), (2, 3))),
    # Packs must not straddle the border.
    *(Pad((3, 8), ((1, 0), widths)) for widths in [(4, 4), (2, 2), (4, 1), (-4, 8)]),
    *(Pad((1,), ((n, 0),)) for n in (31, 32, 255, 256, 8190, 8191)),
    Pad((2, 3, 2, 3, 2), ((1, 0), (0, 0), (-1, 2), (1, 1), (0, 1))),
    Pad((5,), ((-(2**40) + 9, 2**40),)),
    Pad((), ()),
    Pad((0, 2), ((1, 2), (0, 1))),
    Pad((3, 2), ((-1, -2), (0, 1))),
    Pad((2, 3), ((-3, 4), (5, -4))),
    SLICED_PAD,
]


def in_types(cases):
    """The first two, one with packs and one without, in every float type; the rest in float32."""
    pairs = [(case, dtype) for case in cases[:2] for dtype in FLOATS]
    pairs += [(case, "float32") for case in cases[2:]]
    return pytest.mark.parametrize(("case", "dtype"), pairs, ids=str)


@in_types(POOLS)
def test_pool_edges(case, dtype):
    case.check_max("native", dtype)
    case.check_avg("native", dtype, count_include_pad=case.channels % 2 == 0)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round"])
@pytest.mark.parametrize("rule", test_pool.RULES[:3], ids=str)
def test_divisors_under_each_rounding(rule, rounding):
    Pool((8, 9), 3, 4, stride=(2, 3), padding=1, rounding=rounding).check_avg("native", **rule)


@pytest.mark.parametrize(("dtype", "channels"), [("float32", 5), ("float32", 8), ("bfloat16", 8)])
def test_ties_nan_and_infinity(dtype, channels):
    pool = Pool((9, 8), (3, 2), channels, stride=(2, 1), padding=1)
    pool.check_max("native", dtype, SPECIAL_VALUES)
    Adaptive((9, 5), (4, 3), channels).check_max("native", dtype, SPECIAL_VALUES)


@in_types(ADAPTIVE)
def test_adaptive_pools_and_unpooling(case, dtype):
    # The maximum's indices are in order, whereas those of check_unpool are scattered.
    case.check_max("native", dtype)
    case.check_avg("native", dtype)
    case.check_unpool("native", dtype)


@in_types(PATCHES)
def test_patch_edges(case, dtype):
    case.check("native", dtype)


@in_types(PADS)
def test_pad_edges(case, dtype):
    case.check("native", dtype)


WITH_WORKSPACE = {
    "dense": SLICED_DENSE.check,
    "depthwise": SLICED_DEPTHWISE.check,
    "line": SLICED_LINE.check,
    "unpool": ADAPTIVE[0].check_unpool,
    "border": SLICED_PAD.check,
}
RESIZES = {
    "none": lambda wanted: 0,
    "one byte": lambda wanted: 1,
    "a byte short": lambda wanted: wanted - 1,
    "surplus": lambda wanted: 3 * wanted + 5,
}


@pytest.mark.parametrize("size", RESIZES)
@pytest.mark.parametrize("name", WITH_WORKSPACE)
def test_any_workspace_gives_right_answers(name, size):
    requests = []

    def resize(wanted):
        requests.append(wanted)
        return RESIZES[size](wanted)

    with cuda_kernels(resize):
        WITH_WORKSPACE[name]("native")
    assert min(requests) > 0


@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "place"), [("float32", 0), ("bfloat16", 1)])
def test_every_kernel_once(dtype, place):
    """With packs and without, and with every kind of workspace."""
    for kernel, cases in CONVS.items():
        assert f"conv_forward/{kernel}" in cases[place].check("native", dtype)
    assert "conv_forward/empty" in Conv((5,), 3, 0, filters=4).check("native", dtype)
    depthwise((2, 9), (1, 7), 8 - place, padding=(0, 3)).check("native", dtype)
    for check in (
        *(POOLS[place].check_max, POOLS[place].check_avg),
        *(ADAPTIVE[place].check_max, ADAPTIVE[place].check_avg),
        *(PATCHES[place].check, PADS[place].check, *WITH_WORKSPACE.values()),
    ):
        check("native", dtype)


def block(x, w, implementation="native"):
    y = jg.depthwise_conv(x, w, padding="SAME", implementation=implementation)
    return jg.max_pool(y, 2, implementation=implementation)


def test_real_values_give_the_same_bits_in_any_order():
    rng = np.random.default_rng(0)
    for case, calls in ((SLICED_DENSE, 4), (SLICED_DEPTHWISE, 2), (SLICED_LINE, 2)):
        inputs = [rng.standard_normal(shape, np.float32) for shape in case.shapes]
        function, results = jax.jit(case.passes("native")), []
        # The other settings of the emulator change the plan, and so the order of the sums.
        for order in [False] if on_gpu() else [False, True]:
            with contextlib.nullcontext() if on_gpu() else using_emulator_settings(reversed=order):
                results += [run_counting(function, *inputs) for _ in range(2)]
        for result, runs in results:
            assert len(runs) == calls
            assert_equal(result, results[0][0])


def test_the_average_of_a_million_equal_terms():
    x = np.full((1, 1000, 1000, 1), 0.1, np.float32)
    got, runs = run_counting(partial(jg.avg_pool, window=1000, implementation="native"), x)
    assert len(runs) == 1
    np.testing.assert_allclose(got, 0.1, rtol=1e-6)


def test_the_last_example_of_a_huge_batch():
    # On a GPU the arrays pass 2**31 elements; the emulator makes believe.
    x, w = arrays((1, 16, 16, 16), (3, 3, 16, 1), dtype="bfloat16")
    batch = 2**31 // x.size + 1 if on_gpu() else 3

    def last(batch, x, w):
        padded = jg.pad(x, [(batch - 1, 0), (0, 0), (0, 0), (0, 0)], implementation="native")
        y, backward = jax.vjp(block, padded, w)
        dx, dw = backward(jnp.ones_like(y))
        return y[-1], dx[-1], dw

    want = jax.jit(partial(last, 1))(x, w)
    assert all(np.asarray(a).any() for a in jax.block_until_ready(want))
    with list(run_modes("native").values())[-1]:
        got, runs = run_counting(jax.jit(partial(last, batch)), x, w)
    # The emulator's lowered limits leave the gradients to a kernel each.
    assert {"pad", "conv_forward", "max_pool_scatter"} < set(calls_per_pass(runs))
    assert_equal(got, want)


def replay():
    shapes = (2, 12, 12, 8), (3, 3, 8, 1), (2, 6, 6, 8)
    function, calls = jax.jit(with_gradients(block)), 0
    for seed in range(4):
        inputs = arrays(*shapes, seed=seed)
        with jax.default_device(jax.devices("cpu")[0]):
            want = jax.jit(with_gradients(partial(block, implementation="xla")))(*inputs)
        got, runs = run_counting(function, *inputs)
        assert_equal(got, want)
        calls += len(runs)
    assert calls >= 4


def test_with_command_buffers():
    """The other tests turn them off, to count calls."""
    code = f"import {__name__} as tests\nwith tests.cuda_kernels(): tests.replay()"
    flags = "--xla_gpu_enable_command_buffer=FUSION,CUSTOM_CALL --xla_gpu_graph_min_graph_size=1"
    result = run_python("-c", code, XLA_FLAGS=flags)
    assert result.returncode == 0, result.stderr


def test_the_default_mixes_our_kernels_with_xla():
    def network(implementation, x, pointwise, bias, w):
        y = jg.conv(x, pointwise, bias, precision="highest", implementation=implementation)
        return block(y, w, implementation)

    inputs = arrays((2, 6, 6, 3), (1, 1, 3, 8), (8,), (5, 5, 8, 1), (2, 3, 3, 8))
    got, runs = run_counting(jax.jit(with_gradients(partial(network, None))), *inputs)
    assert {key.split("/")[1] for key in runs} == {"depthwise_stencil", "pool_stencil"}
    with jax.default_device(jax.devices("cpu")[0]):
        assert_equal(got, jax.jit(with_gradients(partial(network, "xla")))(*inputs))
