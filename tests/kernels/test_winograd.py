"""Winograd's method: when it is chosen, and the accuracy of all three passes at tile edges."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import reference
from support.backends import run_modes
from support.cases import dense, grouped
from support.compare import WINOGRAD_ERROR, differing_bits
from support.inputs import allowing
from support.runs import run_counting
from support.winograd_layers import despite_dot_instructions

import jax_gradops as jg

PASSES = {f"conv_{name}/winograd" for name in ("forward", "input_grad", "weight_grad")}

layer = partial(dense, channels=48, filters=40, padding=1, precision="default")

EDGES = [
    *(layer((n, 19 - n), batch=5) for n in range(7, 13)),
    *(layer((12, 12), channels=c, filters=k) for c, k in [(33, 47), (63, 65), (129, 130)]),
    layer((2, 2), channels=96, filters=96, batch=40),
    layer((30, 70), batch=3),
    layer((14, 15), padding=0),
    layer((19, 22), padding=((-2, 1), (1, -1))),
    layer((15, 18), padding=((-2, 5), (1, -1))),
    layer((15, 18), channels=64, filters=64, padding=((-2, 1), (4, -1))),
    layer((17, 23), dilation=(2, 3), padding=(2, 3)),
    layer((300,), channels=96, filters=96),
    layer((333,), channels=96, filters=96, dilation=41, padding=41),
    layer((24, 9), (3, 1), channels=96, filters=96, padding=(1, 0)),
    layer((9, 24), (2, 3), channels=72, filters=72, dilation=(3, 1)),
    layer((5, 8, 12), channels=21, filters=35),
    layer((12, 3, 4), (3, 1, 1), channels=96, filters=96, padding=(1, 0, 0)),
    *(layer((n, 25 - n), 5, padding=2) for n in (11, 12)),
    *(layer((n, 61 - n), 4, channels=72, filters=72, stride=2) for n in (29, 30, 32)),
    layer((32, 31), channels=128, filters=136, stride=2),
    layer((31, 32), 5, channels=64, filters=64, stride=2, padding=2),
    grouped((12, 11), 3, 40, 36, padding=1, precision="default"),
]
# The weight gradient sums over all steps anyway, so it alone has tiles along a causal axis.
CAUSAL_EDGES = [
    layer((15, 18), padding=((-2, 5), (4, -1))),
    layer((333,), channels=96, filters=96, dilation=41, padding=((82, 0),)),
]


def relative_errors(case, inputs, dtype="float32", passes=PASSES):
    """Largest error over largest value, of each result on each instruction set."""
    inputs = [a.astype(dtype) for a in inputs]
    want, function = reference.conv(*inputs, **case.options), jax.jit(case.passes("native"))
    errors = []
    for context in run_modes("native").values():
        with context, despite_dot_instructions(dtype):
            got, runs = run_counting(function, *inputs)
        assert {key for key in runs if key.endswith("/winograd")} == passes
        errors += [
            abs(np.float64(a) - b).max() / abs(b).max() for a, b in zip(got, want, strict=True)
        ]
    return np.array(errors)


def normal(case, means=(0, 0, 0, 0)):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(s, np.float32) + m for s, m in zip(case.shapes, means, strict=True)]


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("case", EDGES, ids=str)
def test_tile_edges(case, first):
    assert relative_errors(replace(case, first=first), normal(case)).max() < WINOGRAD_ERROR


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("case", CAUSAL_EDGES, ids=str)
def test_tile_edges_of_causal_layers(case, first):
    passes = {"conv_weight_grad/winograd"}
    errors = relative_errors(replace(case, first=first), normal(case), passes=passes)
    assert errors.max() < WINOGRAD_ERROR


@pytest.mark.parametrize(
    ("case", "means"),
    [
        (layer((7, 7), channels=2048, filters=64, batch=4), (3, 0, 0, 0)),
        (layer((14, 14), channels=512, filters=512, batch=1), (3, 3, 0, 3)),
        (layer((112, 112), channels=32, filters=32, batch=8), (0, 0, 0, 0)),
        (layer((112, 112), channels=32, filters=32, batch=8), (10, 1, 0, 10)),
    ],
    ids=str,
)
def test_long_sums_and_offset_inputs(case, means):
    assert relative_errors(case, normal(case, means)).max() < WINOGRAD_ERROR


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_types_round_once(dtype, first):
    case = layer((13, 14), channels=150, first=first)
    assert (
        relative_errors(case, normal(case), dtype).max()
        < float(jnp.finfo(dtype).eps) / 2 + WINOGRAD_ERROR
    )


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_problems_keep_their_own_operands(axes):
    case = layer((20, 24), batch=5)
    x, w, bias, dy = normal(case)
    operands = [
        a if axis is None else np.stack([a, -2 * a]) for a, axis in zip((x, w), axes, strict=True)
    ]
    got, runs = run_counting(
        jax.vmap(case.passes("native"), (*axes, None, None)), *operands, 0 * bias, dy
    )
    assert set(runs) >= PASSES
    x_factor, w_factor = (1 if axis is None else -2 for axis in axes)
    for result, factor in zip(got, (x_factor * w_factor, w_factor, x_factor), strict=False):
        assert abs(result[1] - factor * result[0]).max() < WINOGRAD_ERROR * abs(result[1]).max()


def weight_grad(case, x, w, dy):
    backward = partial(jg.conv_backward, output_mask=(False, True, False))
    return backward(dy, x, w, **case.options, precision=case.precision)[1]


@pytest.mark.parametrize("fill", [30, 300, -9999, -1e9, 1e20])
@pytest.mark.parametrize("filled", ["x", "dy"])
def test_a_fill_value_that_meets_only_zeros_leaves_dw_accurate(filled, fill):
    case = layer((24, 24), batch=4)
    x, w, bias, dy = normal(case)
    loud, masked = (x, dy) if filled == "x" else (dy, x)
    loud[:, :, 15:], masked[:, :, 14:] = fill, 0
    want = reference.conv(x, w, bias, dy, **case.options)[2]
    for context in run_modes("native").values():
        with context:
            dw, runs = run_counting(weight_grad, case, x, w, dy)
        assert set(runs) == {"conv_weight_grad/winograd"}
        assert abs(dw - want).max() < WINOGRAD_ERROR * abs(want).max()


def test_only_the_problem_with_a_fill_value_leaves_the_method():
    case = layer((24, 24), batch=4)
    x, w, _, dy = normal(case)
    x, dy[:, :, 14:] = np.stack([x, np.maximum(x, 0), x + 3, x]), 0
    x[3, :, :, 15:] = -9999
    ours, direct = (
        jax.vmap(partial(weight_grad, replace(case, precision=precision), w=w, dy=dy))(x)
        for precision in ("default", "highest")
    )
    assert differing_bits(ours, direct)[:3].mean((1, 2, 3, 4)).min() > 0.8
    assert abs(ours[3] - direct[3]).max() < WINOGRAD_ERROR * abs(direct[3]).max()


def kernels(case, dtype="float32", **options):
    with allowing(dtype):
        types = [jax.ShapeDtypeStruct(shape, dtype) for shape in case.shapes[:2]]
        return [step.kernel for step in jg.explain(jg.conv, *types, **case.options | options)]


def test_highest_precision_and_float64_are_direct():
    case = layer((28, 28))
    assert kernels(case) == kernels(case, precision="high") == ["winograd"]
    assert kernels(case, precision="highest") == kernels(case, "float64") == ["dense"]
    with jax.default_matmul_precision("highest"):
        assert kernels(case) == ["dense"]


@pytest.mark.parametrize(
    "case",
    [
        layer((28, 28), stride=3),
        layer((28, 28), 2),
        layer((1, 1), batch=1),
        layer((28, 28), filters=8),
    ],
    ids=str,
)
def test_layers_that_would_not_gain_are_direct(case):
    assert "winograd" not in kernels(case)


def test_a_transposed_layer_on_one_pixel_is_direct():
    types = [jax.ShapeDtypeStruct(own, "float32") for own in [(64, 1, 1, 100), (4, 4, 256, 100)]]
    (step,) = jg.explain(jg.conv_transpose, *types)
    assert step.route == "native" and step.kernel != "winograd"


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_inf_and_nan_stay_in_their_windows_and_in_their_channel_of_dw(value):
    case = layer((24, 24), padding=((1, 1), (1, -2)))
    x, w, bias, dy = normal(case)
    x[0, 10, 10, 0] = value
    x[1, :, -2:] = value  # cropped away
    (y, _, dw, _), runs = run_counting(case.passes("native"), x, w, bias, dy)
    assert set(runs) >= PASSES
    spoilt = ~np.isfinite(y)
    assert spoilt[0, 9:12, 9:12].all()
    spoilt[0, 9:12, 9:12] = False
    assert not spoilt.any()
    assert not np.isfinite(dw[:, :, 0]).any()
    assert np.isfinite(dw[:, :, 1:]).all()
