"""Each convolution kernel on both sides of its tile edges, on every instruction set."""

from dataclasses import replace

import pytest
from support.backends import on_gpu, whatever_the_vector_width
from support.cases import ConvTranspose, dense, depthwise, grouped
from support.inputs import FLOATS

# On a GPU these are the larger cases, which the emulator is too slow for.
pytestmark = pytest.mark.gpu

# One below, at and one above each vector and panel width.
LANES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 129]
BLOCKS = [63, 65, 127, 129, 255, 257, 511, 513, 1025]
PIXELS = [*range(1, 18), 23, 24, 25, 27, 28, 29, 47, 49]

# The first of each list is also run in every float type; the last is of medium size.
CASES = {
    "dense": [
        dense((9, 10), (3, 2), 37, 70, stride=(2, 1), padding=(1, (0, 2))),
        *(dense((5, 4), channels=17 + n, filters=n, padding=1) for n in LANES[8:]),
        *(dense((n,), padding=1, batch=1) for n in PIXELS[1:]),
        *(dense((7,), 2, channels=n) for n in BLOCKS),
        *(dense((7,), 2, filters=n) for n in BLOCKS[2:]),
        *(dense((17, 14), k, stride=s, padding=1) for k in (2, 3, 5) for s in (2, (3, 4), (7, 1))),
        dense((16, 17), stride=(2, 3), dilation=(2, 3), padding=2),
        dense((16, 17), stride=(4, 6), dilation=(6, 4), padding=5),
        dense((300,), dilation=100, padding=100),
        dense((4, 5), stride=(1000, 1), padding=(2000, 30)),
        dense((5,), stride=2**39, dilation=2**38, padding=2**39),
        dense((1100,), 1024, stride=16, batch=1),
        dense((5, 6, 7), (2, 3, 2), stride=(2, 1, 2), padding=1, dilation=(1, 2, 1)),
        grouped((7, 6), 3, 20, 17, stride=2, padding=1),
        dense((3, 3), padding=1, batch=301),
        dense((90, 95), channels=16, filters=16, padding=1, batch=3),
        dense((29, 31), channels=72, filters=136, padding=1, batch=3),
    ],
    "pointwise": [
        dense((9, 11), 1, 70, 37),
        *(dense((13,), 1, 17 + n, n) for n in LANES[::2]),
        *(dense((n,), 1, batch=1) for n in PIXELS[::2]),
        *(dense((29,), 1, n, n + 2) for n in BLOCKS),
        dense((3, 4, 5), 1),
        # Thin on either side, so that dw reads x and dy in place, and they may change places.
        *(dense((19, 21), 1, i, o) for i, o in [(16, 96), (96, 24), (40, 100)]),
        dense((57, 55), 1, 24, 144, batch=5),
    ],
    "few_channels": [
        dense((15, 17), (5, 7), 3, 35, stride=2, padding=(2, 3)),
        *(dense((6, 7), 3, 1 + n % 3, n, padding=1) for n in LANES[3::2]),
        *(dense((3, n), 3, 2, padding=1, batch=1) for n in PIXELS[::2]),
        *(dense((33, 35), k, 3, stride=s) for k, s in [(16, 16), (8, 4), (4, 5), (11, 1)]),
        dense((9, 12), 3, 3, padding=((-1, 4), (5, -2))),
        dense((5, 6, 7), 3, 1, padding=1),
        dense((700,), 81, 1, stride=4, padding=40),
        dense((97, 101), 7, 3, 64, stride=2, padding=3, batch=3),
    ],
    "narrow_groups": [
        grouped((9, 8), 13, 2, 2, stride=(2, 1), padding=1),
        *(grouped((5, 6), n, 2, 2, padding=1) for n in (2, 3, 4, 5, 7, 8, 9, 17, 33)),
        *(grouped((n,), 9, 4, 4, padding=1, batch=1) for n in PIXELS[::2]),
        *(grouped((7, 6), 5, i, o, padding=1) for i, o in [(2, 1), (3, 2)]),
        grouped((9, 9), 6, 2, 2, window=1),
        grouped((6, 17), 7, 2, 2, window=5, padding=2),
        grouped((5, 6, 7), 5, 2, 2, stride=(1, 2, 3), padding=2, dilation=(2, 1, 2)),
        grouped((41, 43), 32, 4, 4, padding=1),
    ],
    "depthwise": [
        depthwise((9, 17), channels=37, padding=1),
        *(depthwise((4, 9), channels=n, padding=1) for n in [*LANES[1:], 257, 513]),
        *(depthwise((3, n), padding=1, batch=1) for n in PIXELS),
        *(depthwise((4, 33), (2, k), padding=(0, k // 2)) for k in [*range(1, 12), 13, 15, 31]),
        *(depthwise((11, 31), k, stride=s, padding=k // 2) for k in (3, 5, 7) for s in (1, 2, 3)),
        depthwise((7, 10), multiplier=2, stride=(1, 2), padding=1),
        depthwise((19, 35), dilation=(3, 2), padding=(3, 2)),
        depthwise((19, 35), 5, stride=2, dilation=(2, 3), padding=((-2, 7), (9, -1))),
        depthwise((300,), dilation=100, padding=100),
        depthwise((4, 5), stride=(1, 1000), padding=(30, 2000)),
        depthwise((5,), stride=2**39, dilation=2**38, padding=2**39),
        depthwise((3000,), 31, padding=15),
        depthwise((5, 6, 15), stride=(2, 1, 1), padding=1),
        depthwise((31, 60), 7, padding=3, batch=1),
        depthwise((2, 2), 7, padding=3, batch=130),
        depthwise((57, 59), channels=72, padding=1, batch=3),
    ],
}

# The kernel that these get depends on the vector width or on the pass.
BORDERLINE = [
    dense((6, 7), 3, 3, 2, padding=1),
    *(grouped((7, 6), 5, i, o, padding=1) for i, o in [(9, 2), (40, 1)]),
    *(depthwise((7, 10), multiplier=m, stride=(1, 2), padding=1) for m in (3, 8, 17)),
    *(grouped((7, 6), 5, i, o, padding=1) for i, o in [(3, 3), (2, 9), (5, 7), (8, 8), (16, 16)]),
    *(dense((7, 8), 3, n, 5, stride=2, padding=1) for n in (4, 5, 6, 7, 8, 9)),
    dense((12, 13), 3, 3, dilation=(2, 3), padding=2),
    # On some instruction set, each of these groups fills a vector.
    *(grouped((5, 29), 3, n, n, window=(2, 5), padding=2) for n in (4, 8, 16)),
    dense((9, 8), 1, 3, 20),
    # With few result channels, these run as their mirror images.
    *(dense((5, 4), channels=17 + n, filters=n, padding=1) for n in LANES[:8]),
    *(dense((13, 14), k, 37, n, padding=p) for k, n, p in [(3, 1, 1), (5, 2, 0), (3, 3, 4)]),
    dense((4, 15, 16), (2, 3, 3), 21, 2, padding=(0, (2, 1), (0, 3)), dilation=(1, 2, 1)),
    dense((9, 8), 1, stride=2),
    dense((9, 8), 1, padding=((1, -2), (-1, 3))),
    grouped((9, 8), 3, 20, 24, window=1),
    # Tasks share out the panels of groups that are staged together, and no tap reaches most of dx.
    grouped((30, 30), 3, 150, 20, window=(1, 4), stride=(5, 2), batch=1),
]

# Long enough rows, and few enough channels, to put the width in the lanes on any instruction set.
ALONG_WIDTH = [
    dense((9, 70), 3, 3, 2, padding=1),
    *(dense((n,), 5, 1, 1, padding=2, batch=1) for n in (15, 16, 17, 31, 33, 127, 129, 9001)),
    *(dense((7, 43), 3, c, k, padding=1) for c in (1, 2, 3, 4) for k in (1, 2)),
    *(dense((11, 130), (k, k), 2, 1, stride=s, padding=1) for k in (1, 2, 5) for s in (2, 3, 4)),
    dense((10, 90), 3, 1, 2, stride=(3, 1), dilation=(2, 7), padding=((-1, 4), (9, -2))),
    dense((4, 5, 40), 3, 1, 1, padding=1),
    dense((6, 5), 1, 2, 2, batch=7),
    dense((5000,), 1200, 1, 1, batch=1),
    dense((150, 170), 9, 1, 1, padding=4, batch=1),
    depthwise((2211,), channels=2, padding=1, batch=5),
]
# These need wider vectors.
MANY_FILTERS = [
    *(dense((5, 70), 3, 2, k, padding=1) for k in (3, 4, 5, 7, 11)),
    *(depthwise((5, 70), channels=c, multiplier=m, padding=1) for c, m in [(3, 1), (4, 2), (2, 3)]),
    depthwise((9, 70), channels=6, multiplier=9, stride=3),
    grouped((5, 70), 2, 2, 2, padding=1),
]

# The weight gradient takes the pixels of one step along the width as one, but not in the last four.
WIDE_STEPS = [
    dense((1280,), 512, 1, 35, stride=256, padding=256),
    dense((640,), 128, 1, stride=64, padding=((-64, 37),)),
    dense((5, 192), (2, 64), 1, stride=(2, 64), padding=((1, 0), (0, -5))),
    dense((7, 48), (3, 32), 4, stride=(1, 16), padding=(1, 16), dilation=(2, 1)),
    dense((6, 10), 2, 96, stride=2),
    dense((640,), 64, 1, 128, stride=64),
    dense((650,), 128, 1, stride=64),
    dense((640,), 130, 1, stride=64),
    dense((640,), 128, 1, stride=64, padding=32),
    dense((640,), 128, 1, stride=64, dilation=2),
]


def forward(kernel):
    is_dense_on_cuda = kernel in ("pointwise", "few_channels")
    return f"conv_forward/{'dense' if on_gpu() and is_dense_on_cuda else kernel}"


@pytest.mark.parametrize(
    ("kernel", "case"), [(kernel, case) for kernel in CASES for case in CASES[kernel]], ids=str
)
def test_tile_edges(kernel, case):
    with whatever_the_vector_width(kernel):
        assert forward(kernel) in case.check("native")


@pytest.mark.parametrize(
    "case",
    [case for cases in [*CASES.values(), BORDERLINE] for case in [*cases[:-12:5], *cases[-12:]]],
    ids=str,
)
def test_channels_first(case):
    replace(case, first=True).check("native")


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("kernel", CASES)
def test_channels_first_transposed_in_every_float_type(kernel, dtype):
    ConvTranspose(**vars(CASES[kernel][0]) | {"first": True}).check("native", dtype)


@pytest.mark.parametrize("case", BORDERLINE, ids=str)
def test_shapes_between_kernels(case):
    case.check("native")


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("case", [*ALONG_WIDTH, *MANY_FILTERS], ids=str)
def test_the_width_in_the_lanes(case, first):
    replace(case, first=first).check("native")
    if case in ALONG_WIDTH:
        assert {plan.kernel for plan in case.cpu_plans()} == {"along_width"}


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("first", [False, True])
def test_the_width_in_the_lanes_in_every_float_type(first, dtype):
    for case in (ALONG_WIDTH[0], dense((6, 80), 3, 2, 1, stride=2, padding=1)):
        replace(case, first=first).check("native", dtype)
        ConvTranspose(**vars(case) | {"first": first}).check("native", dtype)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("case", WIDE_STEPS, ids=str)
def test_steps_of_whole_cache_lines(case, first):
    replace(case, first=first).check("native")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kernel", CASES)
def test_every_float_type_sums_exactly_and_rounds_once(kernel, dtype):
    for case in (CASES[kernel][0], CASES[kernel][-1]):
        with whatever_the_vector_width(kernel):
            assert forward(kernel) in case.check("native", dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_depthwise_rows_round_half_types_once(dtype):
    case = depthwise((9, 21), channels=6, padding=1)
    for runs in (case.check("native", dtype), ConvTranspose(**vars(case)).check("native", dtype)):
        assert on_gpu() or "conv_input_grad/depthwise_rows" in runs


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_sums_over_several_channel_blocks_round_once(dtype):
    dense((9,), channels=1100, filters=530, padding=1).check("native", dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kernel", CASES)
def test_transposed_kernels_add_the_bias_before_rounding(kernel, dtype):
    ConvTranspose(**vars(CASES[kernel][0])).check("native", dtype)
