"""Attention runs as product chains, however it is written."""

import math
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import PartitionSpec as P
from support.backends import using_isa
from support.compare import assert_same_bits
from support.devices import DEVICES, exchanges, make_mesh, on_four_devices, place
from support.fusion import conv, errors, fresh, normal, run_enabled, with_vjp
from support.interpreter import in_float64
from support.runs import exported, run_counting

import jax_gradops as jg
from jax_gradops import _cpu
from jax_gradops._ops.loop import generated
from jax_gradops._program.attention import emit

BATCH, TOKENS, HEADS, DEPTH = 4, 53, 2, 12
CAUSAL = np.tril(np.ones((TOKENS, TOKENS), bool))
PRESENT = np.arange(TOKENS) < np.array([53, 40, 17, 30])[:, None, None, None]
KEY = jax.random.key(0)


def by_hand(q, k, v, scores=lambda s: s):
    q, k, v = (own.swapaxes(1, 2).reshape(-1, own.shape[1], DEPTH) for own in (q, k, v))
    logits = (q @ k.mT / math.sqrt(DEPTH)).reshape(-1, HEADS, q.shape[1], k.shape[1])
    return jax.nn.softmax(scores(logits)).reshape(-1, q.shape[1], k.shape[1]) @ v


def keys_first(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhkq", q, k), axis=2)
    return jnp.einsum("bhkq,bkhd->bhdq", weights, v)


def with_its_weights(q, k, v):
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    weights = jax.nn.softmax(logits)
    extra = weights.mean(1).sum(1) + jax.nn.logsumexp(logits, -1).mean(1) / 4
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v) + extra[..., None, None]


def in_windows(scores):
    masks = -100.0 * ~(CAUSAL & PRESENT[:2])
    return (scores.reshape(-1, 2, *scores.shape[1:]) + masks).reshape(scores.shape)


def in_equinox(q, k, v):
    attend = partial(eqx.nn._attention.dot_product_attention, mask=CAUSAL)
    return jax.vmap(jax.vmap(attend, 1, 1))(q, k, v)


DROPPING = {"dropout_rng": KEY, "dropout_rate": 0.25, "deterministic": False}
FORMS = {
    "flax": nn.dot_product_attention,
    "masked": partial(nn.dot_product_attention, mask=CAUSAL & PRESENT),
    "learned bias": lambda q, k, v: nn.dot_product_attention(
        q, k, v, q[0, :, 0, :1] * k[0, :, 0, 0]
    ),
    "jax.nn": partial(jax.nn.dot_product_attention, is_causal=True),
    "shared keys": lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1]),
    "cross": lambda q, k, v: by_hand(q.repeat(9, 1)[:1, :400], k[:1, 3:], v[:1, 3:]),
    "many keys": lambda q, k, v: by_hand(q[:1], k[:1].repeat(9, 1), v[:1].repeat(9, 1)),
    "capped": partial(by_hand, scores=lambda s: 3 * jnp.tanh(s / 3) - 1e4 * ~PRESENT),
    "windows": partial(by_hand, scores=in_windows),
    "where": lambda q, k, v: (
        jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k), where=CAUSAL) @ v.swapaxes(1, 2)
    ),
    "equinox": in_equinox,
    "keys first": keys_first,
    "with its weights": with_its_weights,
    "checkpoint": jax.checkpoint(nn.dot_product_attention),
}


def after_a_layer(attend):
    def layers(x, w):
        joined = conv(x, w / 3, numbers=("NWC", "WIO", "NWC")).reshape(*x.shape[:2], HEADS, -1)
        # The backward pass then has to wait for the forward pass.
        return jnp.sin(attend(*jnp.split(joined, 3, -1)))

    return layers


def inputs(dtype="float32", tokens=TOKENS):
    return normal((BATCH, tokens, 8), (1, 8, 3 * HEADS * DEPTH), dtype=dtype)


@pytest.mark.parametrize("name", FORMS)
def test_the_result_and_the_gradients(name, monkeypatch):
    monkeypatch.setattr(emit, "BLOCK_BYTES", 1)  # Several blocks, and a shorter last one.
    function = with_vjp(after_a_layer(FORMS[name]))
    got, runs = run_enabled(function, *inputs())
    assert runs["product_chain"] >= 2
    assert errors(got, in_float64(function, *inputs())).max() < 5e-6


@pytest.mark.parametrize("is_shared", [False, True])
def test_dropout_has_stock_jaxs_mask(is_shared):
    attend = partial(nn.dot_product_attention, broadcast_dropout=is_shared, **DROPPING)
    function = with_vjp(after_a_layer(attend))
    got, runs = run_enabled(function, *inputs())
    assert runs["product_chain"] == 2
    assert errors(got, fresh(function)(*inputs())).max() < 5e-6


@pytest.mark.parametrize(
    ("dtype", "name"), [("bfloat16", "masked"), ("float16", "masked"), ("bfloat16", "jax.nn")]
)
def test_half_types_are_as_precise_as_in_stock_jax(dtype, name):
    function, arrays = with_vjp(after_a_layer(FORMS[name])), inputs(dtype)
    (got, runs), want = run_enabled(function, *arrays), in_float64(function, *arrays)
    assert runs["product_chain"] == 2
    # The largest error of either side is a matter of luck, so compare their norms.
    results = map(jax.tree.leaves, (want, got, fresh(function)(*arrays)))
    for exact, *both in zip(*results, strict=True):
        ours, stock = (np.linalg.norm(np.float64(own) - exact) for own in both)
        assert ours <= 1.2 * stock


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_score_equals_its_stored_copy(dtype):
    def attend(q, k, v):
        return by_hand(
            q,
            k,
            v,
            lambda s: jnp.where(s >= jax.lax.top_k(s, 1)[0], s - s.max(1, keepdims=True), -jnp.inf),
        )

    got, runs = run_enabled(with_vjp(after_a_layer(attend)), *inputs(dtype))
    assert runs["product_chain"] >= 2
    assert all(np.isfinite(np.float32(own)).all() for own in jax.tree.leaves(got))


def test_few_queries_of_many_heads_take_no_more_memory_than_in_stock_jax():
    def loss(x, w, q, k):
        return jnp.sin(jax.nn.dot_product_attention(q * conv(x, w).sum(), k, -k)).sum()

    arrays = normal((1, 2, 2, 2), (1, 1, 2, 2), (1, 16, 16, 128), (1, 2048, 1, 128))
    stock = fresh(jax.grad(loss, (2, 3))).lower(*arrays).compile().memory_analysis()
    with jg.enabled():
        ours = fresh(jax.grad(loss, (2, 3))).lower(*arrays).compile().memory_analysis()
    assert ours.temp_size_in_bytes <= 1.5 * stock.temp_size_in_bytes


def test_nan_stays_behind_a_mask_and_a_row_without_keys_is_as_in_stock_jax():
    mask = PRESENT & (np.arange(TOKENS) != 5)[:, None]

    def attend(q, k, v):
        k = jnp.where(PRESENT[:, 0, 0, :, None, None], k, jnp.nan)
        return by_hand(q, k, v, lambda scores: jnp.where(mask, scores, -jnp.inf))

    got, runs = run_enabled(after_a_layer(attend), *inputs())
    assert runs["product_chain"] == 1
    assert (np.isnan(got).any(-1) == (np.arange(TOKENS) == 5)).all()
    assert errors(got, fresh(after_a_layer(attend))(*inputs())).max() < 5e-6


def test_the_scores_are_never_whole():
    x, w = inputs(tokens=2048)
    with jg.enabled():
        compiled = fresh(with_vjp(after_a_layer(nn.dot_product_attention))).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < BATCH * HEADS * 2048**2 / 2


def test_every_instruction_set_runs_it_and_an_export_gives_the_same_bits():
    function = with_vjp(after_a_layer(FORMS["masked"]))
    want = in_float64(function, *inputs())
    for isa in (name for name in _cpu.isas() if not name.endswith("bf16")):
        with using_isa(isa), jg.enabled():
            stored = jax.jit(exported(fresh(function), *inputs()))
            got, runs = run_counting(stored, *inputs())
            assert runs["product_chain/product_chain"] == 2
            generated.keep(0)
            again, runs = run_counting(stored, *inputs())
        assert runs["product_chain/interpreted_product_chain"] == 2
        assert errors(got, want).max() < 5e-6
        jax.tree.map(assert_same_bits, got, again)


@pytest.mark.parametrize(
    "attend",
    [
        partial(by_hand, scores=lambda scores: scores + scores.mT),
        lambda q, k, v: jax.nn.softmax(q.reshape(-1, DEPTH) @ k[0].reshape(-1, DEPTH).T, 0),
        lambda q, k, v: jnp.tanh(jnp.einsum("bqhd,bkhd->bhqk", q, k)) @ v.swapaxes(1, 2),
    ],
    ids=["symmetric", "no values", "no softmax"],
)
def test_near_misses_are_right(attend):
    function = with_vjp(after_a_layer(attend))
    assert errors(run_enabled(function, *inputs())[0], fresh(function)(*inputs())).max() < 2e-5


@on_four_devices
def test_each_device_takes_its_examples():
    function = with_vjp(after_a_layer(FORMS["masked"]))
    arrays = place(make_mesh("Auto"), inputs(), [P("data"), P()])
    with jg.enabled():
        compiled = fresh(function).lower(*arrays).compile()
    got, runs = run_counting(compiled, *arrays)
    assert runs["product_chain/product_chain"] == 2 * DEVICES
    assert {name for name, _ in exchanges(compiled)} == {"all-reduce"}
    assert errors(got, fresh(function)(*inputs())).max() < 5e-6
