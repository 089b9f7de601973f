"""The passes of a softmax or a layer norm over large arrays run as one chain."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax.sharding import PartitionSpec as P
from support.devices import DEVICES, exchanges, make_mesh, on_four_devices, place
from support.fusion import (
    conv,
    errors,
    fresh,
    fusing_at_any_size,
    normal,
    run_enabled,
    run_fused,
    with_vjp,
)
from support.interpreter import in_float64
from support.runs import run_counting

import jax_gradops as jg


def layer_norm(y, scale, **options):
    return nn.LayerNorm(use_bias=False, **options).apply({"params": {"scale": scale}}, y)


FORMS = {
    "softmax": lambda y, scale: jax.nn.softmax(y * scale),
    "log_softmax": lambda y, scale: jax.nn.log_softmax(y * scale),
    "layer norm": layer_norm,
    "two passes": lambda y, scale: layer_norm(y, scale, use_fast_variance=False),
    "rms": lambda y, scale: y * lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + 1e-3) * scale,
}


def after_a_layer(form):
    """No chain takes a layer with one input channel."""
    return with_vjp(lambda x, w, scale: jnp.sin(form(conv(x, w), scale)))


def inputs(size=9, channels=21):
    return normal((4, size, size + 2, 1), (3, 3, 1, channels), (channels,))


@pytest.mark.parametrize("least_elements", [8, 500], ids=["own loops", "XLA's nodes"])
@pytest.mark.parametrize("name", FORMS)
def test_each_direction_is_one_chain(name, least_elements):
    function = after_a_layer(FORMS[name])
    got, runs = run_fused(function, *inputs(), least_elements=least_elements, band_bytes=3000)
    assert runs["chain"] == 2
    assert errors(got, in_float64(function, *inputs())).max() < 1e-5


def test_users_get_it_for_large_arrays_alone():
    def between_layers(x, w, scale):
        return jnp.sin(conv(layer_norm(conv(x, w), scale), w[1:2, 1:2].swapaxes(2, 3) / 16))

    function = with_vjp(between_layers)
    assert "chain" not in run_enabled(function, *inputs(20, 96))[1]
    got, runs = run_enabled(function, *inputs(80, 96))
    assert runs["chain"] >= 1
    assert errors(got, in_float64(function, *inputs(80, 96))).max() < 1e-5
    with jg.enabled():
        rows = [row for row in jg.profile(function, *inputs(80, 96)) if row.links]
    assert {row.category for row in rows} == {"norms and activations"}


def test_nan_and_masks_stay_in_their_rows():
    def masked(x, w, scale):
        return jax.nn.softmax(jnp.where(scale > 0, conv(x, w), -jnp.inf))

    x, w, scale = inputs()
    x[1, 4, 4], x[2, 0, 0] = np.nan, np.inf
    got, runs = run_fused(masked, x, w, scale, band_bytes=3000)
    assert runs["chain"] == 1
    assert errors(got, fresh(masked)(x, w, scale)).max() < 1e-6


def test_a_pass_that_needs_all_rows_stays_outside():
    def centred(y, scale):
        means = y.mean(-1, keepdims=True)
        return (y - means) * scale / means.std()

    function = after_a_layer(centred)
    got, _ = run_fused(function, *inputs(), band_bytes=3000)
    assert errors(got, in_float64(function, *inputs())).max() < 1e-5


def test_a_pass_that_reads_the_rows_sums_by_column_stays_outside():
    def normalised(x, w):
        links = jnp.exp(conv(x, w).reshape(24, 24) / 4)
        scales = lax.rsqrt(links.sum(1))
        return links * scales[:, None] * scales

    arrays = normal((2, 3, 4, 1), (3, 3, 1, 24))
    got, _ = run_fused(with_vjp(normalised), *arrays, band_bytes=500)
    assert errors(got, in_float64(with_vjp(normalised), *arrays)).max() < 1e-5


@on_four_devices
def test_each_device_takes_its_rows():
    function = after_a_layer(layer_norm)
    arrays = place(make_mesh("Auto"), inputs(), [P("data"), P(), P()])
    with fusing_at_any_size(least_elements=500, band_bytes=3000):
        compiled = fresh(function).lower(*arrays).compile()
    got, runs = run_counting(compiled, *arrays)
    assert runs["chain/chain"] == 2 * DEVICES
    assert {name for name, _ in exchanges(compiled)} == {"all-reduce"}
    assert errors(got, in_float64(function, *inputs())).max() < 1e-5


def added_temporaries(function, *shapes, **options):
    """In MB, over stock JAX's, beside a layer."""

    def program(image, *arrays):
        return conv(image, image), function(*arrays)

    def temporaries():
        arrays = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(3, 3, 3, 3), *shapes])
        compiled = jax.jit(lambda *own: program(*own), **options).lower(*arrays).compile()
        return compiled.memory_analysis().temp_size_in_bytes / 2**20

    stock = temporaries()
    with jg.enabled():
        return temporaries() - stock


def test_a_donated_array_is_not_copied_for_a_chain():
    def gradient(x, dy):
        return jax.vjp(lambda x: x - jax.nn.logsumexp(x, -1, keepdims=True), x)[1](dy)

    assert added_temporaries(gradient, (8192, 1024), (8192, 1024), donate_argnums=1) < 1


def test_an_ensembles_mean_stores_no_softmax():
    assert added_temporaries(lambda x: jax.nn.softmax(x).mean(0), (8, 2048, 1000)) < 1
