"""Resizing against `jax.image.resize` and its gradient: as an operator, and under `enable()`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.compare import assert_equal
from support.fusion import conv, errors, fresh, normal, run_enabled, with_vjp
from support.runs import ROUTES, run_on

import jax_gradops as jg
from jax_gradops._program.rewrites import resizes

SIZES = [((37,), (100,)), ((12, 9), (5, 27)), ((3, 20, 6), (7, 20, 2)), ((1, 3000), (2, 1500))]


@pytest.mark.parametrize("method", ["nearest", "bilinear", jax.image.ResizeMethod.CUBIC])
@pytest.mark.parametrize("route", ROUTES)
def test_it_gives_jaxs_results(method, route):
    arrays = normal(*((2, *size, 5) for size, _ in SIZES))

    def each(resize, *arrays):
        return [with_vjp(partial(resize, o=o))(x) for x, (_, o) in zip(arrays, SIZES, strict=True)]

    want = fresh(partial(each, lambda x, o: jax.image.resize(x, (2, *o, 5), method)))(*arrays)
    ours = partial(each, lambda x, o: jg.resize(x, o, method=method, implementation=route))
    assert errors(run_on(route, ["resize"], fresh(ours), *arrays), want).max() < 1e-5


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_the_backward_pass_of_one_image(layout):
    (x,) = normal((5, 6, 7))
    y, pull_back = jax.vjp(partial(jg.resize, output_size=(9, 4), layout=layout), x)
    assert_equal(jg.resize_backward(y, x.shape, layout=layout), pull_back(y)[0])


def test_nearest_keeps_labels_and_masks():
    labels = np.arange(12, dtype=np.int32).reshape(1, 3, 4, 1)
    for x in (labels, labels % 3 == 0):
        assert_equal(jg.resize(x, (6, None), method="nearest"), x.repeat(2, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jg.resize(x, 4, method="lanczos3"), "method must be one of"),
        (lambda x: jg.resize(x, 2**30), "of up to 4194304"),
        (lambda x: jg.resize(x[:, :0], 4), "nothing to resize"),
        (lambda x: jg.resize_backward(x, (1, 5, 3)), "dy must have the shape"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(jnp.ones((1, 3, 2)))


@pytest.mark.parametrize(
    ("method", "shape", "options"),
    [
        ("bilinear", (2, 40, 27, 8), {}),
        ("nearest", (2, 40, 54, 8), {}),
        ("cubic", (2, 9, 31, 8), {}),
        ("lanczos3", (2, 20, 7, 8), {"antialias": False}),
    ],
)
@pytest.mark.parametrize("layout", ["last", "first", "mapped"])
def test_enable_gives_it_to_jax(method, shape, options, layout, monkeypatch):
    monkeypatch.setattr(resizes, "_LEAST_LAST_AXIS", 1)

    def resize(x, shape):
        return jax.image.resize(x, shape, method, **options)

    def layers(x, w):
        y = conv(x, w)
        if layout == "first":
            return resize(y.transpose(0, 3, 1, 2), (2, 8, *shape[1:3]))
        return (
            resize(y, shape) if layout == "last" else jax.vmap(partial(resize, shape=shape[1:]))(y)
        )

    arrays = normal((2, 20, 18, 8), (1, 1, 8, 8))
    got, runs = run_enabled(with_vjp(layers), *arrays)
    assert runs["resize"] == 2
    assert errors(got, fresh(with_vjp(layers))(*arrays)).max() < 1e-5


def test_where_rounding_picks_the_nearest_xla_decides():
    def halved(x, w):
        return jax.image.resize(conv(x, w), (2, 49, 49, 8), "nearest")

    x, w = normal((2, 98, 98, 8))[0], np.eye(8, dtype=np.float32)[None, None]
    assert_equal(run_enabled(halved, x, w)[0], fresh(halved)(x, w))


def test_a_nan_on_the_kernels_edge_stays_out():
    x = np.ones((1, 17, 1), np.float32)
    x[0, 8] = np.nan
    assert np.isnan(jg.resize(x, 3)).ravel().tolist() == [False, True, False]
