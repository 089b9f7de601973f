"""The names of layers in `explain`, and of kernels and scopes in a compiled program."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_gradops as jg
from jax_gradops._tools.scopes import layer_of

X, W = jnp.ones((4, 16, 16, 32)), jnp.ones((3, 3, 32, 32))


def with_lax(x, w):
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")


def with_operators(x, w):
    return jg.max_pool(jg.conv(x, w, padding=1), 2, stride=1, padding="SAME")


def gradient(layer, wrap=lambda f: f):
    @jax.named_scope("net")
    def loss(x, w):
        return (wrap(jax.named_scope("stem")(layer))(x, w) ** 2).sum()

    return jax.grad(loss, (0, 1))


WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda x, w: jax.vmap(f, (0, None))(x[None], w),
    "scan": lambda f: lambda x, w: lax.scan(lambda x, _: (f(x, w), None), x, length=2)[0],
    "cond": lambda f: lambda x, w: lax.cond(x.sum() > 0, f, lambda x, w: x, x, w),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("layer", [with_lax, with_operators])
def test_steps_have_their_layers_names_under_any_transformation(layer, wrap):
    with jg.enabled():
        steps = jg.explain(gradient(layer, wrap), X, W)
    assert {step.layer for step in steps if not step.fused} == {"net/stem"}
    assert str(steps).startswith("layer ")


@pytest.mark.parametrize(
    ("stack", "layer"),
    [
        ("jit(step)/transpose(jvp(Net))/Conv_0/jit(relu)", "Net/Conv_0"),
        ("jit(<lambda>)/transpose(jvp(jit(f)))/vmap()", ""),
        ("jit(f)/transpose(jvp(a))/b/jvp(a)/b/checkpoint/rematted_computation/c", "a/b/c"),
        ("jvp(a)/while/body/closed_call/cond/branch_1_fun/b/ij,jk->ik", "a/b"),
        ("jvp(while)/body/b", "b"),
        ("body/cond/meanwhile/body", "body/cond/meanwhile/body"),
        ("jvp(block)/block/layer(3)", "block/block/layer(3)"),
        ("vmap(encoder/stem)/conv", "encoder/stem/conv"),
    ],
)
def test_only_jaxs_own_scopes_are_dropped(stack, layer):
    assert layer_of(stack) == layer


def test_flax_names_its_layers():
    nn = pytest.importorskip("flax.linen")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Conv(32, (1, 1), name="head")(nn.Conv(32, (3, 3))(x))

    parameters = jax.eval_shape(Net().init, jax.random.key(0), X)
    assert [step.layer for step in jg.explain(Net().apply, parameters, X)] == [
        "Net/Conv_0",
        "Net/head",
    ]


def test_equinox_names_its_classes():
    eqx = pytest.importorskip("equinox")
    layer = eqx.nn.Conv2d(16, 16, 3, key=jax.random.key(0))
    assert [step.layer for step in jg.explain(jax.vmap(layer), X)] == ["eqx.nn.Conv"]


def test_a_long_explanation_prints_a_summary():
    def network(x, w):
        for depth in range(25):
            x = jax.named_scope(f"block_{depth}")(with_operators)(x, w)
        return x

    steps = jg.explain(network, X, W)
    assert [line.split()[:2] for line in str(steps).splitlines()[1:]] == [
        ["25", "conv_forward"],
        ["25", "max_pool"],
        ["50", "steps,"],
    ]
    assert ".table()" in str(steps)
    assert len(steps.table().splitlines()) == 51
    assert "block_24" in steps.table()


@pytest.mark.parametrize("layer", [with_lax, with_operators])
def test_kernels_have_their_operations_names_and_each_scope_once(layer):
    with jg.enabled(fuse=False):
        program = jax.jit(gradient(layer)).lower(X, W).compile().as_text()
    calls = dict(re.findall(r'%gradops_(\w+)\S* = .* custom-call\(.*op_name="(.*?)"', program))
    passes = {"conv_forward", "conv_input_grad", "conv_weight_grad"}
    assert set(calls) == passes | {"max_pool_winners", "max_pool_scatter"}
    assert {(path.count("net"), path.count("stem")) for path in calls.values()} == {(1, 1)}
