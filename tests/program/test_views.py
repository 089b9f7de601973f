"""Loops read views where their elements lie, write into concatenations, and take maxima."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.fusion import (
    conv,
    errors,
    fresh,
    fusing_at_any_size,
    lowered,
    normal,
    run_fused,
    with_vjp,
)
from support.interpreter import in_float64

import jax_gradops as jg
from jax_gradops._program.ir.graph import Value
from jax_gradops._program.ir.strides import strided

VIEWS = {
    "slice": lambda y: y[1:, 2:, 1:-1, 5:30],
    "strided": lambda y: y[:, ::2, 1::3],
    "split": lambda y: jnp.split(y, 2, -1)[1],
    "channels": lambda y: jnp.concatenate([jnp.concatenate([y, y[..., 3:20]], -1), y[..., 9:]], -1),
    "rows": lambda y: jnp.concatenate([y[:, :3], y], 1),
    "examples": lambda y: jnp.concatenate([y, y[:1]]),
    "skip": lambda y: jnp.concatenate([y[:, :4, :6], y[:, :2, :3].repeat(2, 1).repeat(2, 2)], -1),
    "transpose": lambda y: y[:, :, :7].swapaxes(1, 2) + y[:, :, 2:],
    "long lines": lambda y: jnp.tile(y.reshape(3, 1, 1, -1), (1, 2, 1, 3))[..., 7:],
}
MOVES = r"stablehlo\.(concatenate|slice|transpose)"


def norm(y):
    centred = y - y.mean((0, 1, 2))
    return jnp.tanh(centred * lax.rsqrt(jnp.square(centred).mean((0, 1, 2)) + 1))


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_not_copied(name):
    def layers(x, w):
        return norm(VIEWS[name](conv(x, w)))

    arrays = normal((3, 7, 9, 4), (1, 1, 4, 40))
    text = lowered(layers, *arrays)
    assert "pieces" in text and not re.search(MOVES, text)
    got, _ = run_fused(with_vjp(layers), *arrays)
    assert errors(got, in_float64(with_vjp(layers), *arrays)).max() < 5e-6


def test_a_dense_block_joins_nothing_and_sums_each_channel_once():
    def block(x, *weights):
        for w in weights:
            mean, square = x.mean((0, 1, 2)), jnp.square(x).mean((0, 1, 2))
            y = conv(jax.nn.relu((x - mean) * lax.rsqrt(square - mean**2 + 1)), w / 8)
            x = jnp.concatenate([x, y], -1)
        return jnp.tanh(x * x.mean((0, 1, 2)))

    arrays = normal((2, 6, 6, 32), *((1, 1, 32 + 16 * n, 16) for n in range(3)))
    text = lowered(block, *arrays)
    assert not re.search(r"concatenate.*x6x6x", text)
    assert len(re.findall(r"fused_loop.*-> \(?tensor<16xf32>", text)) == 3
    got, _ = run_fused(with_vjp(block), *arrays)
    assert errors(got, in_float64(with_vjp(block), *arrays)).max() < 5e-6


def branches(y, w):
    return [norm(y), norm(conv(y, w[:, :, :, :24])), conv(y, w[:, :, :, :16])]


def channels_first(y, w):
    layers = (
        lax.conv(y, own.reshape(-1, 7, 1, 1), (1, 1), "SAME")
        for own in (w[0, 0, :7, :4], w[0, 0, :7, 4:7])
    )
    return [jnp.tanh(own - own.mean((0, 2, 3), keepdims=True)) for own in layers]


JOINS = {
    "branches": (branches, -1),
    "rows": (lambda y, w: [norm(y), norm(conv(y, w))], 1),
    "examples": (lambda y, w: [norm(conv(y, w)), y], 0),
    "channels first": (channels_first, 1),
}


@pytest.mark.parametrize("name", JOINS)
def test_loops_write_a_concatenation_that_a_layer_reads(name):
    parts_of, axis = JOINS[name]

    def layers(x, up, w):
        joined = jnp.concatenate(parts_of(conv(x, up), w / 6), axis)
        return conv(joined, jnp.ones((1, 1, joined.shape[-1], 2)))

    arrays = normal((3, 7, 9, 4), (1, 1, 4, 40), (1, 1, 40, 40))
    text = lowered(layers, *arrays)
    assert "parts" in text and "concatenate" not in re.findall(MOVES, text)
    got, _ = run_fused(with_vjp(layers), *arrays)
    assert errors(got, in_float64(with_vjp(layers), *arrays)).max() < 5e-6


REPEATS = {
    "rows, then columns": lambda y: y.repeat(2, 1).repeat(2, 2),
    "columns, then rows": lambda y: y.repeat(3, 2).repeat(2, 1),
    "at once": lambda y: jnp.tile(y[:, :, None, :, None], (2, 1, 2, 1)).reshape(3, 8, 10, -1),
    "columns": lambda y: y.repeat(3, 2),
}


@pytest.mark.parametrize("name", REPEATS)
def test_a_u_nets_repeat_is_written_into_its_join_and_summed_from_there(name):
    def decoder(x, up, w):
        repeated = REPEATS[name](norm(conv(x, up)))
        skip = jnp.broadcast_to(x[:, :1, :1], (*repeated.shape[:3], 4))
        return conv(jnp.concatenate([norm(conv(skip, up[..., :16])), repeated], -1), w)

    arrays = normal((3, 4, 5, 4), (1, 1, 4, 40), (1, 1, 56, 2))
    text = lowered(with_vjp(decoder), *arrays)
    # The repeats are an axis of their own in any array that XLA would make or sum.
    assert "concatenate" not in re.findall(MOVES, text)
    assert not re.search(r"<3x(\d+x){3,}40xf32", text)
    got, _ = run_fused(with_vjp(decoder), *arrays)
    assert errors(got, in_float64(with_vjp(decoder), *arrays)).max() < 5e-6


def test_a_skip_is_written_for_its_pool_and_into_its_join():
    def u_net(x, up, w):
        skip = norm(conv(x, up))
        pooled = lax.reduce_window(skip, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        deep = norm(conv(pooled, w[:, :, :40]))
        return conv(jnp.concatenate([skip, deep.repeat(2, 1).repeat(2, 2)], -1), w)

    arrays = normal((3, 6, 8, 4), (1, 1, 4, 40), (1, 1, 64, 24))
    with fusing_at_any_size():
        joining = [own.fused for own in jg.explain(u_net, *arrays) if "concatenate" in own.fused]
    assert ["tanh" in own for own in joining] == [True, False]
    got, _ = run_fused(with_vjp(u_net), *arrays)
    assert errors(got, in_float64(with_vjp(u_net), *arrays)).max() < 5e-6


def test_a_gates_gradient_is_written_where_the_layer_reads_it():
    def gated(x, w):
        return jax.nn.glu(conv(x, w) + 1)

    arrays = normal((3, 7, 9, 4), (1, 1, 4, 48))
    assert not re.search(MOVES, lowered(with_vjp(gated), *arrays))
    got, _ = run_fused(with_vjp(gated), *arrays)
    assert errors(got, in_float64(with_vjp(gated), *arrays)).max() < 5e-6


def test_a_moved_view_has_the_elements_that_numpy_finds():
    rng, found = np.random.default_rng(0), 0

    def places(first, loops):
        return first + sum(np.ix_(*(np.arange(length) * step for length, step in [(1, 0), *loops])))

    for _ in range(3000):
        walk = [(int(rng.choice([1, 2, 3, 4, 6])), int(rng.integers(0, 50))) for _ in range(3)]
        sizes, steps = (
            rng.choice(own, 2).tolist() for own in ([1, 2, 3, 4, 6], [0, 1, 2, 3, 4, 6, 12])
        )
        view, elements = (
            strided(Value, sizes, steps)._replace(first=int(rng.integers(4))),
            places(7, walk).ravel(),
        )
        wanted = places(view.first, zip(sizes, steps, strict=True)).ravel()
        if wanted.max() < elements.size and (moved := view.moved(Value, walk, 7)):
            got = places(moved.first, [loop for axis in moved.axes for loop in axis])
            assert got.ravel().tolist() == elements[wanted].tolist()
            found += 1
    assert found > 500


@pytest.mark.parametrize("axes", [(3,), (1, 2), (0, 1, 2), (0, 2), None], ids=str)
def test_maxima_keep_ties_and_nan(axes):
    def softmax(x, w):
        y = jnp.tanh(conv(x, w))
        return jnp.exp(y - y.max(axes, keepdims=True))

    x, w = np.round(normal((3, 7, 9, 20))[0]), np.eye(20, dtype=np.float32)[None, None]
    assert "maxima" in lowered(softmax, x, w)
    assert (
        errors(run_fused(with_vjp(softmax), x, w)[0], fresh(with_vjp(softmax))(x, w)).max() < 5e-6
    )
    x[1, 2, 3] = np.nan
    assert errors(run_fused(softmax, x, w)[0], fresh(softmax)(x, w)).max() < 5e-6
