"""Which inputs may not change a bit of y or dx, though Winograd's method mixes neighbours."""

from functools import partial

import numpy as np
import pytest
from support import structured
from support.compare import assert_same_bits, assert_within
from support.structured import rounded
from support.winograd_layers import (
    LAYERS,
    Layer,
    each_isa,
    on_every_geometry,
    on_layers,
    sequence,
    volume,
    wide,
)

# Each sways the guards another way.
REPLACEMENTS = [
    structured.ordinary,
    structured.heavy_tails,
    *(lambda _, shape, value=value: np.full(shape, value) for value in (0, -1e9, np.inf, np.nan)),
]


def assert_confined(layer, inputs, in_x, in_dy, rng):
    """Whatever replaces the marked inputs, results whose windows hold none keep every bit."""
    x, w, bias, dy = inputs
    apart = [~reached for reached in layer.reach(in_x, in_dy)]
    assert any(a.any() for a in apart)

    def replace(kind, array, marked):
        return np.where(marked, rounded(kind(rng, array.shape), array.dtype), array)

    others = [(replace(kind, x, in_x), w, bias, replace(kind, dy, in_dy)) for kind in REPLACEMENTS]
    for isa in each_isa():
        before = layer.run(*inputs)
        for place, other in enumerate(others):
            for got, want, where in zip(layer.run(*other), before, apart, strict=True):
                assert_same_bits(got, want, where, f"on {isa}, replacement {place}")


@on_layers("cropped", "windows of only padding", "stride over one window")
def test_inputs_that_no_window_holds_change_nothing(layer):
    rng = np.random.default_rng(0)
    x, _, _, dy = inputs = layer.draw(rng)
    used_dy, used_x = layer.reach(x, dy)
    assert not used_x.all()
    assert_confined(layer, inputs, ~used_x, ~used_dy, rng)


@on_every_geometry
def test_no_bit_depends_on_other_examples(layer):
    rng = np.random.default_rng(0)
    assert_confined(
        layer, layer.draw(rng, structured.outliers), *layer.marks(0, lambda n: n % 2), rng
    )


@on_layers("groups", "groups, channels first")
def test_no_bit_depends_on_the_inputs_of_other_groups(layer):
    rng = np.random.default_rng(0)
    middle = layer.marks(-1, lambda c: c * layer.groups // (c.max() + 1) == 1)
    assert_confined(layer, layer.draw(rng, structured.outliers), *middle, rng)


ROWS, COLUMNS = ((2, 0), 1), (1, (2, 0))
# With their causal axis. Tiles may still lie along the others.
CAUSAL_LAYERS = {
    "1-D": (1, sequence(padding=((2, 0),), served=False)),
    "1-D, dilated": (1, sequence(padding=((8, 0),), dilation=4, served=False)),
    "1-D, padded by the caller": (1, sequence(padding=0, served=False)),
    "1-D, cropped by the caller": (1, sequence(padding=2, served=False)),
    "1-D, off centre": (1, sequence(padding=((3, 1),), dilation=2, served=False)),
    "1-D, transposed": (1, sequence(padding=((0, 2),), transposed=True, served=False)),
    "1-D, enabled": (1, sequence(padding=((2, 0),), enabled=True, first=True, served=False)),
    "1-D as an image": (2, wide((2, 75), (1, 3), 96, padding=0, served=False)),
    "rows": (1, LAYERS["causal rows"]),
    "rows, bfloat16": (1, wide((14, 16), padding=ROWS, dtype="bfloat16")),
    "rows, enabled": (1, wide((14, 16), padding=ROWS, enabled=True)),
    "rows, dilated": (1, wide((14, 16), padding=((4, 0), 1), dilation=(2, 1))),
    "rows, cropped by the caller": (1, wide((14, 16), padding=(2, 1))),
    "rows of two taps": (1, wide((14, 16), (2, 3), padding=((1, 0), 1))),
    "columns": (2, wide((16, 14), padding=COLUMNS)),
    "columns, channels first": (2, wide((16, 14), padding=COLUMNS, first=True)),
    "columns, transposed": (2, wide((16, 14), padding=(1, (0, 2)), transposed=True)),
    "columns, in groups": (2, wide((16, 14), channels=144, groups=2, padding=COLUMNS)),
    "rows and columns": (2, wide((14, 16), padding=((2, 0), (2, 0)), served=False)),
    "rows of five taps": (1, wide((14, 16), 5, padding=((4, 0), 2))),
    "frames": (1, volume((7, 8, 12), padding=((2, 0), 1, 1))),
    "3-D rows": (2, volume((8, 7, 12), padding=(1, (2, 0), 1))),
    "3-D columns": (3, volume((8, 12, 7), padding=(1, 1, (2, 0)))),
}


@pytest.mark.parametrize(("axis", "layer"), CAUSAL_LAYERS.values(), ids=CAUSAL_LAYERS)
def test_no_bit_depends_on_later_steps_of_a_causal_axis(axis, layer):
    rng = np.random.default_rng(0)
    inputs = layer.draw(rng)
    if layer.served:
        layer.check_made_by_winograd(inputs)
    # Time runs backwards in a gradient or a transpose, so both directions are tried. Of two
    # neighbouring cuts, one at least would be inside a tile.
    for cut in (3, 4):
        assert_confined(layer, inputs, *layer.marks(axis, lambda t, cut=cut: t > cut), rng)
        assert_confined(layer, inputs, *layer.marks(axis, lambda t, cut=cut: t < cut), rng)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("size", "window", "padding"),
    [
        ((300,), 4, ((2, 0),)),
        ((300,), 4, ((0, 2),)),
        ((300,), 4, 0),
        ((32, 32), 4, ((2, 0), 1)),
        ((31, 32), 4, ((3, 0), 1)),
        ((32, 31), 3, ((0, 1), 1)),
    ],
)
def test_strided_causal_layers_are_causal_too(size, window, padding, transposed):
    layer = wide(size, window, 128, stride=2, padding=padding, transposed=transposed)
    layer.served = None
    rng = np.random.default_rng(0)
    inputs = layer.draw(rng)
    for cut in (5, 6):
        assert_confined(layer, inputs, *layer.marks(1, lambda t, cut=cut: t > cut), rng)


@pytest.mark.parametrize(
    ("layer", "axes", "count"),
    [
        *((LAYERS["image"], axes, 3) for axes in [(0, 0, 0, 0), (0, None, None, 0)]),
        (LAYERS["enabled"], (0, 0, 0, 0), 3),
        # The packed weights of so many do not fit in memory at once.
        (Layer((24, 24), channels=128, filters=128, batch=4), (0, 0, 0, 0), 5),
    ],
    ids=["all mapped", "shared weights", "enabled", "in several rounds"],
)
def test_no_bit_depends_on_other_mapped_problems(layer, axes, count):
    rng = np.random.default_rng(0)

    def draw(*kinds):
        members = zip(*(layer.draw(rng, *kinds) for _ in range(count)), strict=True)
        return [
            m[0] if axis is None else np.stack(m) for m, axis in zip(members, axes, strict=True)
        ]

    run = partial(layer.run, axes=axes)
    inputs, others = draw(structured.outliers), draw(structured.nan_pixels, structured.masked_taps)
    for mine, other, axis in zip(inputs, others, axes, strict=True):
        last = ... if axis is None else -1
        other[last] = mine[last]
    want = layer.expect(
        *(a if axis is None else a[-1] for a, axis in zip(inputs, axes, strict=True))
    )
    for isa in each_isa():
        for before, after, expected in zip(run(*inputs), run(*others), want, strict=True):
            assert_same_bits(after[-1], before[-1], context=isa)
            assert_within(after[-1], *expected, isa)
