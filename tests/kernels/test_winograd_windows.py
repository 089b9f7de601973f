"""Each result of y and dx answers to its own window: its zeros, its NaN and inf, and its errors."""

import itertools

import numpy as np
import pytest
from support import structured
from support.compare import assert_within, differing_bits
from support.structured import ACTIVATIONS, LEARNED_WEIGHTS
from support.winograd_layers import (
    LAYERS,
    ONE_OF_EACH_TILE,
    Layer,
    each_isa,
    on_each_tile,
    on_every_geometry,
    on_every_layer,
    on_layers,
)


@pytest.mark.parametrize(("name", "axes"), list(zip(ONE_OF_EACH_TILE, [2, 0, 1], strict=True)))
def test_the_layers_here_have_each_kind_of_tile(name, axes):
    """A tile of 4 rounds with inputs from beyond a window along its axis; one of 2 does not."""
    rng = np.random.default_rng(0)
    layer = LAYERS[name]
    x, w, bias, dy = layer.draw(rng)
    centre = (0, *(n // 2 for n in layer.size))
    nudged = x.copy()
    nudged[centre] *= 1.01
    for _ in each_isa():
        moved = differing_bits(layer.run(x, w, bias, dy)[0], layer.run(nudged, w, bias, dy)[0])
        distances = abs(np.argwhere(moved.any(-1)) - centre)
        assert (distances.max(0) > 1).sum() == axes


@on_every_geometry
def test_zeros_nan_and_errors_follow_each_window(layer):
    rng = np.random.default_rng(0)
    for activations, weights in zip(ACTIVATIONS, itertools.cycle(LEARNED_WEIGHTS)):
        x, w, bias, dy = layer.draw(rng, activations, weights)
        # A bias would hide the errors of faint windows.
        layer.check_windows((x, w, 0 * bias, dy), f"{activations.__name__}, {weights.__name__}")


@on_each_tile
@pytest.mark.parametrize("weights", [*LEARNED_WEIGHTS, structured.masked_taps])
def test_every_kind_of_data_with_every_kind_of_weight(layer, weights):
    rng = np.random.default_rng(0)
    for activations in ACTIVATIONS:
        x, w, bias, dy = layer.draw(rng, activations, weights)
        layer.check_windows((x, w, 0 * bias, dy), activations.__name__)


@on_every_layer
def test_a_blank_window_gives_exactly_the_bias(layer):
    rng = np.random.default_rng(0)
    blank = structured.blank_background, structured.blank_hole, structured.specks
    for activations in (*blank, lambda _, shape: np.zeros(shape)):
        layer.check_windows(layer.draw(rng, activations), activations.__name__)


@on_every_geometry
def test_one_bad_value_leaves_the_method_to_the_other_examples(layer):
    rng = np.random.default_rng(0)
    x, w, bias, dy = layer.draw(rng)
    x[0].flat[x[0].size // 2], dy[0].flat[dy[0].size // 2] = np.nan, np.inf
    layer.check_windows((x, w, bias, dy))
    layer.check_made_by_winograd((x, w, bias, dy), layer.marks(0, lambda n: n > 0)[::-1])


@on_each_tile
@pytest.mark.parametrize(
    ("inputs", "weights"),
    [(1e-25, 1), (1e-14, 1), (1e-14, 1e-12), (1, 1e-25), (1e13, 1e13), (1e36, 1), (1, 1e36)],
)
def test_the_scale_of_the_data_does_not_matter(layer, inputs, weights):
    rng = np.random.default_rng(0)
    for activations in (structured.grey_levels, structured.blank_hole):
        for kind in LEARNED_WEIGHTS:
            x, w, bias, dy = layer.draw(rng, activations, kind)
            scaled = inputs * x, weights * w, 0 * bias, inputs * dy
            layer.check_windows(scaled, f"{activations.__name__}, {kind.__name__}")


def grid(contrast):
    """Bright lines that just miss some windows. All channels agree, so their errors add up."""

    def draw(rng, shape):
        pixels = (*shape[:-1], 1)
        bright = (np.indices(pixels)[1:-1] % 4 == 3).any(0)
        levels = np.where(bright, contrast, 1) * rng.uniform(0.99, 1, pixels)
        return np.broadcast_to(levels * rng.choice([-1, 1], pixels), shape)

    return draw


@on_layers(*ONE_OF_EACH_TILE, "several blocks of channels")
@pytest.mark.parametrize("contrast", [2, 3.9, 7.9, 12, 30])
def test_faint_windows_beside_bright_lines(layer, contrast):
    rng = np.random.default_rng(0)
    for weights in LEARNED_WEIGHTS:
        x, w, bias, dy = layer.draw(rng, grid(contrast), weights)
        layer.check_windows((x, w, 0 * bias, dy), weights.__name__)


@pytest.mark.parametrize(
    ("inputs", "weights"), [(1, 1e-12), (1, 1e-25), (1e-14, 1e-12), (1e13, 1e12)]
)
def test_faint_windows_beside_bright_lines_at_any_scale(inputs, weights):
    """The results fit float32 with room to spare, but their squares need not."""
    layer = LAYERS["several blocks of channels"]
    x, w, bias, dy = layer.draw(np.random.default_rng(0), grid(7.9), structured.strong_corner)
    layer.check_windows((inputs * x, weights * w, 0 * bias, inputs * dy))


@pytest.mark.parametrize("seed", range(4))
def test_channels_that_repeat_one_another(seed):
    """Their rounding errors are the same, so they add up in full."""
    rng = np.random.default_rng(seed)
    layer = Layer((32, 32), channels=128, filters=128)
    x, w, bias, dy = layer.draw(rng)
    levels = np.where(rng.random(x[..., :1].shape) < 0.12, 7.7, 1.01) * np.sign(x[..., :1])
    x[:], w[:] = levels, w[..., :1, :]
    layer.check_windows((x, w, 0 * bias, dy))


@pytest.mark.parametrize("channels", [32, 128, 512])
def test_the_mean_of_a_flat_image(channels):
    """Equal terms all round the same way, so the error of one long sum grows with its length."""
    layer = Layer((12, 12), channels=channels, filters=32)
    x, w, bias, dy = (np.ones(shape, np.float32) for shape in layer.shapes)
    layer.check_windows((0.7 * x, w / (9 * channels), 0 * bias, 0.7 * dy))


def test_a_large_bias_costs_a_faint_window_one_rounding():
    """As in stock JAX, which adds it last. The outliers send some tiles to the direct method."""
    layer = LAYERS["image"]
    x, w, bias, dy = layer.draw(np.random.default_rng(0), structured.outliers)
    x *= 1e-3
    (sums, allowed), _ = layer.expect(x, w, 0 * bias, dy)
    for isa in each_isa():
        assert_within(layer.run(x, w, bias, dy)[0], sums + bias, allowed, isa)
