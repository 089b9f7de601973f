"""Repeated cells as padding: in `pad`, in convolutions, and from `jnp.pad` under enable()."""

from dataclasses import replace
from functools import partial
from itertools import cycle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads
from support import reference, structured
from support.backends import cuda_kernels, forcing_conv_kernel, run_modes
from support.cases import CONV_PASSES, dense, depthwise, grouped, with_gradients
from support.compare import WINOGRAD_ERROR, assert_equal
from support.inputs import FLOATS, allowing, arrays, small_integers
from support.runs import (
    ROUTES,
    calls_per_pass,
    exported,
    run_counting,
    run_on,
)

import jax_gradops as jg

MODES = ("reflect", "symmetric", "edge", "wrap")
PAD_PASSES = ("pad_repeat", "pad_repeat_grad")
on_modes = pytest.mark.parametrize("mode", MODES)


def sources(shape, widths, mode):
    """For each element of the padded array, the flat index of the one that it repeats."""
    cells = np.pad(np.arange(np.prod(shape)).reshape(shape), np.maximum(widths, 0), mode)
    return cells[
        tuple(
            slice(max(-a, 0), n + min(b, 0)) for (a, b), n in zip(widths, cells.shape, strict=True)
        )
    ]


def summed(dy, cells, shape):
    return np.bincount(cells.ravel(), np.float64(dy).ravel(), np.prod(shape)).reshape(shape)


@on_modes
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("shape", "widths", "dtype"),
    [
        *(((2, 5, 6, 19), [(0, 0), (1, 2), (3, 0), (0, 0)], dtype) for dtype in FLOATS),
        ((3, 1, 2), [(7, 8), (2, 3), (9, 0)], "float32"),
        ((4, 3, 7), [(-1, 5), (0, 0), (9, -8)], "float32"),
        ((3, 70001), [(0, 0), (1500, 3)], "float32"),
        ((4, 3000), [(2, 1), (0, 0)], "float32"),
        ((2, 3), [(0, 0), (0, 0)], "float32"),
    ],
    ids=str,
)
def test_pad_and_its_gradient_are_numpys(shape, widths, dtype, route, mode):
    cells = sources(shape, widths, mode)
    options = {"pad_width": widths, "mode": mode, "implementation": route}

    @jax.jit
    def function(x, dy):
        return with_gradients(partial(jg.pad, **options))(x, dy), jg.pad_backward(dy, **options)

    with allowing(dtype):
        x, dy = arrays(shape, cells.shape, dtype=dtype)
        got, dx = run_on(route, PAD_PASSES, function, x, dy), summed(dy, cells, shape)
        assert_equal(got, [x.ravel()[cells], dx, dx], dtype)


def test_a_corner_with_millions_of_copies_is_summed_accurately():
    dx = jg.pad_backward(jnp.full((2001, 2001), 0.1), 1000, mode="edge")
    np.testing.assert_allclose(dx, 0.1 * 2001**2, rtol=2e-7)


CASES = {
    "dense": dense((7, 6), padding=1),
    "strided": dense((7, 9), (3, 4), stride=(2, 3), padding=((2, 1), (0, 5))),
    "wider than the image": dense((2, 1), 3, padding=((5, 4), (2, 3)), dilation=2),
    "cropped": dense((7, 9), padding=((-1, 2), (3, -2))),
    "pointwise": dense((5,), 1, padding=2),
    "one filter": dense((9, 8), 3, 20, 1, padding=1),
    "few channels": dense((6, 40), 5, 2, 3, padding=2),
    "depthwise": depthwise((9, 33), padding=1),
    "depthwise, strided": depthwise((9, 33), 7, stride=2, padding=3),
    "grouped": grouped((7, 6), 5, 2, 2, padding=1),
    "3-D": dense((3, 4, 5), padding=1),
    "4-D": dense((3, 2, 4, 3), 2, 3, 4, padding=1),
}


def expected(case, mode, x, w, bias, dy):
    cells = sources(x.shape, [(0, 0), *case.padding, (0, 0)], mode)
    options = case.options | {"padding": ((0, 0),) * len(case.size)}
    y, padded_dx, dw, dbias = reference.conv(x.ravel()[cells], w, bias, dy, **options)
    return y, summed(padded_dx, cells, x.shape), dw, dbias


@pytest.mark.parametrize(
    ("name", "mode"), [(n, m) for i, n in enumerate(CASES) for m in MODES[i % 2 :: 2]]
)
@pytest.mark.parametrize(("route", "first"), [("native", False), ("native", True), ("xla", False)])
def test_a_layer_is_the_unpadded_one_on_the_padded_input(name, mode, route, first):
    case = replace(CASES[name], first=first)
    inputs = arrays(*case.shapes)
    function = jax.jit(with_gradients(case.bind(jg.conv, route, padding_mode=mode)))
    passes = (*CONV_PASSES, *PAD_PASSES) if name == "4-D" else CONV_PASSES
    for context in run_modes(route).values():
        with context:
            assert_equal(
                run_on(route, passes, function, *inputs), expected(case, mode, *inputs), "float32"
            )


@pytest.mark.parametrize("route", ROUTES)
def test_a_corner_sums_its_676_copies_in_float32(route):
    x, w = jnp.ones((1, 32, 32, 32), "bfloat16"), jnp.full((3, 3, 32, 32), 1 / 32, "bfloat16")
    options = {"padding": 24, "dilation": 24, "padding_mode": "edge", "implementation": route}
    backward = partial(jg.conv_backward, **options, output_mask=(True, False, False))
    dx, *_ = run_on(route, ["conv_input_grad"], backward, x, x, w)
    assert (dx[0, 0, 0] == 676).all()


@pytest.mark.parametrize(("name", "mode"), list(zip(CASES, cycle(MODES))))
@pytest.mark.parametrize(
    ("route", "first", "dtype"),
    [("native", False, "bfloat16"), ("native", True, "float16"), ("xla", False, "bfloat16")],
)
def test_a_half_types_dx_is_rounded_once(name, mode, route, first, dtype):
    case, rng = replace(CASES[name], first=first), np.random.default_rng(0)
    # Float32 holds the sums of such products, and a half type does not.
    x, w, bias, dy = inputs = [small_integers(rng, s, dtype, limit=60) for s in case.shapes]
    layer = partial(case.bind(jg.conv, route, padding_mode=mode), w=w, bias=bias)
    function = jax.jit(lambda dy: jax.vjp(layer, x)[1](dy)[0])
    passes = ["conv_input_grad", *["pad_repeat_grad"] * (name == "4-D")]
    for context in run_modes(route).values():
        with context, np.errstate(over="ignore"):
            assert_equal(
                run_on(route, passes, function, dy), expected(case, mode, *inputs)[1], dtype
            )


def test_cuda_kernels_get_the_padded_input():
    case, rng = CASES["depthwise"], np.random.default_rng(0)
    inputs = [small_integers(rng, shape, "bfloat16", limit=60) for shape in case.shapes]
    with cuda_kernels():
        function = with_gradients(case.bind(jg.conv, "native", padding_mode="wrap"))
        got = run_on("native", CONV_PASSES, function, *inputs)
    assert_equal(got, expected(case, "wrap", *inputs), "bfloat16")


@on_modes
@pytest.mark.parametrize(
    ("window", "stride", "first"), [(3, 1, False), (5, 1, True), (4, 2, False)]
)
def test_winograd_keeps_its_rules(mode, window, stride, first):
    rng = np.random.default_rng(0)
    case = dense(
        (18, 21),
        window,
        17,
        19,
        stride=stride,
        padding=(window - 1) // 2,
        first=first,
        precision="default",
    )
    x, w, bias, dy = (np.float32(structured.learned(rng, shape)) for shape in case.shapes)
    x[0, :9, 10:], x[1, 0, 0, 3] = 0, np.nan
    with forcing_conv_kernel("winograd"), np.errstate(invalid="ignore"):
        function = with_gradients(case.bind(jg.conv, "native", padding_mode=mode))
        (y, dx, *_), runs = run_counting(function, x, w, 0 * bias, dy)
        want_y, want_dx, *_ = expected(case, mode, x, w, 0 * bias, dy)
    assert {"conv_forward/winograd", "conv_input_grad/winograd"} <= set(runs)
    np.testing.assert_array_equal(y == 0, want_y == 0)
    np.testing.assert_allclose(y, want_y, atol=WINOGRAD_ERROR * np.nanmax(abs(want_y)))
    np.testing.assert_allclose(dx, want_dx, atol=WINOGRAD_ERROR * abs(want_dx).max())


@pytest.mark.parametrize(
    ("size", "first"), [((14, 15), False), ((14, 15), True), ((99, 120), False)]
)
def test_a_half_types_dx_is_rounded_once_with_winograd_allowed(size, first):
    case, rng = (
        dense(size, 3, 17, 19, padding=1, first=first, precision="default"),
        np.random.default_rng(0),
    )
    # Integer weights get the direct method in the end, so that the sums are exact.
    x, w, bias, dy = inputs = [small_integers(rng, s, "bfloat16", limit=60) for s in case.shapes]
    layer = partial(case.bind(jg.conv, "native", padding_mode="reflect"), w=w, bias=bias)
    with forcing_conv_kernel("winograd"):
        dx, runs = run_counting(jax.jit(lambda dy: jax.vjp(layer, x)[1](dy)[0]), dy)
    assert set(runs) == {"conv_input_grad/winograd"}
    assert_equal(dx, expected(case, "reflect", *inputs)[1], "bfloat16")


def test_the_other_convolutions_take_the_mode():
    x, w, mixer, dy = arrays((2, 5, 6, 4), (3, 3, 4, 1), (1, 1, 4, 3), (2, 5, 6, 4))
    options, padded = (
        {"padding": "same", "padding_mode": "Circular"},
        jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "wrap"),
    )
    np.testing.assert_array_equal(jg.depthwise_conv(x, w, **options), jg.depthwise_conv(padded, w))
    np.testing.assert_array_equal(
        jg.separable_conv(x, w, mixer, **options), jg.separable_conv(padded, w, mixer)
    )
    w = w.reshape(3, 3, 1, 4)
    want = jax.vjp(partial(jg.conv, groups=4, **options), x, w)[1](dy)
    assert_equal(jg.conv_backward(dy, x, w, groups=4, **options)[:2], want, "float32")


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular", "zeros"])
def test_pytorch_agrees(mode):
    torch = pytest.importorskip("torch")
    x, w, dy = arrays((2, 3, 6, 7), (4, 3, 3, 3), (2, 4, 8, 7))
    layer = torch.nn.Conv2d(3, 4, 3, padding=(2, 1), padding_mode=mode, bias=False)
    layer.weight.data, tensor = torch.tensor(w), torch.tensor(x, requires_grad=True)
    y = layer(tensor)
    y.backward(torch.tensor(dy))
    ours = with_gradients(partial(jg.conv, padding=(2, 1), padding_mode=mode, layout="NCHW"))
    want = [a.detach().numpy() for a in (y, tensor.grad, layer.weight.grad)]
    assert_equal(ours(x, w, dy), want, "float32")


def both(x, w):
    y = jg.conv(x, w, padding=2, padding_mode="reflect")
    return jg.pad(y, [(0, 0), (3, 1), (0, 0)], mode="wrap")


def test_transformations():
    xs, ws = arrays((3, 2, 5, 2), (3, 3, 2, 4))
    gradient = jax.grad(lambda x, w: (both(x, w) ** 2).sum(), (0, 1))
    one_by_one = [np.stack(own) for own in zip(*map(gradient, xs, ws), strict=True)]
    assert_equal(jax.vmap(gradient)(xs, ws), one_by_one, "float32")
    with jax.enable_x64(), jg.forward_mode():
        check_grads(both, (np.float64(xs[0]), np.float64(ws[0])), order=2)
    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5, 2"), np.float32), ws[0]
    assert_equal(exported(gradient, *types)(xs[0], ws[0]), gradient(xs[0], ws[0]), "float32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jg.pad(x, 1, mode="mean"), "mode must be one of"),
        (lambda x: jg.pad(x, 1, 2.0, mode="edge"), "value has no meaning"),
        (lambda x: jg.pad(x[:0], 1, mode="edge"), "copies cells"),
        (lambda x: jg.conv(x[:, :0], x, padding=1, padding_mode="wrap"), "copies cells"),
        (lambda x: jg.conv_backward(x, x, x, transposed=True, padding_mode="edge"), "transposed"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(jnp.ones((1, 2, 2)).repeat(2, 0))


X, W = (2, 16, 18, 24), (3, 3, 24, 20)


def unedited(x, w, mode, widths, padding="VALID"):
    padded = jnp.pad(x, [(0, 0), *widths, (0, 0)], mode)
    return lax.conv_general_dilated(
        padded, w, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def run_enabled(function):
    x, w = arrays(X, W)
    (dy,) = arrays(jax.eval_shape(function, x, w).shape)
    function = with_gradients(function)
    with jg.enabled(winograd=False):
        got, runs = run_counting(jax.jit(function), x, w, dy)
    assert_equal(got, jax.jit(function)(x, w, dy), "float32")
    return set(calls_per_pass(runs))


@on_modes
@pytest.mark.parametrize("widths", [[(1, 1), (1, 1)], [(2, 0), (0, 0)], [(0, 3), (20, 2)]], ids=str)
def test_jnp_pad_joins_its_layer_under_enable(mode, widths):
    layer = partial(unedited, mode=mode, widths=widths)
    assert run_enabled(layer) == set(CONV_PASSES) - {"bias_grad"}
    with jg.enabled():
        steps = jg.explain(jax.grad(lambda *a: (layer(*a) ** 2).sum(), (0, 1)), *arrays(X, W))
    shapes = [
        step.shapes[0] for step in steps if step.operation in ("conv_forward", "conv_weight_grad")
    ]
    assert shapes == [(1, *X)] * 2


@pytest.mark.parametrize(
    ("mode", "shape"),
    [("edge", (2, 16, 18, 8)), ("edge", (1, 16, 18, 8)), ("wrap", (2, 12, 14, 8))],
    ids=str,
)
def test_a_wide_jnp_pad_of_a_half_type_is_rounded_once_under_enable(mode, shape):
    case = dense(shape[1:3], 3, 8, 8, padding=128, batch=shape[0])
    x, w, _, dy = inputs = arrays(*case.shapes, dtype="bfloat16")
    layer = partial(unedited, w=w, mode=mode, widths=case.padding)
    with jg.enabled():
        function = jax.jit(lambda dy: jax.vjp(layer, x)[1](dy)[0])
        dx = run_on("native", ["conv_input_grad"], function, dy)
    assert_equal(dx, expected(case, mode, *inputs)[1], "bfloat16")


@on_modes
@pytest.mark.parametrize(
    ("shape", "widths"),
    [
        ((2, 50, 41, 3), [(1, 0), (2, 5), (0, 1), (0, 0)]),
        ((1, 1, 2, 3), [(0, 0), (3, 1), (5, 4), (1, 1)]),
        ((2, 30_000, 1, 2), [(0, 0), (5000, 5001), (0, 0), (0, 0)]),
    ],
    ids=["long axes", "short axes", "wide"],
)
def test_a_mapped_jnp_pad_gets_our_kernels_under_enable(mode, shape, widths):
    def both(x, dy):
        y, pull_back = jax.vjp(jax.vmap(partial(jnp.pad, pad_width=widths, mode=mode)), x)
        return y, pull_back(dy), unedited(*arrays(X, W), "constant", [(1, 1), (0, 0)])

    x, dy = arrays((2, *shape), (2, *(np.sum(widths, 1) + shape)))
    with jg.enabled(winograd=False):
        got, runs = run_counting(jax.jit(both), x, dy)
    assert set(calls_per_pass(runs)) >= set(PAD_PASSES)
    assert_equal(got, jax.jit(both)(x, dy))


@on_modes
def test_a_gradient_penalty_through_jnp_pad_under_enable(mode):
    def penalty(x, w):
        layer = partial(unedited, w=w, mode=mode, widths=[(1, 2), (2, 0)])
        return (jax.grad(lambda x: (layer(x) ** 2).sum())(x) * x).sum()

    x, w = arrays((1, 20, 18, 8), (3, 3, 8, 8))
    function = jax.grad(penalty, (0, 1))
    with jg.enabled(winograd=False):
        got, runs = run_counting(jax.jit(function), x, w)
        text = jax.jit(function).lower(x, w).as_text()
    assert "conv_weight_grad" in calls_per_pass(runs) and "concatenate" not in text
    assert_equal(got, jax.jit(function)(x, w))


def test_a_users_function_of_the_same_name_is_not_taken_for_jnp_pad():
    @jax.jit
    def _pad(x):
        """A wrap, except in the middle."""
        return jnp.concatenate([x[:, -1:], x[:, :3], x[:, 4:5], x[:, 4:], x[:, :1]], 1)

    assert not set(PAD_PASSES) & run_enabled(
        lambda x, w: unedited(_pad(x), w, "constant", [(0, 0), (0, 0)])
    )


def test_padding_that_cannot_join_a_layer_stays_right():
    ring = [(1, 1), (2, 2)]
    assert set(PAD_PASSES) <= run_enabled(
        partial(unedited, mode="wrap", widths=ring, padding="SAME")
    )

    def odd(x, w):
        padded = jnp.pad(x, [(0, 0), *ring, (0, 0)], "reflect", reflect_type="odd")
        return unedited(padded, w, "maximum", [(0, 0), (0, 0)])

    assert not set(PAD_PASSES) & run_enabled(odd)


def test_a_mode_in_another_arguments_place_is_told_where_it_belongs():
    x, w = np.ones((1, 4, 2)), np.ones((3, 2, 2))
    with pytest.raises(ValueError, match="'CIRCULAR', which is a convolution's padding_mode"):
        jg.conv(x, w, padding="CIRCULAR")
    with pytest.raises(TypeError, match="mode='reflect'"):
        jg.pad(x, 1, "reflect")
