"""`compare` accepts what rounding explains, and nothing else."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.fusion import fusing_at_any_size
from support.runs import run_counting

import jax_gradops as jg
from jax_gradops import comparison
from jax_gradops._core.switches import switches, taking_over
from jax_gradops._tools import noise

rng = np.random.default_rng(0)
X = jnp.asarray(rng.standard_normal((4, 16, 16, 32), np.float32))
WEIGHTS = jnp.asarray(rng.standard_normal((40, 3, 3, 32, 32), np.float32) / 12)
conv = partial(
    lax.conv_general_dilated,
    window_strides=(1, 1),
    padding="SAME",
    dimension_numbers=("NHWC", "HWIO", "NHWC"),
)


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(comparison, "_SECONDS", 0)


def test_a_deep_relu_network_agrees():
    def layer(x, w):
        y = conv(x, w)
        return jax.nn.relu((y - y.mean((0, 1, 2))) / y.std((0, 1, 2))), None

    x = X[:2, :8, :8, :16]
    gradient = jax.grad(lambda weights, x: (lax.scan(layer, x, weights)[0] * x).sum())
    with fusing_at_any_size():
        report, runs = run_counting(lambda: jg.compare(gradient, WEIGHTS[..., :16, :16], x))
    assert any(name.startswith("conv_weight_grad") for name in runs)
    assert report.agrees and not report.remedies, report
    # No fixed tolerance that would accept this could find the fault below.
    assert report[0].floor > 1e-3
    assert "The results agree" in str(report)
    assert all(own > 0 for own in (*report.stock, *report.enabled))


def faulty(factor, is_planted):
    """The identity, but for a gradient that `enable()` seems to get wrong."""

    @jax.custom_vjp
    def identity(x):
        return x

    def backward(_, dy):
        return (dy * factor if taking_over.value and is_planted(switches.value) else dy,)

    identity.defvjp(lambda x: (x, None), backward)
    return identity


@pytest.mark.parametrize(
    ("factor", "is_planted", "remedies"),
    [
        (1.01, lambda on: on.fuse, ("fuse=False",)),
        (np.nan, lambda on: on.fuse or on.winograd, ("winograd=False, fuse=False",)),
    ],
    ids=["1%", "NaN"],
)
def test_a_fault_in_one_layer_of_a_smooth_network_is_found(factor, is_planted, remedies):
    def loss(weights, x):
        x = jnp.tanh(conv(x, weights["first"]))
        return (jnp.tanh(conv(x, faulty(factor, is_planted)(weights["second"]))) ** 2).mean()

    report = jg.compare(jax.grad(loss), {"first": WEIGHTS[0], "second": WEIGHTS[1]}, X)
    rows = [(row.path, row.agrees) for row in report]
    assert rows == [("result['second']", False), ("result['first']", True)]
    assert report[0].difference == pytest.approx(0.01 if factor == 1.01 else np.inf, rel=0.02)
    assert (report.agrees, report.remedies) == (False, remedies)
    assert f"enable({remedies[0]})" in str(report)


@pytest.mark.parametrize("factor", [0, 1, 1.5])
def test_updated_weights_do_not_hide_a_fault(factor):
    def step(w, x):
        gradient = jax.grad(lambda w: (jnp.tanh(conv(x, w)) ** 2).mean())(w)
        return w - 1e-3 * gradient * (factor if taking_over.value else 1)

    assert jg.compare(step, WEIGHTS[0], X).agrees == (factor == 1)


def test_results_that_are_all_nan_are_pointed_out():
    assert "1 of 1 results hold nothing but NaN" in str(jg.compare(conv, X * np.nan, WEIGHTS[0]))


def test_mixed_precision_agrees_but_for_stock_jaxs_sums():
    def loss(w, table, x):
        y = conv(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16))
        rows = table.astype(jnp.bfloat16)[np.zeros(1024, int)]
        return (jnp.tanh(y).astype(jnp.float32) ** 2).mean() + rows.astype(jnp.float32).sum()

    with jg.enabled(winograd=False):
        report = jg.compare(jax.grad(loss, (0, 1)), WEIGHTS[0], X[0, 0], X)
    assert [(row.path, row.agrees) for row in report] == [("result[1]", False), ("result[0]", True)]
    assert "half type" in str(report)


def test_it_uses_the_options_in_force_and_leaves_everything_as_it_was():
    seen, count = [], jax.new_ref(jnp.zeros(3))

    @partial(jax.jit, donate_argnums=0, static_argnames="name")
    def step(w, key, name):
        jax.debug.callback(partial(seen.append, (taking_over.value, switches.value.fuse)))
        count[...] += 1
        return {name: w + 1, "key": jax.random.fold_in(key, 1), "best": w.argmax()}

    w, name = X + 0, "a_long_name_" * 20
    with jg.enabled(fuse=False):
        report = jg.compare(step, w, jax.random.key(0), name=name)
    assert set(seen) == {(False, False), (True, False)} and not taking_over.value
    assert report.agrees and len(report) == 4
    np.testing.assert_array_equal(w, X)
    np.testing.assert_array_equal(count[...], 0)
    assert "None of our kernels ran" in str(report)
    assert max(map(len, str(report).split("\n"))) <= 100 and name in report.table()


def test_updates_in_place_are_results():
    def step(state):
        state["w"] = 2 * state["w"]

    assert [row.path for row in jg.compare(step, {"w": X})] == ["args[0]['w']"]


def test_bad_arguments():
    with pytest.raises(TypeError, match="the jitted function"):
        jg.compare(jax.jit(jnp.sin).lower(X).compile(), X)
    with pytest.raises(ValueError, match="nothing can be compared"):
        jg.compare(lambda x: None, X)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_nudge_is_one_unit_in_the_last_place(dtype):
    kept = [0, np.inf, np.nan]
    x = jnp.asarray(
        np.array([*kept, *rng.uniform(1.1, 1.9, 50) * 2.0 ** rng.integers(-9, 9, 50)], dtype)
    )
    bits = f"int{8 * x.dtype.itemsize}"
    moves = np.asarray(noise.nudged(x, noise.epsilon(dtype), rng)).view(bits) - np.asarray(x).view(
        bits
    )
    assert not moves[:3].any() and set(moves[3:]) == {-1, 1}
    labels = np.array([0, 1], dtype)
    assert [own is x for own in noise.movable([x, jnp.asarray(labels)])] == [True]
