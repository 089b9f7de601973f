"""Learned weights get Winograd's method, and designed ones the direct method's very bits."""

import numpy as np
import pytest
from support import structured
from support.compare import assert_equal, assert_same_bits, differing_bits
from support.structured import DESIGNED_WEIGHTS
from support.winograd_layers import (
    LAYERS,
    each_isa,
    on_each_tile,
    on_every_geometry,
    on_every_layer,
    on_layers,
)


@on_every_layer
def test_ordinary_results_are_the_methods(layer):
    rng = np.random.default_rng(0)
    for activations in (structured.ordinary, structured.rectified):
        x, w, bias, dy = layer.draw(rng, activations)
        # Adding a bias larger than a short sum would round away the two methods' difference.
        layer.check_made_by_winograd([x, w, bias / 8, dy])


def test_a_stray_zero_in_a_large_layer_is_no_mask():
    rng = np.random.default_rng(0)
    layer = LAYERS["several blocks of channels"]
    x, w, bias, dy = layer.draw(rng)
    w[1, 2, 3, 4] = 0
    layer.check_made_by_winograd((x, w, bias, dy))


@on_each_tile
@pytest.mark.parametrize("factor", [1e-6, 1e-20, 1e-30])
def test_a_decayed_filter_keeps_the_method_and_its_own_bound(layer, factor):
    rng = np.random.default_rng(0)
    x, w, bias, dy = layer.draw(rng)
    w[..., 3] *= factor
    w[..., 5, :] *= np.where(np.arange(layer.filters) == 3, 1, factor)
    layer.check_made_by_winograd((x, w, 0 * bias, dy))
    layer.check_windows((x, w, 0 * bias, dy))


@on_every_geometry
def test_designed_weights_give_the_direct_methods_bits(layer):
    rng = np.random.default_rng(0)
    for weights in DESIGNED_WEIGHTS:
        layer.check_made_directly(layer.draw(rng, weights=weights), weights.__name__)


@on_every_geometry
def test_counts_and_copies_are_exact(layer):
    rng = np.random.default_rng(0)
    for weights in (structured.ones, structured.selection, structured.nonzero_integers):
        x, w, bias, dy = layer.draw(rng, structured.mask, weights)
        inputs = x, w, 0 * bias, dy
        want = [values for values, _ in layer.expect(*inputs)]
        for isa in each_isa():
            assert_equal(layer.run(*inputs), want, layer.dtype, f"{isa}, {weights.__name__}")


@on_every_geometry
def test_a_masked_tap_passes_exactly_nothing(layer):
    rng = np.random.default_rng(0)
    x, w, bias, dy = layer.draw(rng)
    w[(-1,) * len(layer.size)] = 0
    in_x, in_dy = rng.random((*x.shape[:-1], 1)) < 0.05, rng.random((*dy.shape[:-1], 1)) < 0.05
    ones = [np.broadcast_to(marked, a.shape) for marked, a in ((in_x, x), (in_dy, dy))]
    reached = [counts > 0 for counts, _ in layer.expect(ones[0], w != 0, 0 * bias, ones[1])]
    assert (reached[0] != layer.reach(*ones)[0]).any()
    loud = np.where(in_x, x.dtype.type(3e4), x), w, bias, np.where(in_dy, x.dtype.type(3e4), dy)
    for isa in each_isa():
        for *results, where in zip(
            layer.run(*loud), layer.run(x, w, bias, dy), reached, strict=True
        ):
            assert_same_bits(*results, ~where, isa)


@on_layers("image", "channels first", "groups", "several blocks of channels")
@pytest.mark.parametrize("place", [0, 17, -1])
def test_one_designed_filter_among_learned_ones_is_exact(layer, place):
    rng = np.random.default_rng(0)
    x, w, bias, dy = layer.draw(rng, structured.mask)
    # A filter of y is an output channel's weights, and one of dx an input channel's.
    for result, chosen in enumerate([np.s_[..., place], np.s_[..., place, :]]):
        mixed = w.copy()
        mixed[chosen] = structured.nonzero_integers(rng, w[chosen].shape)
        want = layer.expect(x, mixed, 0 * bias, dy)[result][0][..., place]
        for isa in each_isa():
            got = layer.run(x, mixed, 0 * bias, dy)[result][..., place]
            assert_equal(got, want, layer.dtype, isa)


@on_each_tile
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_its_own_filter_only(layer, value):
    rng = np.random.default_rng(0)
    x, w, bias, dy = layer.draw(rng, structured.blank_hole)
    w.flat[w.size // 2] = value
    layer.check_made_directly((x, w, bias, dy))
    for result in layer.run(x, w, bias, dy):
        assert np.isfinite(result).all(tuple(range(result.ndim - 1))).sum() == result.shape[-1] - 1


# Under enable(), JAX's rule makes one layer of the members' filters.
@on_layers("image", "channels first", "transposed")
@pytest.mark.parametrize("designed", range(3))
def test_of_mapped_weights_only_the_designed_go_to_the_direct_method(layer, designed):
    rng = np.random.default_rng(0)
    axes = (None, 0, None, None)
    x, w, bias, dy = layer.draw(rng)
    kinds = [structured.masked_taps if i == designed else structured.learned for i in range(3)]
    inputs = x, np.float32([kind(rng, w.shape) for kind in kinds]), bias, dy
    for isa in each_isa():
        results = layer.run(*inputs, axes=axes), layer.run_directly(*inputs, axes=axes)
        for got, direct in zip(*results, strict=True):
            shares = differing_bits(got, direct).reshape(3, -1).mean(1)
            assert shares[designed] == 0, isa
            assert np.delete(shares, designed).min() > 0.8, isa
