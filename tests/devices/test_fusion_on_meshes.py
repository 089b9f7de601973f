"""With the batch sharded, a step gets the loops, products and chains that it gets on one device."""

import contextlib
import functools
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support.compare import assert_equal
from support.devices import DEVICES, exchanges, make_mesh, on_four_devices, place
from support.fusion import conv, errors, fresh, fusing_at_any_size, normal
from support.runs import calls_per_pass, run_counting

import jax_gradops as jg

OPTIONS = {"least_elements": 300, "band_bytes": 2000}
ADAM = optax.adam(1e-2, eps=1e-2)


def norm(y, axes):
    return (y - y.mean(axes, keepdims=True)) * lax.rsqrt(y.var(axes, keepdims=True) + 1e-3)


def loss(weights, x):
    up, taps, down, bias = weights
    y = jax.nn.silu(norm(conv(x, up), (0, 1, 2)) + bias)
    y = jax.nn.relu(norm(conv(y, taps, feature_group_count=12), (0, 1, 2)))
    y = lax.reduce_window(y, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    y = y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True))
    y = jnp.tanh(norm(y @ down, -1))
    return jnp.square(y - 0.5).mean()


def step(weights, x):
    return jax.value_and_grad(loss)(weights, x)


def in_scan(weights, x):
    return lax.scan(lambda _, own: (None, step(weights, own)), None, jnp.stack([x, -x]))[1]


def inputs():
    *weights, x = normal((3, 3, 4, 12), (3, 3, 1, 12), (12, 6), (12,), (8, 10, 6, 4))
    return weights, x


@functools.cache
def on_one_device(program):
    with fusing_at_any_size(**OPTIONS):
        _, runs = run_counting(fresh(program), *inputs())
    return jax.device_get(fresh(program)(*inputs())), calls_per_pass(runs)


def sharded(mesh, spec=P("data")):  # noqa: B008
    weights, x = inputs()
    return place(mesh, weights, [P()] * 4), *place(mesh, [x], [spec])


@pytest.mark.parametrize(
    ("kinds", "program"),
    [(["Auto"], step), (["Explicit"], step), (["Explicit"] * 2, step), (["Auto"], in_scan)],
    ids=["automatic", "explicit", "two axes", "scan"],
)
@on_four_devices
def test_the_same_kernels_run_and_nothing_is_gathered(kinds, program):
    (want, alone), mesh = on_one_device(program), make_mesh(*kinds)
    arrays = sharded(mesh, P(mesh.axis_names))
    context = jax.set_mesh(mesh) if "Explicit" in kinds else contextlib.nullcontext()
    with context, fusing_at_any_size(**OPTIONS):
        compiled = fresh(program).lower(*arrays).compile()
        listed = Counter(own.operation for own in jg.explain(program, *arrays))
    got, runs = run_counting(compiled, *arrays)
    assert {"chain", "fused_loop"} <= alone.keys() and listed["fused_loop"] > 0
    assert calls_per_pass(runs) == {name: DEVICES * count for name, count in alone.items()}
    assert {name for name, _ in exchanges(compiled)} == {"all-reduce"}
    # The statistics are the whole batch's, or these would differ by a tenth.
    assert errors(got, want).max() < 1e-5


@on_four_devices
def test_a_half_types_sum_is_rounded_once():
    def total(x, w):
        return (conv(x, w) * x).sum((0, 1, 2))

    x = np.ones((8, 13, 10, 4), jnp.bfloat16)
    x[0, 0, 0], x[2, 0, 0], x[4, 0, 0] = 2, 2, 2
    w = np.eye(4, dtype=x.dtype)[None, None]
    with fusing_at_any_size():
        got, runs = run_counting(fresh(total), *place(make_mesh("Auto"), [x, w], [P("data"), P()]))
    assert runs["fused_loop/loop"] == DEVICES
    assert_equal(got, np.full(4, 8 * 13 * 10 + 9).astype(x.dtype))


@pytest.mark.parametrize("spec", [P(None, "data"), P("data", "model"), P()], ids=str)
@on_four_devices
def test_other_shardings_get_no_loop(spec):
    arrays = sharded(make_mesh("Auto", "Auto"), spec)
    with fusing_at_any_size(**OPTIONS):
        text = fresh(step).lower(*arrays).as_text()
    assert "gradops_conv" in text and not re.search("gradops_(fused_loop|chain)", text)


def two_views(weights, x):
    return step(weights, jnp.concatenate([x, -x]))


@pytest.mark.parametrize("program", [in_scan, two_views])
@on_four_devices
def test_users_get_as_many_loops_on_either_kind_of_axis(program):
    weights, x = inputs()[0], normal((8, 40, 40, 4))[0]

    def count_loops(*arrays):
        with jg.enabled():
            return fresh(program).lower(*arrays).as_text().count("@gradops_fused_loop")

    alone = count_loops(weights, x)
    for kind in ("Auto", "Explicit"):
        with jax.set_mesh(mesh := make_mesh(kind)):
            arrays = place(mesh, weights, [P()] * 4), *place(mesh, [x], [P("data")])
            assert count_loops(*arrays) == alone > 0, kind


def modern_step(state, x, key):
    """With dropout, views, a concatenation that a layer reads, and Adam."""

    def loss(weights):
        a, b = jnp.split(conv(x, weights[0]), 2, -1)
        kept = jax.random.bernoulli(key, 0.75, a.shape)
        y = jnp.concatenate([jnp.where(kept, jnp.tanh(a), 0), norm(b, (0, 1, 2))], -1)
        return jnp.square(conv(y, weights[1]) - 0.5).mean()

    weights, moments = state
    updates, moments = ADAM.update(jax.grad(loss)(weights), moments)
    return optax.apply_updates(weights, updates), moments


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "sharded state"])
@on_four_devices
def test_so_do_random_bits_views_and_the_optimiser(kind):
    *weights, x = normal((4, 4, 4, 32), (4, 4, 32, 4), (8, 10, 6, 4))
    arrays = (weights, ADAM.init(weights)), x, jax.random.key(1)
    with fusing_at_any_size(least_elements=300):
        alone = fresh(modern_step).lower(*arrays).as_text()
    want, mesh = fresh(modern_step)(*arrays), make_mesh(kind.replace("sharded state", "Auto"))

    def spread(array):
        is_sharded = array is x or (kind == "sharded state" and array.ndim)
        return place(mesh, [array], [P("data") if is_sharded else P()])[0]

    arrays = jax.tree.map(spread, arrays)
    context = jax.set_mesh(mesh) if kind == "Explicit" else contextlib.nullcontext()
    with context, fusing_at_any_size(least_elements=300):
        lowered = fresh(modern_step).lower(*arrays)
    compiled = lowered.compile()
    assert errors(compiled(*arrays), want).max() < 1e-4
    if kind != "sharded state":
        assert {name for name, _ in exchanges(compiled)} == {"all-reduce"}
        for word in ("gradops_fused_loop", "pieces =", "parts ="):
            assert lowered.as_text().count(word) == alone.count(word) > 0, word
        assert "threefry" not in lowered.as_text()


def dropped(y, key):
    return jnp.where(jax.random.bernoulli(key, 0.75, y.shape), jnp.tanh(y), 0)


def in_two_steps(x, w, key):
    def loss(w):
        keys = jax.random.split(key)
        return lax.scan(lambda y, own: (dropped(conv(y, w), own), None), x, keys)[0].sum()

    return jax.grad(loss)(w)


def by_example(x, w, key):
    return jax.vmap(dropped)(conv(x, w), jax.reshard(jax.random.split(key, 8), P("data")))


def channels_first(x, w, key):
    def loss(w):
        y = jnp.tanh(norm(conv(x, w, numbers=("NCHW", "HWIO", "NCHW")), (0, 2, 3)))
        y = jnp.concatenate([y[:, :2], y[:, 2:] ** 2], 1)
        return jnp.square(conv(y, w, numbers=("NCHW", "HWIO", "NCHW"))).mean()

    return jax.grad(loss)(w)


def with_noise(x, w, key):
    return conv(x + jax.random.normal(key, x.shape), w)


@pytest.mark.parametrize("program", [with_noise, in_two_steps, by_example, channels_first])
@on_four_devices
def test_explicit_types_make_xla_gather_nothing(program):
    arrays = *normal((8, 4, 6, 4), (3, 3, 4, 4)), jax.random.key(1)
    with jax.set_mesh(mesh := make_mesh("Explicit")):
        arrays = place(mesh, arrays, [P("data"), P(), P()])
        want = fresh(program)(*arrays)
        with fusing_at_any_size(least_elements=300, moves=True):
            lowered = fresh(program).lower(*arrays)
        compiled = lowered.compile()
        assert "fused_loop" in lowered.as_text() or program is with_noise
        assert "channels_first = true" not in lowered.as_text()
        assert {name for name, _ in exchanges(compiled)} <= {"all-reduce"}
        assert errors(compiled(*arrays), want).max() < 1e-5


@on_four_devices
def test_empty_arrays_beside_a_sharded_batch():
    def total(w, x):
        y = jnp.tanh(conv(x, w))
        y = jnp.concatenate([jnp.sin(y[:, :0]), y], 1)
        return jnp.square(jnp.pad(y, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")).sum()

    arrays = place(make_mesh("Auto"), normal((1, 3, 4, 16), (8, 1, 32, 4)), [P(), P("data")])
    with fusing_at_any_size():
        got, runs = run_counting(fresh(jax.grad(total)), *arrays)
    assert runs["fused_loop/loop"] > 0
    assert errors(got, fresh(jax.grad(total))(*arrays)).max() < 1e-5
