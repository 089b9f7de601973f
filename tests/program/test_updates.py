"""An optimiser takes one pass over each large tensor, in place."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from support.fusion import conv, errors, normal
from support.runs import run_counting

import jax_gradops as jg

OPTIMISERS = {
    "adamw": optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(1e-2, eps=1e-3)),
    "momentum": optax.sgd(1e-2, 0.9),
    "rmsprop": optax.rmsprop(1e-2, eps=1e-3, momentum=0.5),
}


def training(optimiser):
    def loss(weights, x):
        y = jnp.tanh(conv(jnp.tanh(conv(x, weights[0] / 20)), weights[1] / 20))
        return jnp.square(y.mean((1, 2)) @ weights[2] - 1).mean()

    def step(state, x):
        weights, moments, average = state
        updates, moments = optimiser.update(jax.grad(loss)(weights, x), moments, weights)
        weights = optax.apply_updates(weights, updates)
        return weights, moments, optax.incremental_update(weights, average, 0.1)

    *weights, x = normal((3, 3, 48, 64), (3, 3, 64, 48), (48, 600), (2, 12, 12, 48))
    return step, lambda: jax.tree.map(jnp.array, (weights, optimiser.init(weights), weights)), x


@pytest.mark.parametrize(
    ("name", "form"),
    [*((name, "donated") for name in OPTIMISERS), ("adamw", "kept"), ("adamw", "scan")],
)
def test_it_is_stock_jaxs_update(name, form):
    step, first, x = training(OPTIMISERS[name])

    def compiled():
        def in_scan(state, x):
            return lax.scan(lambda own, x: (step(own, x), None), state, jnp.stack([x, -x]))[0]

        function = in_scan if form == "scan" else lambda *own: step(*own)
        return jax.jit(function, donate_argnums=(0,) * (form != "kept")).lower(first(), x).compile()

    with jg.enabled():
        ours = compiled()
    state = first()
    got, runs = run_counting(ours, state, x)
    assert errors(got, compiled()(first(), x)).max() < 1e-5
    loops = re.findall(
        r"= \((f32\[(?:[1,]*3,3,\d+,\d+|48,600)\]\S* ?){3,}\) custom-call", ours.as_text()
    )
    assert len(loops) == 3 and runs["fused_loop/loop"] >= 3
    assert not re.search(r"f32\[3,3,\d+,\d+\]\S* copy\(", ours.as_text())
    if form == "kept":
        assert errors(state, first()).max() == 0
