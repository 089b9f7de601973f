"""Unedited programs that rely on what stock JAX gives exactly, run under `enable()`."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax import lax
from support import structured
from support.compare import assert_equal, assert_same_bits, assert_within
from support.runs import run_counting
from support.winograd_layers import Layer, each_isa

import jax_gradops as jg

FORWARD, INPUT_GRAD = "conv_forward/winograd", "conv_input_grad/winograd"


def conv(x, w):
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def enabled(function, kernels=(FORWARD,)):
    """Yields for each instruction set `function` under `enable()`, checked to run `kernels`."""
    compiled = jax.jit(function)

    def run(*inputs):
        with jg.enabled():
            result, runs = run_counting(compiled, *inputs)
        assert set(runs) >= set(kernels)
        return jax.tree.map(np.asarray, result)

    for _ in each_isa():
        yield run


def draw(*kinds_and_shapes):
    rng = np.random.default_rng(0)
    return [np.float32(kind(rng, shape)) for kind, shape in kinds_and_shapes]


def one_square(rng, shape):
    x = np.zeros(shape)
    x[:, 5:10, 6:11] = rng.standard_normal(x[:, 5:10, 6:11].shape)
    return x


class Network(nn.Module):
    pools: bool

    @nn.compact
    def __call__(self, x):
        for features in (32, 48, 48):
            x = nn.relu(nn.Conv(features, (3, 3))(x))
        if self.pools:
            x = nn.relu(nn.Conv(48, (3, 3))(nn.avg_pool(x, (2, 2), (2, 2))))
        return nn.Dense(10)(x.mean((1, 2)))


@pytest.mark.parametrize("pools", [False, True])
def test_a_new_network_has_stock_gradients_on_images_with_a_blank_background(pools):
    """Biases start at zero, so noise in a blank region would open ReLUs that should stay shut."""
    (images,) = draw((structured.blank_background, (4, 28, 28, 1)))
    images, network = abs(images), Network(pools)
    parameters = jax.jit(network.init)(jax.random.key(0), images)

    def loss(parameters, images):
        return -nn.log_softmax(network.apply(parameters, images)).diagonal().mean()

    want = jax.jit(jax.grad(loss))(parameters, images)
    for run in enabled(jax.grad(loss), (FORWARD, INPUT_GRAD)):
        got = run(parameters, images)
        for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
            assert_within(a, np.float64(b), 1e-5 * float(abs(b).max()), str(path))


def test_zeros_round_a_square_stay_zeros():
    x, w = draw((one_square, (4, 16, 16, 32)), (structured.learned, (3, 3, 32, 32)))
    reached = np.zeros(x.shape, bool)
    reached[:, 4:11, 5:12] = True
    for run in enabled(conv):
        assert_equal(run(x, w) != 0, reached)


def test_the_root_of_a_blur_has_no_nan():
    x, w = draw((one_square, (4, 16, 16, 32)), (structured.positive, (3, 3, 32, 32)))
    want = np.asarray(conv(abs(x), w) > 0)
    for run in enabled(lambda x, w: jnp.sqrt(conv(x, w))):
        assert_equal(np.sign(run(abs(x), w)), want, "float32")


def test_the_past_of_a_causal_layer_ignores_its_future():
    shape = (4, 1024, 128)
    x, other, w = draw(*[(structured.ordinary, shape)] * 2, (structured.learned, (3, 128, 128)))
    parameters = {"params": {"kernel": w, "bias": w[0, 0]}}
    # Each example is cut at another place in a tile of four.
    past = np.arange(1024)[:, None] < np.arange(500, 504)[:, None, None]
    for run in enabled(nn.Conv(128, (3,), padding="CAUSAL").apply, ["conv_forward/dense"]):
        want = run(parameters, x)
        for future in (other, -1e9, np.nan):
            assert_same_bits(run(parameters, np.where(past, x, future)), want, past)


def test_a_pixelcnn_result_depends_on_four_pixels():
    x, w = draw((structured.ordinary, (4, 16, 16, 32)), (structured.learned, (3, 3, 32, 32)))
    mask = np.float32([[1, 1, 1], [1, 0, 0], [0, 0, 0]])[..., None, None] * np.ones_like(w)
    layer = nn.Conv(32, (3, 3), use_bias=False, mask=mask)
    gradient = jax.grad(lambda x, w: layer.apply({"params": {"kernel": w}}, x)[0, 9, 6, 0])
    for run in enabled(gradient, [INPUT_GRAD]):
        pixels = np.argwhere(run(x, w).any(-1)).tolist()
        assert pixels == [[0, 8, 5], [0, 8, 6], [0, 8, 7], [0, 9, 5]]


def test_growing_a_mask_counts_exactly():
    mask = np.float32(np.random.default_rng(0).random((4, 16, 16, 64)) < 0.002)
    ones = np.ones((3, 3, 64, 64), np.float32)
    want = np.asarray(conv(mask, ones))
    assert 0.1 < (want > 0).mean() < 0.9
    for run in enabled(conv):
        assert_equal(run(mask, ones), want)


def test_errors_on_log_normal_data_follow_each_window():
    layer = Layer((32, 32), channels=32, filters=32, batch=4, enabled=True)
    rng = np.random.default_rng(0)
    x, w, bias, dy = layer.draw(rng, structured.heavy_tails, structured.nearly_positive)
    layer.check_windows((x, w, 0 * bias, dy))
    # Windows differ far more where all channels of a pixel agree.
    layer.check_windows((x[..., :1].repeat(32, -1), w, 0 * bias, dy[..., :1].repeat(32, -1)))


def test_missing_pixels_spoil_only_their_windows():
    x, w = draw((structured.nan_pixels, (4, 32, 32, 32)), (structured.learned, (3, 3, 32, 32)))
    want = np.isnan(conv(x, w))
    assert 0.05 < want.mean() < 0.11
    for run in enabled(conv):
        assert_equal(np.isnan(run(x, w)), want)


def test_an_inf_makes_no_nan_for_debug_nans_to_find():
    x, w = draw((structured.ordinary, (4, 16, 16, 32)), (structured.learned, (3, 3, 32, 32)))
    x[1, 7, 7, 3] = np.inf
    with jax.debug_nans(True):
        for run in enabled(conv):
            assert np.isinf(run(x, w)).sum() == 9 * 32


def test_keras_patches_are_copies():
    images = np.random.default_rng(0).uniform(0, 255, (4, 32, 32, 16)).astype(np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(images, (3, 3), (1, 2))
    want = np.moveaxis(windows, 3, -1).reshape(4, 30, 30, -1)
    for run in enabled(lambda images: keras.ops.image.extract_patches(images, 3, strides=1)):
        assert_same_bits(run(images), want)


def test_an_evenly_padded_strided_layer_is_not_taken_for_causal():
    """On an even size, no window reaches its last cell of padding."""
    normal = np.random.Generator.standard_normal
    x, w = draw((normal, (8, 32, 32, 128)), (normal, (3, 3, 128, 128)))

    def strided(x, w):
        numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, w, (2, 2), [(1, 1)] * 2, dimension_numbers=numbers)

    for run in enabled(strided):
        assert_same_bits(run(x, w), jg.conv(x, w, stride=2, padding=1))
