"""Unedited Flax, Equinox and Keras models: stock JAX's gradients, from our kernels alone."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from flax import nnx
from support.lax_cases import at_any_size, xla_operations
from support.runs import calls_per_pass, run_counting

import jax_gradops as jg

PASSES = {
    *("conv_forward", "conv_input_grad", "conv_weight_grad"),
    *("max_pool", "max_pool_scatter", "avg_pool", "avg_pool_grad"),
}

IMAGES = np.random.default_rng(0).standard_normal((3, 20, 20, 3), "float32")
CHANNELS_FIRST = IMAGES.transpose(0, 3, 1, 2).copy()


def filled(shapes):
    """Random parameters, made without compiling each layer's initialiser."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda a: rng.standard_normal(a.shape, "float32") / 4, shapes)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Conv(16, (3, 3), strides=2)(x))
        x = nn.Conv(16, (3, 3), feature_group_count=2, kernel_dilation=2)(x)
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        x = nn.Conv(32, (3, 3), feature_group_count=16, padding="CIRCULAR")(x)
        x = nn.ConvTranspose(16, (3, 3), (2, 2))(nn.tanh(x))
        return nn.Conv(16, (1, 1))(nn.avg_pool(x, (2, 2), (2, 2)))


def linen():
    return Linen().apply, filled(jax.eval_shape(Linen().init, jax.random.key(0), IMAGES)), IMAGES


def flax_nnx():
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Conv(3, 16, (3, 3), strides=2, rngs=rngs),
            nnx.Conv(16, 16, (3, 3), feature_group_count=4, rngs=rngs),
            lambda x: nnx.max_pool(x, (2, 2), (2, 2)),
            nnx.Conv(16, 16, (5, 5), feature_group_count=16, rngs=rngs),
            nnx.ConvTranspose(16, 16, (4, 4), (2, 2), transpose_kernel=True, rngs=rngs),
            lambda x: nnx.avg_pool(x, (3, 3), (2, 2), "SAME"),
        )

    graph, state = nnx.split(nnx.eval_shape(build))
    return lambda state, x: nnx.merge(graph, state)(x), filled(state), IMAGES


def equinox():
    def build(key):
        return eqx.nn.Sequential(
            [
                eqx.nn.Conv2d(3, 16, 3, stride=2, padding=1, key=key),
                eqx.nn.Conv2d(16, 16, 3, padding=1, groups=2, key=key),
                eqx.nn.MaxPool2d(3, 2, 1, use_ceil=True),
                eqx.nn.Conv2d(16, 16, 3, padding="SAME", groups=16, key=key),
                eqx.nn.ConvTranspose2d(16, 16, 3, 2, output_padding=1, groups=2, key=key),
                eqx.nn.AvgPool2d(2, 2),
            ]
        )

    model = eqx.filter_eval_shape(build, jax.random.key(0))
    shapes, rest = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    return lambda arrays, x: jax.vmap(eqx.combine(arrays, rest))(x), filled(shapes), CHANNELS_FIRST


def keras_model(data_format="channels_last"):
    x = IMAGES if data_format == "channels_last" else CHANNELS_FIRST
    layout, layers = {"data_format": data_format}, keras.layers
    zeros = layout | {"kernel_initializer": "zeros"}
    return x, keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            layers.Conv2D(16, 3, 2, "same", **zeros),
            layers.Conv2D(16, 3, padding="same", groups=2, **zeros),
            layers.MaxPooling2D(2, **layout),
            layers.DepthwiseConv2D(3, 1, "same", 2, depthwise_initializer="zeros", **layout),
            layers.Conv2DTranspose(16, 3, 2, "same", **zeros),
            layers.AveragePooling2D(2, **layout),
        ]
    )


def keras_function(data_format):
    x, model = keras_model(data_format)
    weights = filled([variable.value for variable in model.trainable_variables])
    return lambda weights, x: model.stateless_call(weights, [], x)[0], weights, x


MODELS = {
    "linen": linen,
    "nnx": flax_nnx,
    "equinox": equinox,
    "keras": lambda: keras_function("channels_last"),
    "keras, channels first": lambda: keras_function("channels_first"),
}


def assert_close(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * np.abs(b).max())


def check(function, *args):
    function = jax.jit(function)
    want, runs = run_counting(function, *args)
    assert not runs
    # Which of such small layers stay with XLA depends on the CPU's vector width.
    with at_any_size():
        lowered = function.lower(*args)
    assert not xla_operations(lowered)
    got, runs = run_counting(lowered.compile(), *args)
    assert set(calls_per_pass(runs)) - {"fused_loop"} == PASSES
    assert_close(got, want)


def loss_of(apply):
    return lambda parameters, x: jnp.sin(apply(parameters, x)).sum()


@pytest.mark.parametrize("name", MODELS)
def test_gradients(name):
    apply, parameters, x = MODELS[name]()
    check(jax.value_and_grad(loss_of(apply), (0, 1)), parameters, x)


@pytest.mark.parametrize("name", MODELS)
def test_a_large_batch_gets_kernels_for_every_kind_of_pass(name):
    apply, parameters, x = MODELS[name]()
    images = jax.ShapeDtypeStruct((256, *x.shape[1:]), x.dtype)
    with jg.enabled():
        steps = jg.explain(jax.grad(loss_of(apply), (0, 1)), parameters, images)
    assert {
        s.operation.removesuffix("_winners") for s in steps if s.route == "native"
    } == PASSES | {"fused_loop"}


@pytest.mark.parametrize("name", ["linen", "equinox"])
def test_per_example_gradients(name):
    apply, parameters, x = MODELS[name]()
    check(jax.vmap(jax.grad(loss_of(apply)), (None, 0)), parameters, x[:, None])


def test_an_ensemble_in_a_training_loop():
    apply, parameters, x = flax_nnx()
    members = jax.tree.map(lambda a: np.stack([a, -a]), parameters)

    def step(members, x):
        loss = loss_of(jax.checkpoint(jax.vmap(apply, (0, None))))
        return members, jax.grad(loss)(members, x)

    check(
        lambda members, batches: jax.lax.scan(step, members, batches)[1], members, np.stack([x, -x])
    )


def test_keras_fit():
    x, model = keras_model()
    start, y = filled(model.get_weights()), np.ones((len(x), *model.output_shape[1:]), "float32")
    model.compile(keras.optimizers.SGD(0.01), "mse")

    def steps_taken():
        model.set_weights(start)
        model.fit(x, y, shuffle=False, verbose=0)
        return model.get_weights()

    want = steps_taken()
    with jg.enabled():
        got, runs = run_counting(steps_taken)
    assert set(calls_per_pass(runs)) - {"fused_loop"} == PASSES
    assert_close(got, want)


def test_the_twin_fits_the_hook_of_flax():
    def layers(convolve):
        options = {"strides": 2, "conv_general_dilated": convolve}
        new = nnx.Conv(3, 8, (3, 3), rngs=nnx.Rngs(0), **options)
        old = nn.Conv(8, (3, 3), **options)
        return new(IMAGES), old.apply(
            {"params": {"kernel": new.kernel[...], "bias": new.bias[...]}}, IMAGES
        )

    got, runs = run_counting(layers, jg.lax.conv_general_dilated)
    assert calls_per_pass(runs) == {"conv_forward": 2}
    assert_close(got, layers(jax.lax.conv_general_dilated))
