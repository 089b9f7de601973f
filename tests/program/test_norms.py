"""Norms and activations as the libraries write them, fused, against stock JAX in float64."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.backends import run_modes
from support.compare import assert_equal
from support.fusion import (
    conv,
    errors,
    fresh,
    fusing_at_any_size,
    lowered,
    normal,
    run_fused,
    stock_in_float64,
    with_vjp,
)
from support.interpreter import in_float64
from support.runs import run_counting

import jax_gradops as jg
from jax_gradops._program import pipeline

ACTIVATIONS = {
    "relu": jax.nn.relu,
    "maximum": lambda x: jnp.maximum(x, 0),
    "relu6": jax.nn.relu6,
    "clip": lambda x: jnp.clip(x, 0, 6),
    "leaky_relu": jax.nn.leaky_relu,
    "silu": jax.nn.silu,
    "tanh gelu": jax.nn.gelu,
    "exact gelu": partial(jax.nn.gelu, approximate=False),
    "hard_swish": jax.nn.hard_swish,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "elu": jax.nn.elu,
    "mish": jax.nn.mish,
}


def standardised(x, axes, one_pass=True):
    wide = x.astype(jnp.promote_types(x.dtype, "float32"))
    mean = wide.mean(axes, keepdims=True)
    if one_pass:
        variance = jnp.maximum(0, jnp.square(wide).mean(axes, keepdims=True) - jnp.square(mean))
    else:
        variance = wide.var(axes, keepdims=True)
    return ((wide - mean) * lax.rsqrt(variance + 1e-5)).astype(x.dtype)


def others(channels, *more):
    return tuple(axis for axis in range(4) if axis not in (channels, *more))


def group_norm(x, channels):
    groups = x.reshape(*x.shape[:channels], 3, -1, *x.shape[channels + 1 :])
    return standardised(groups, [a for a in range(1, 5) if a != channels]).reshape(x.shape)


NORMS = {
    "batch": lambda x, c: standardised(x, others(c)),
    "batch in two passes": lambda x, c: standardised(x, others(c), one_pass=False),
    "layer": lambda x, c: standardised(x, c),
    "group": group_norm,
    "instance": lambda x, c: standardised(x, others(c, 0)),
    "rms": lambda x, c: x * lax.rsqrt(jnp.square(x).mean(c, keepdims=True) + 1e-3),
    "squeeze-excite": lambda x, c: x * jax.nn.sigmoid(x.mean(others(c, 0), keepdims=True)),
    "inference": lambda x, c: x,
}


def block(norm, activation, channels):
    layout = "NHWC" if channels == 3 else "NCHW"

    def run(x, w, scale, bias):
        scale, bias = (jnp.expand_dims(a, others(channels)) for a in (scale, bias))
        y = conv(x, w / 8, numbers=(layout, "HWIO", layout))
        return activation(norm(y, channels) * scale + bias + x)

    return with_vjp(run)


def block_inputs(channels, dtype="float32", size=(3, 9, 7), width=21):
    shape = [*size]
    shape.insert(channels, width)
    x, *rest = normal(shape, (3, 3, width, width), (width,), (width,), dtype=jnp.dtype(dtype))
    x[0, :4] = 0
    return x, *rest


def large_xla_arithmetic(text, size):
    found = re.findall(
        r"stablehlo\.(multiply|divide|select|exponential) .*tensor<([\dx]+)x\w+>\n", text
    )
    return [name for name, shape in found if np.prod([*map(int, shape.split("x"))]) >= size]


@pytest.mark.parametrize("channels", [3, 1], ids=["last", "first"])
@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_on_every_instruction_set(norm, channels):
    function, arrays = block(NORMS[norm], jax.nn.silu, channels), block_inputs(channels, width=9)
    want = in_float64(function, *arrays)
    assert not large_xla_arithmetic(lowered(function, *arrays), arrays[0].size)
    with fusing_at_any_size():
        compiled = fresh(function).lower(*arrays).compile()
    for context in run_modes("native").values():
        with context:
            lowered(function, *arrays)  # That generates the loops for this instruction set.
            got, runs = run_counting(compiled, *arrays)
        assert 2 <= runs["fused_loop/loop"] <= 6
        assert errors(got, want).max() < 1e-5


def as_in_equinox(x, channels):
    def example(x):
        mean = lax.pmean(x.mean((1, 2), keepdims=True), "batch")
        variance = lax.pmean(((x - mean) * (x - mean)).mean((1, 2), keepdims=True), "batch")
        return (x - mean) / jnp.sqrt(variance + 1e-5)

    return jax.vmap(example, axis_name="batch")(x)


@pytest.mark.parametrize("norm", [NORMS["batch in two passes"], as_in_equinox])
def test_a_variance_of_deviations_takes_no_further_pass_backward(norm, monkeypatch):
    function, arrays = block(norm, jax.nn.silu, 1), block_inputs(1, width=9)
    got, runs = run_fused(function, *arrays, least_elements=100)
    monkeypatch.setitem(pipeline.IMPROVING, "variances", pipeline.rules())
    _, without = run_fused(function, *arrays, least_elements=100)
    assert runs["fused_loop"] == without["fused_loop"] - 1
    assert errors(got, in_float64(function, *arrays)).max() < 1e-5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("norm", ["batch", "layer", "group", "squeeze-excite"])
def test_half_types_are_about_as_near_as_in_stock_jax(norm, dtype):
    function, arrays = block(NORMS[norm], jax.nn.silu, 3), block_inputs(3, dtype)
    got, runs = run_fused(function, *arrays)
    want = in_float64(function, *arrays)
    assert runs["fused_loop"] >= 2
    assert {array.dtype.name for array in jax.tree.leaves(got)} == {dtype}
    assert (errors(got, want) <= 2 * errors(fresh(function)(*arrays), want)).all()


@pytest.mark.parametrize("in_axes", [(0, None, None, None), 0], ids=["examples", "ensemble"])
@pytest.mark.parametrize("norm", ["batch", "layer", "group"])
def test_under_vmap(norm, in_axes):
    arrays = block_inputs(1, width=12)
    mapped = [np.stack([a, a[::-1]]) if in_axes == 0 or a is arrays[0] else a for a in arrays]
    function = jax.vmap(block(NORMS[norm], jnp.tanh, 1), in_axes)
    got, runs = run_fused(function, *mapped)
    assert runs["fused_loop"] >= 4
    assert errors(got, in_float64(function, *mapped)).max() < 1e-5


def after_a_pool(activation):
    """The pool and the bias are exact, so that values land right on the kinks."""

    def run(x, bias):
        return activation(
            lax.reduce_window(x, -np.inf, lax.max, (1, 1, 1), (1, 2, 1), "VALID") + bias
        )

    return with_vjp(run)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_kinks_nan_and_inf_are_those_of_jax(name, dtype):
    special = [0, -0.0, 3, -3, 6, 1, -1, 0.5, 7, -7, 30, -30, 1e4, -1e4, np.inf, -np.inf, np.nan]
    x = np.tile(np.array(special, jnp.dtype(dtype)), (2, 14, 1))
    function, bias = after_a_pool(ACTIVATIONS[name]), np.zeros(len(special), x.dtype)
    got, runs = run_fused(function, x, bias)
    # XLA's own float32 tanh never quite reaches 1.
    want = stock_in_float64(function, x, bias) if dtype == "float32" else fresh(function)(x, bias)
    assert runs["fused_loop"] >= 1
    step = 8 * float(jnp.finfo(dtype).eps)
    for a, b in [(got[0], want[0]), (got[1][0], want[1][0])]:
        np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=step, atol=3 * step)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_stored_maximum_equals_its_recomputed_operand(dtype):
    """Some versions of JAX find the gradient of max(x, y) by testing x == max(x, y)."""

    def run(x, scale, bias, w):
        y = jnp.maximum(x * scale + bias, 0)
        return conv(y, w), y

    shapes = (4, 8, 8, 16), (16,), (16,)
    x, scale, bias = normal(*shapes, dtype=jnp.dtype(dtype))
    w = np.eye(16, dtype=x.dtype)[None, None]
    gradient = jax.grad(lambda *a: (run(*a)[0].sum(), run(*a)[1]), has_aux=True)
    (dx, y), runs = run_fused(gradient, x, scale, bias, w)
    assert runs["fused_loop"] >= 2
    positive = np.asarray(y) > 0
    assert_equal(np.asarray(dx)[positive], np.broadcast_to(scale, x.shape)[positive])


def test_dropout_masks_and_saved_masks():
    def run(x, w, keep):
        y = conv(x, w) + w[0, 0, 0]
        return jnp.where(keep, jnp.tanh(y) * 2, 0), y > 0

    x, w = normal((2, 7, 7, 5), (1, 1, 5, 9))
    for shape in [(2, 7, 7, 9), (2, 1, 1, 9), (2, 1, 1, 1)]:
        keep = np.arange(np.prod(shape)).reshape(shape) % 3 > 0
        got, runs = run_fused(run, x, w, keep)
        assert runs["fused_loop"] == 1
        assert errors(got, fresh(run)(x, w, keep)).max() < 1e-6


def test_the_statistics_of_millions_of_equal_terms():
    def means(x):
        y = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID")
        return y.mean((0, 1)), y.mean((1, 2))

    with jg.enabled():
        got, runs = run_counting(fresh(means), np.full((2, 2_000_000, 3), 0.1, np.float32))
    assert runs["fused_loop/loop"] == 1
    np.testing.assert_allclose(np.concatenate(got), 0.1, rtol=1e-6)


def test_float64_and_small_arrays_stay_with_xla():
    function = block(NORMS["batch"], jax.nn.relu, 3)
    with jax.enable_x64(True):
        assert "fused_loop" not in lowered(function, *block_inputs(3, "float64"))
    with jg.enabled():
        assert "fused_loop" not in fresh(function).lower(*block_inputs(3)).as_text()
        large = block_inputs(3, size=(4, 16, 16))
        assert "fused_loop" in fresh(function).lower(*large).as_text()
