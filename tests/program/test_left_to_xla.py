"""What stays with XLA because of what is round it, and the memory that sums of half types take."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_equal
from support.fusion import conv, fresh, run_enabled, with_vjp
from support.inputs import arrays
from support.lax_cases import at_any_size

import jax_gradops as jg
from jax_gradops._dropin import thresholds
from jax_gradops._program.schedule import cost

X = (8, 128, 128, 64)
LAST = "NHWC", "OIHW", "NHWC"
LAYER = (8, 128, 128, 16), (3, 3, 16, 64)


def pool(x, start, combine, taps=2, stride=2):
    return lax.reduce_window(x, start, combine, (1, taps, taps, 1), (1, stride, stride, 1), "VALID")


def beside_a_layer(function):
    return lambda x: (conv(jnp.ones((1, 1, 1, 1)), jnp.ones((1, 1, 1, 1))), function(x))


def outer(a):
    return a[:, :, None] - a[::-1, None]


def edge_differences(x):
    padded = jnp.pad(2 * x, [(0, 0), (2, 2), (0, 0), (0, 0)], "edge")
    return padded[:, 4:] - padded[:, :-4]


def distances_gradient(a):
    return jax.grad(lambda a: abs(outer(a)).sum(-1).max(-1).sum())(a)


def largest_of_patches(x):
    return lax.conv_general_dilated_patches(x, (5, 5), (1, 1), "SAME").max(1)


STREAMED = {
    "a window sum": (lambda a: pool(outer(a), 0.0, lax.add, 4, 4), [(2, 256, 64)], "float32"),
    "a min pool": (lambda x: pool(x, np.inf, lax.min, 3), [X], "float32"),
    "patches": (largest_of_patches, [(16, 1, 128, 128)], "float32"),
    "patches, channels last": (
        lambda x: lax.conv_general_dilated_patches(x, (5, 5), (1, 1), "SAME", None, None, LAST),
        [(4, 128, 128, 4)],
        "float32",
    ),
    "an edge pad": (beside_a_layer(edge_differences), [X], "float32"),
    "a layer": (lambda x, w: conv(x, w).mean((1, 2)), LAYER, "float32"),
    "a cumulative sum": (beside_a_layer(partial(jnp.cumsum, axis=3)), [X], "float16"),
    "a sum of prime length": (beside_a_layer(distances_gradient), [(1, 641, 32)], "float16"),
}


@pytest.mark.parametrize("name", STREAMED)
def test_no_array_is_made_that_xla_would_stream(name, monkeypatch):
    monkeypatch.setattr(cost, "WORTH_ANY_BYTES", np.inf)
    function, shapes, dtype = STREAMED[name]
    sizes = []
    for context in (nullcontext, at_any_size):
        with context():
            lowered = fresh(function).lower(*(jax.ShapeDtypeStruct(own, dtype) for own in shapes))
        sizes.append(lowered.compile().memory_analysis().temp_size_in_bytes)
    assert sizes[1] <= 1.5 * sizes[0] + 8e6


def routes(function, *shapes, dtype="float32"):
    with jg.enabled():
        steps = jg.explain(function, *(jax.ShapeDtypeStruct(own, dtype) for own in shapes))
    return [step.route for step in steps if "conv" in step.operation]


def test_speed_is_worth_an_array_before_a_pool_or_where_xla_is_far_slower():
    assert routes(lambda x, w: conv(x, w).mean((1, 2)), *LAYER) == ["xla"]
    assert routes(lambda x, w: pool(conv(x, w), -np.inf, lax.max), *LAYER) == ["native"]
    depthwise = partial(conv, feature_group_count=64)
    assert routes(lambda x, w: depthwise(x, w).mean((1, 2)), X, (3, 3, 1, 64)) == ["native"]


def test_a_float16_layer_amid_far_more_work_stays_with_xla_and_so_do_its_gradients():
    def program(x, w):
        return abs(outer(conv(x, w).reshape(2, -1, 32))).max((1, 2))

    shapes = (2, 16, 16, 16), (1, 1, 16, 32)
    with at_any_size():
        assert routes(with_vjp(program), *shapes, dtype="float16") == ["xla"] * 3
        assert routes(with_vjp(conv), *shapes, dtype="float16") == ["native"] * 3


@pytest.mark.parametrize(
    ("shape", "axes"), [((3, 523, 40), (1,)), ((2000, 26), (1,)), ((40, 3, 320), (0, 2))], ids=str
)
def test_a_large_sum_of_computed_float16_terms_is_rounded_once(shape, axes):
    x = np.random.default_rng(0).integers(-90, 100, shape).astype("float16")
    x.flat[0], x.flat[-1] = np.nan, -np.inf
    _, got = run_enabled(beside_a_layer(lambda x: lax.reduce_sum(-x, axes)), x)[0]
    np.testing.assert_array_equal(got, -np.float64(x).sum(axes).astype("float16"))


@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (1, True), (2, False)])
def test_a_large_cumulative_sum_is_rounded_once(axis, reverse, monkeypatch):
    monkeypatch.setattr(cost, "FREE_BYTES", 0)
    x = np.random.default_rng(0).integers(200, size=(43, 16, 3)).astype(jnp.bfloat16)
    total = partial(lax.cumsum, axis=axis, reverse=reverse)
    assert_equal(run_enabled(beside_a_layer(total), x)[0][1], total(np.float32(x)), x.dtype)


@pytest.mark.parametrize("padding", ["VALID", [(2, 1), (0, 3)]], ids=["valid", "padded"])
def test_the_gradient_of_windows_side_by_side_needs_no_sum(padding, monkeypatch):
    monkeypatch.setattr(thresholds, "compare_cpu_times", lambda *_: "XLA is faster")
    sums = with_vjp(lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 2), (3, 2), padding))
    (x,) = arrays((14, 9), dtype="float16")
    want = sums(np.float32(x))
    with jg.enabled():
        assert "reduce_window" not in fresh(sums).lower(x).as_text()
        assert_equal(fresh(sums)(x), want, x.dtype)


def test_short_windows_along_very_many_short_rows_stay_with_xla():
    sums = with_vjp(lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3), (1, 1), "SAME"))
    with jg.enabled():
        assert "gradops" not in fresh(sums).lower(jnp.ones((90_000, 4))).as_text()
