"""Each kernel of the CPU's convolution, forced, in every pass that it serves."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from support import reference
from support.backends import forcing_conv_kernel, run_modes
from support.cases import dense, depthwise, grouped
from support.compare import WINOGRAD_ERROR, assert_equal
from support.inputs import arrays
from support.runs import run_counting

from jax_gradops import _cpu

ALL = ("conv_forward", "conv_input_grad", "conv_weight_grad")
STRIDED = {"stride": (2, 1), "padding": (1, (0, 2))}
# The passes that each kernel serves, and shapes that it can serve.
CASES = {
    "empty": (ALL[:1], [dense((4,), 2, 0, 3, padding=1)]),
    "depthwise_rows": (
        ALL,
        [
            # Flat rows, whose last unit overlaps the one before, and a row shorter than a vector.
            depthwise((15, 37), channels=5, padding=1),
            depthwise((9, 17), 5, 10, dilation=(2, 3), padding=((-1, 4), (7, -2))),
            depthwise((7, 1), 3, 3, padding=1),
            # Read in place, with each length of run and of block.
            depthwise((14, 9), 7, 45, padding=3),
            depthwise((11, 6), (4, 2), 32),
            *(depthwise((25, 11), k, 19, stride=2, padding=2) for k in (4, 5, 7)),
            depthwise((13, 12), 2, 16, stride=3, padding=3),
            depthwise((4, 9, 7), channels=6, stride=2, padding=1),
            # Cut along the width.
            depthwise((3, 1500), channels=7, padding=1, batch=1),
        ],
    ),
    "along_width": (
        ALL,
        [
            *(depthwise((5, n), channels=3, padding=1) for n in (2, 7, 8, 9, 16, 33)),
            *(depthwise((7, n), k, 5, stride=2, padding=1) for n, k in [(5, 2), (32, 3), (35, 5)]),
            depthwise((90, 131), channels=2, stride=(1, 2), padding=((-1, 2), (3, -2))),
            depthwise((9001,), 4, 3, dilation=3, padding=((9, 0),)),
            depthwise((5, 6, 19), channels=4, stride=2, padding=1),
            dense((5, 40), 3, 2, 3, padding=1),
            dense((6, 9), 3, 7, 5, **STRIDED),
            depthwise((4, 9)),
            # Groups that go through scratch, and dx with gaps or with many phases.
            grouped((7, 19), 3, 2, 5, **STRIDED),
            depthwise((7, 21), 1, 3, stride=2),
            depthwise((9, 40), 4, 3, stride=3),
            # Tiles that share their lists, and a last one in each image that cannot.
            dense((131, 150), 3, 1, 1, stride=2, padding=1),
            depthwise((3, 5000), channels=2, multiplier=2),
        ],
    ),
    "depthwise": (
        ALL,
        [
            # Channels last, these are streamed.
            depthwise((9, 17), channels=32, padding=1),
            depthwise((6, 20), channels=48),
            *(depthwise((6, 19), 4, n, stride=2, padding=1) for n in (2, 6, 19)),
            # Staged, and with a multiplier permuted.
            depthwise((9, 17), 7, 32, padding=3),
            depthwise((7, 8), 5, 19, 2, **STRIDED),
        ],
    ),
    "narrow_groups": (
        ALL,
        [
            # Rotated, broadcast where a group fills the vector, and permuted.
            grouped((7, 6), 16, 2, 2, padding=1),
            grouped((7, 6), 9, 2, 2, **STRIDED),
            *(grouped((5, 9), 3, n, n, padding=1) for n in (4, 8, 16)),
            grouped((7, 6), 5, 2, 1, padding=1),
            grouped((7, 6), 9, 3, 2, **STRIDED),
        ],
    ),
    "winograd": (
        ALL,
        [
            dense((12, 13), 3, 48, 40, padding=1, precision="default"),
            dense((9, 8), 3, 17, 19, precision="default"),
            *(
                dense(size, k, 17, 19, stride=stride, padding=padding, precision="default")
                for size, k, stride, padding in [
                    ((9, 10), 5, 1, 2),
                    ((9, 10), 4, 1, 1),
                    ((11, 12), 5, 1, 0),
                    *(((n, 21 - n), k, 2, k // 3) for n, k in [(9, 3), (10, 4), (8, 5), (12, 6)]),
                    ((9, 12), 3, (2, 1), 1),
                    ((9, 12), (4, 2), 2, ((-1, 1), 0)),
                    ((4, 7, 8), 3, 2, 1),
                    ((1, 9), 3, 2, 1),
                ]
            ),
        ],
    ),
    "scatter": (ALL[1:2], [dense((9, 8), 3, 3, 20, **STRIDED), dense((7, 6), padding=1)]),
    "pointwise": (ALL, [dense((7, 6), 1, 2, 3), grouped((7, 6), 5, 2, 2, window=1)]),
    "few_channels": (
        ALL,
        [depthwise((7, 6), 3, 3, 17, padding=1), depthwise((7, 6), 3, 5, 2, **STRIDED)],
    ),
    "dense": (
        ALL,
        [dense((7, 6), **STRIDED), dense((5, 40), 3, 2, 3), grouped((7, 6), 5, 2, 2, padding=1)],
    ),
}


def test_every_kernel_has_cases():
    assert list(CASES) == _cpu.conv_kernels()


def check(kernel, case, function):
    """Checks every result, and returns the passes that the kernel served."""
    # Winograd's method leaves integer weights to the direct one, and is not exact.
    rng, is_exact = np.random.default_rng(0), kernel != "winograd"
    inputs = arrays(*case.shapes)
    if not is_exact:
        inputs = [rng.standard_normal(shape, np.float32) for shape in case.shapes]
    with forcing_conv_kernel(kernel):
        got, runs = run_counting(function, *inputs)
    want = reference.conv(*inputs, **case.options)
    if is_exact:
        assert_equal(got, want, "float32", f"of {case}: {runs}")
    else:
        for a, b in zip(got, want, strict=True):
            assert abs(a - b).max() < WINOGRAD_ERROR * abs(b).max(), (case, runs)
    return {name for name in ALL if f"{name}/{kernel}" in runs}


@pytest.mark.parametrize("kernel", CASES)
def test_a_forced_kernel_runs_and_is_right(kernel):
    passes, cases = CASES[kernel]
    layouts = [False] if kernel == "depthwise_rows" else [False, True]
    cases = [replace(case, first=first) for case in cases for first in layouts]
    functions = [jax.jit(case.passes("native")) for case in cases]
    for isa, context in run_modes("native").items():
        with context:
            served = [check(kernel, *pair) for pair in zip(cases, functions, strict=True)]
        # Which of the shapes a kernel can serve may depend on the width of a vector.
        assert set().union(*served) == set(passes), isa


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        dense((6, 7), 3, padding=16, dilation=16),
        dense((2, 3), 7, padding=3),
        dense((3, 9), (5, 3), padding=((4, 0), 1), stride=(2, 1)),
        dense((2,), 3, padding=((9, -3),)),
        depthwise((1, 2, 9), padding=1),
    ],
    ids=str,
)
def test_taps_that_see_only_padding_take_no_part(case, first):
    """A NaN among their weights would show if they did."""
    x, w, bias, dy = arrays(*case.shapes)
    want = reference.conv(x, w, bias, dy, **case.options)
    seen = reference.conv(np.ones_like(x), w, bias, np.ones_like(dy), **case.options)[2] != 0
    assert not seen.all()
    function = jax.jit(replace(case, first=first).passes("native"))
    got, runs = run_counting(function, x, np.where(seen | ~seen.any(), w, np.nan), bias, dy)
    assert {key.split("/")[0] for key in runs} >= set(ALL)
    assert_equal(got, want, "float32")


def test_forcing_overrides_the_usual_choice_only_where_the_kernel_can_serve():
    def kernels(case):
        return [plan.kernel for plan in case.cpu_plans()]

    narrow, exact = dense((9, 70), 3, 3, 2, padding=1), dense((12, 13), 3, 48, 40, padding=1)
    usual = kernels(exact)
    with forcing_conv_kernel("dense"):
        assert kernels(narrow) == ["dense"] * 3
    assert kernels(narrow) == ["along_width"] * 3
    for kernel in ("winograd", "depthwise", "empty"):
        with forcing_conv_kernel(kernel):
            assert kernels(exact) == usual


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        dense((9, 8), 7, 3, 20, stride=2, padding=3),
        dense((5, 6), 1, 65, 289),
        dense((7, 6), 3, 129, 17, **STRIDED),
        grouped((7, 6), 3, 16, 16, **STRIDED),
        grouped((7, 6), 2, 17, 19, padding=1),
    ],
    ids=str,
)
def test_bfloat16_pairs_take_nothing_from_a_neighbour(case, first):
    """An odd channel out is paired with zeros. A NaN would spread if it met the next pixel's."""
    x, w, bias, dy = arrays(*case.shapes)
    x[0, 2, 2, 0] = dy[0, 2, 2, 0] = np.nan
    want = reference.conv(x, w, bias, dy, **case.options)
    function = jax.jit(replace(case, first=first).passes("native"))
    inputs = [array.astype(jax.numpy.bfloat16) for array in (x, w, bias, dy)]
    for isa, context in run_modes("native").items():
        with context, forcing_conv_kernel("dense"):
            got, runs = run_counting(function, *inputs)
        assert {f"{name}/dense" for name in ALL} <= set(runs)
        assert_equal(got, want, "bfloat16", isa)


@pytest.mark.parametrize("channels", [2, 5, 12, 24, 144])
def test_depthwise_images_go_by_rows_but_signals_do_not(channels):
    image, signal = (depthwise(size, 3, channels, padding=1) for size in [(56, 56), (3000,)])
    for isa, context in run_modes("native").items():
        with context:
            assert {plan.kernel for plan in image.cpu_plans()} == {"depthwise_rows"}, isa
            assert "depthwise_rows" not in {plan.kernel for plan in signal.cpu_plans()}, isa


def test_narrow_groups_are_permuted_only_where_their_sources_are_few():
    def forward(inputs, outputs):
        return grouped((40, 40), 12, inputs, outputs, padding=1).cpu_plans()[0].kernel

    for isa, context in run_modes("native").items():
        with context:
            assert (forward(2, 1), forward(128, 2)) == ("narrow_groups", "dense"), isa
