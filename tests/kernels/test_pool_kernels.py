"""The pooling kernels on both sides of their tile edges, on every instruction set."""

import numpy as np
import pytest
from support.backends import emulating, on_gpu
from support.cases import Adaptive, Pool
from support.inputs import FLOATS
from support.runs import run_counting

import jax_gradops as jg

# On a GPU these are the larger cases, which the emulator is too slow for.
pytestmark = pytest.mark.gpu

CHANNELS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 513]
MEDIUM = Pool((57, 59), 3, 72, stride=2, padding=1, batch=3, rounding="ceil")
# Winners take one byte up to 255 taps.
MANY_TAPS = [Pool((19, 20), window, 19, stride=2) for window in [(15, 17), (16, 16), (19, 19)]]
# Channels-first pools arrive like these, and have their images put into the lanes.
PLANES = [
    Pool((57, 59), 3, 1, stride=2, padding=1, batch=37, rounding="ceil"),
    Pool((19, 20), 16, 1, stride=2, batch=9),
    *(Pool((5, 6), 3, 1, stride=(2, 1), padding=1, batch=n) for n in CHANNELS[1::3]),
    Pool((130, 140), 3, 1, stride=(1, 3), padding=((-2, 9), (8, -1)), dilation=2, batch=3),
    Pool((9001,), 4, 1, stride=3, batch=3),
    # Averages of whole planes.
    Pool((7, 7), 7, 1, batch=37),
    Pool((3, 2), (3, 2), 1, stride=3, padding=(0, (0, 2)), batch=9),
    # These have neighbours along the width in the lanes instead.
    *(Pool((35, n), 2, 1, stride=2, batch=3, rounding="ceil") for n in (16, 33, 47, 64, 69)),
    *(Pool((9, 75), 3, 1, stride=s, padding=1, batch=1) for s in (1, 2)),
    Pool((4, 34, 36), (2, 3, 1), 1, stride=2, padding=(1, 1, (-1, 0))),
    Pool((12, 33, 34), 2, 1, stride=2, rounding="ceil", batch=5),
    Pool((4, 5), 3, 1, stride=(1000, 1), padding=(2000, 30), batch=9),
]
CASES = [
    *PLANES,
    # Whole images of a few channels.
    *(Pool((9, 8 + n), (9, 8 + n), n, batch=3) for n in (2, 3, 4, 7)),
    Pool((70, 50), (70, 50), 3),
    *(Pool((5, 6), 3, channels, stride=(2, 1), padding=1) for channels in CHANNELS),
    *(Pool((3, width), 2, 19, padding=1, batch=1) for width in (1, 2, 3, 4, 7, 8, 9, 17)),
    *(Pool((13, 14), k, 19, stride=s) for k, s in [(1, 1), (2, 2), (2, 3), (5, 1), (13, 13)]),
    *MANY_TAPS,
    Pool((300,), 3, 19, padding=100, dilation=100),
    Pool((4, 5), 3, 19, stride=(1000, 1), padding=(2000, 30)),
    Pool((5,), 3, 19, stride=2**39, padding=2**39, dilation=2**38),
    Pool((9001,), 4, 1, stride=3),
    Pool((12, 13, 14), 2, 32, stride=2, rounding="ceil"),
    *(Pool((6, 23), (2, 3), n, padding=(1, (2, 1)), dilation=(1, 2)) for n in (2, 6, 17, 58)),
    Pool((2, 2), 2, 5, batch=700),
    MEDIUM,
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_tile_edges(case):
    case.check_max("native")
    case.check_avg("native", count_include_pad=case.channels % 2 == 0)


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize(
    "case",
    [MEDIUM, MANY_TAPS[1], *PLANES[:2], PLANES[-4], Pool((20, 20), 9, 37, padding=4)],
    ids=str,
)
def test_every_float_type_sums_exactly_and_rounds_once(case, dtype):
    case.check_max("native", dtype)
    case.check_avg("native", dtype)


@pytest.mark.parametrize("case", MANY_TAPS[:2], ids=str)
def test_xla_encodes_winners_of_large_windows_alike(case):
    case.check_max("xla")


def kernels_of(check):
    """The CPU's kernels that a check runs. Elsewhere, it only runs."""
    _, runs = run_counting(lambda: check() and None)
    return None if on_gpu() or emulating() else {key.split("/")[1] for key in runs}


SEPARABLE = [
    *(Pool((40, 43), 17, channels, padding=8) for channels in (1, 3, 19, 37)),
    Pool((150, 170), (9, 31), 1, padding=(2, (30, 0)), batch=1),
    Pool((50, 53), 15, 3, stride=2, padding=((-3, 4), (7, -2)), rounding="ceil"),
    Pool((50, 53), 11, 2, dilation=(2, 3), padding=9),
    Pool((20, 20), 13, 1, padding=6, batch=40),
    Pool((12, 13, 14), 7, 2, padding=3),
    Pool((30000,), 300, 1, padding=299, batch=1),
    Pool((20, 30), 15, 3, padding=18),
]


@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, "float32") for case in SEPARABLE), *((SEPARABLE[1], dtype) for dtype in FLOATS[1:])],
    ids=str,
)
def test_large_windows_go_one_axis_at_a_time(case, dtype):
    def check():
        case.check_max("native", dtype)
        case.check_max("native", dtype, values=[-np.inf] * 200 + [0, 1])
        case.check_max("native", dtype, values=[0, 1, np.inf, -np.inf] * 60 + [np.nan])
        case.check_avg("native", dtype, count_include_pad=False, divisor=8)
        case.check_avg("native", dtype, count_include_pad=case.channels == 1)

    assert kernels_of(check) in (None, {"pool_separable"})


def test_a_moving_average_neither_drifts_nor_spreads_an_outlier():
    x = np.full((1, 200_000, 1), 0.1, np.float32)
    x[0, [1000, 5000, 9000], 0] = 1e30, np.nan, np.inf
    y = np.asarray(jg.avg_pool(x, 1001, stride=1, implementation="native")).ravel()
    reached = np.convolve(x.ravel() != x[0, 0, 0], np.ones(1001), "valid") > 0
    assert len(set(y[~reached])) == 1
    np.testing.assert_allclose(y[~reached], 0.1, rtol=1e-6)
    assert not (y[reached] < 1e26).any()


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        (Pool((70000,), 100, 1, stride=100, batch=1), "pool_runs"),
        (Pool((70, 75), 32, 3, stride=32, padding=5, rounding="ceil"), "pool_runs"),
        (Pool((9, 9000), (2, 20), 2, stride=(3, 25), padding=((1, 0), (-7, 30))), "pool_runs"),
        (Adaptive((70001,), (33,), 1, batch=1), "pool_runs"),
        (Adaptive((7, 500), (3, 7), 3), "pool_runs"),
        (Adaptive((300, 301), (1, 1), 3), "pool_images"),
        (Adaptive((500, 301), (1, 1), 1), "pool_images"),
    ],
    ids=str,
)
def test_wide_averages_of_few_channels(case, kernel):
    served = kernels_of(lambda: case.check_avg("native"))
    assert served is None or kernel in served


ADAPTIVE_MEDIUM = Adaptive((57, 59), (13, 29), 72, batch=3)
ADAPTIVE = [
    *(Adaptive((5, 7), (3, 2), channels) for channels in CHANNELS),
    *(Adaptive((n,), (m,), 19) for n, m in [(1, 1), (1, 9), (3, 8), (9, 9), (300, 1), (9001, 7)]),
    Adaptive((14, 14), (1, 1), 130),
    Adaptive((5, 3, 7), (2, 4, 3), 19),
    Adaptive((2, 2), (1, 3), 5, batch=700),
    Adaptive((57, 59), (13, 29), 1, batch=37),
    Adaptive((3, 7), (90, 80), 1, batch=9),
    Adaptive((7, 7), (1, 1), 1, batch=3001),
    ADAPTIVE_MEDIUM,
]


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        *((case, "float32") for case in ADAPTIVE),
        *((case, dtype) for dtype in FLOATS[1:] for case in [*ADAPTIVE[7:19:4], *ADAPTIVE[-2:]]),
    ],
    ids=str,
)
def test_adaptive_pools_and_unpooling(case, dtype):
    case.check_max("native", dtype)
    case.check_avg("native", dtype)
    case.check_unpool("native", dtype)
