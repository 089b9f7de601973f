"""A channels-first network runs with its channels last, where that gains."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import fusion
from support.fusion import errors, fresh, fusing_at_any_size, normal, run_fused, with_vjp
from support.interpreter import in_float64

import jax_gradops as jg


def conv(x, w, **options):
    return fusion.conv(x, w, numbers=("NCHW", "OIHW", "NCHW"), **options)


def norm(y, axes):
    centred = y - y.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + 1)


def pool(y, start, operation):
    return lax.reduce_window(y, start, operation, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")


# Each takes and gives 8 channels.
BETWEEN = {
    "batch norm": lambda y: jax.nn.relu(norm(y, (0, 2, 3))),
    "group norm": lambda y: norm(y.reshape(len(y), 2, -1), 2).reshape(y.shape),
    "layer norm": lambda y: norm(y, 1),
    "gate": lambda y: y * jax.nn.sigmoid(y.mean((2, 3), keepdims=True)),
    "softmax": lambda y: jax.nn.softmax(y, 1),
    "rows": lambda y: y - y.max(3, keepdims=True),
    "max pool": lambda y: pool(y, -np.inf, lax.max),
    "average pool": lambda y: pool(y, 0.0, lax.add) / 9,
    "repeat": lambda y: y.repeat(2, 2).repeat(3, 3),
    "resize": lambda y: jax.image.resize(y, (*y.shape[:2], 12, 14), "nearest"),
    "join": lambda y: jnp.concatenate([y[:, 5:], jnp.tanh(y[:, :4]), y[:, 4:5]], 1),
    "examples": lambda y: jnp.concatenate([y, jnp.tanh(y)]),
    "crop and flip": lambda y: y[:, ::-1, 1:, :-1:2][:, :, ::-1],
    "pad": lambda y: jnp.tanh(
        jnp.pad(y[:, 2:], [(0, 0), (2, 0), (1, 2), (0, 1)], constant_values=1)
    ),
    "vmap": jax.vmap(lambda y: norm(y, (1, 2))),
}
# These need the images as they were, or in yet another order.
EDGES = {
    "opaque": jnp.sin,
    "shuffle": lambda y: y.reshape(len(y), 2, 4, *y.shape[2:]).swapaxes(1, 2).reshape(y.shape),
    "other channels": lambda y: y.reshape(len(y), 4, 12, 7).repeat(2, 1),
    "over the batch": lambda y: y - y.mean(0),
    "dense": lambda y: jnp.einsum("nchw,cd->ndhw", y, np.tri(8, dtype="f")),
    "across the cut": lambda y: norm(y.reshape(-1, 9), 1).reshape(y.shape),
}


def moved(function, *arrays):
    with fusing_at_any_size(moves=True):
        return fresh(function).lower(*arrays).as_text()


def transposes_images(text):
    """Whether XLA transposes an array that has 8 channels and several pixels."""
    shapes = re.findall(r"stablehlo\.transpose.*\(tensor<([\dx]+)x", text)
    sizes = ([int(size) for size in shape.split("x")] for shape in shapes)
    return any(8 in own and np.prod(own) >= 8 * 9 and own.count(3) < 2 for own in sizes)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", [*BETWEEN, *EDGES])
def test_what_lies_between_layers(name, batch):
    if name == "across the cut" and batch == 1:
        batch = 6

    def layers(x, first, second):
        return conv((BETWEEN | EDGES)[name](conv(x, first)), second / 8, stride=2)

    arrays = normal((batch, 5, 6, 7), (8, 5, 1, 1), (2, 8, 3, 3))
    text = moved(with_vjp(layers), *arrays)
    assert "channels_first = false" in text and "channels_first = true" not in text
    if name in BETWEEN:
        assert not transposes_images(text)
    elif name == "opaque":
        assert transposes_images(text)
    got, _ = run_fused(with_vjp(layers), *arrays, moves=True, band_bytes=500)
    assert errors(got, in_float64(with_vjp(layers), *arrays)).max() < 1e-5


def test_the_operators_move_too_with_their_biases():
    def layers(x, w, b):
        y = jnp.tanh(jg.conv(x, w, b, padding=1, layout="channels_first"))
        return jg.max_pool(y, 2, layout="channels_first")

    arrays = normal((3, 5, 6, 8), (8, 5, 3, 3), (8,))
    assert "channels_first = true" not in moved(with_vjp(layers), *arrays)
    got, _ = run_fused(with_vjp(layers), *arrays, moves=True)
    assert errors(got, fresh(with_vjp(layers))(*arrays)).max() < 1e-5


def test_an_ensemble_and_an_image_that_is_its_own_filter():
    def layers(x, w):
        y = jax.vmap(lambda w: norm(conv(x, w), (0, 2, 3)))(w)
        return conv(y[0], y[0], padding="SAME")

    arrays = normal((3, 5, 5, 5), (2, 8, 5, 3, 3))
    assert "channels_first = false" in moved(with_vjp(layers), *arrays)
    got, _ = run_fused(with_vjp(layers), *arrays, moves=True)
    assert errors(got, in_float64(with_vjp(layers), *arrays)).max() < 1e-5


def test_twin_layers_stay_equal():
    def agree(x, w):
        return conv(x, w) == lax.map(lambda own: conv(own[None], w)[0], x)

    arrays = normal((3, 16, 6, 7), (16, 16, 3, 3))
    assert "channels_first = false" not in moved(agree, *arrays)
    assert run_fused(agree, *arrays, moves=True)[0].all()


def test_a_network_moves_and_chains_but_a_lone_layer_stays():
    def network(x, stem, depthwise, pointwise):
        y = conv(x, stem)
        for _ in range(3):
            y = conv(jax.nn.relu(norm(y, (0, 2, 3))), depthwise, feature_group_count=64)
            y = conv(jax.nn.relu(norm(y, (0, 2, 3))), pointwise)
        return y.mean((2, 3))

    shapes = (16, 3, 56, 56), (64, 3, 3, 3), (64, 1, 3, 3), (64, 64, 1, 1), (16, 64, 56, 56)
    *arrays, wide = (jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
    with jg.enabled():
        text = fresh(with_vjp(network)).lower(*arrays).as_text()
        alone = fresh(conv).lower(wide, arrays[-1]).as_text()
    assert "gradops_chain" in text and "channels_first = true" not in text
    assert "channels_first = true" in alone and "transpose" not in alone


def test_equinoxs_group_norm_makes_no_array_of_one_examples_size():
    layer = eqx.nn.GroupNorm(2, 8)

    def layers(x, w, scale):
        scaled = eqx.tree_at(lambda own: own.weight, layer, scale)
        return conv(jnp.tanh(jax.vmap(scaled)(conv(x, w))), w.swapaxes(0, 1))

    arrays = normal((3, 5, 6, 7), (8, 5, 1, 1), (8,))
    text = moved(with_vjp(layers), *arrays)
    assert not transposes_images(text) and not re.search(r"<(1x)?(8x6x7|6x7x8|8x42|42x8)x", text)
    got, _ = run_fused(with_vjp(layers), *arrays, moves=True)
    assert errors(got, in_float64(with_vjp(layers), *arrays)).max() < 1e-5


@pytest.mark.parametrize(("order", "moves"), [((0, 2, 3, 1), True), ((0, 1, 3, 2), False)], ids=str)
def test_a_last_transpose_is_free_only_if_it_cancels(order, moves):
    def network(x, stem, depthwise):
        y = conv(jnp.tanh(conv(x, stem)), depthwise, feature_group_count=32)
        y = conv(jnp.tanh(y), depthwise, feature_group_count=32)
        return jnp.concatenate([y] * 4, 1).transpose(order)

    shapes = (128, 3, 64, 64), (32, 3, 3, 3), (32, 1, 3, 3)
    with jg.enabled():
        lowered = fresh(network).lower(*(jax.ShapeDtypeStruct(own, "float32") for own in shapes))
    assert ("channels_first = false" in lowered.as_text()) == moves
