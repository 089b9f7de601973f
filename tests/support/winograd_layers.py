"""Layers that Winograd's method serves, compiled once so that tests can feed them many data sets.

The kernel counts say "winograd" even when its guards hand results to the direct method. Only a
comparison of bits with precision="highest" shows which of the two made a result.
"""

import contextlib
import functools
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from jax import lax

import jax_gradops as jg
from support import reference, structured
from support.backends import forcing_conv_kernel, run_modes
from support.cases import Conv, channels_first
from support.compare import WINDOW_ERROR, assert_same_bits, assert_within, differing_bits
from support.runs import run_counting

WINOGRAD = {"conv_forward/winograd", "conv_input_grad/winograd"}


def despite_dot_instructions(dtype):
    """With those, the direct method would win small bfloat16 layers."""
    return forcing_conv_kernel("winograd" if dtype == "bfloat16" else None)


def _lax_conv(x, w, bias, *, transposed, stride, padding, dilation, groups, precision, layout=None):
    """What an unedited program would write for `jg.conv` or `jg.conv_transpose`."""
    axes = "DHW"[2 - x.ndim :]
    image, filters = (f"NC{axes}", f"OI{axes}") if layout else (f"N{axes}C", f"{axes}IO")
    options = {"rhs_dilation": dilation, "precision": precision}
    options["dimension_numbers"] = (image, filters, image)
    if transposed:
        reaches = [d * (w.shape[filters.index(a)] - 1) for a, d in zip(axes, dilation, strict=True)]
        padding = [(n - low, n - high) for n, (low, high) in zip(reaches, padding, strict=True)]
        y = lax.conv_transpose(x, w, stride, padding, transpose_kernel=True, **options)
    else:
        y = lax.conv_general_dilated(x, w, stride, padding, feature_group_count=groups, **options)
    return y + (bias.reshape(-1, *[1] * len(axes)) if layout else bias)


@dataclass
class Layer(Conv):
    """From x, w, the bias and dy, a convolution's y and dx.

    If `transposed`, the transposed convolution makes dx and takes the bias, and y is its gradient.
    """

    window: tuple | int = 3
    channels: int = 48
    filters: int = 40
    padding: tuple | int = 1
    precision: str = "default"
    dtype: str = "float32"
    transposed: bool = False
    enabled: bool = False  # written with `lax`, and run under `enable()`
    served: bool | None = True  # whether the planner must choose Winograd's method; None for either

    @property
    def shapes(self):
        x, w, bias, dy = super().shapes
        return x, w, (self.channels,) if self.transposed else bias, dy

    def draw(self, rng, activations=structured.ordinary, weights=structured.learned):
        kinds = activations, weights, structured.ordinary, activations
        return [
            structured.rounded(kind(rng, shape), self.dtype)
            for kind, shape in zip(kinds, self.shapes, strict=True)
        ]

    def function(self, precision):
        if self.enabled:
            convolve = functools.partial(_lax_conv, transposed=self.transposed)
        else:
            convolve = jg.conv_transpose if self.transposed else jg.conv
        convolve = channels_first(convolve) if self.first else convolve

        def passes(x, w, bias, dy):
            source, error = (dy, x) if self.transposed else (x, dy)
            result, backward = jax.vjp(
                lambda a: convolve(a, w, bias, **self.options, precision=precision), source
            )
            return (*backward(error), result) if self.transposed else (result, *backward(error))

        return passes

    @functools.cached_property
    def _programs(self):
        return {}

    def _call(self, precision, axes, inputs):
        if (precision, axes) not in self._programs:
            function = self.function(precision)
            function = jax.jit(jax.vmap(function, axes) if axes else function)
            with jg.enabled() if self.enabled else contextlib.nullcontext():
                self._programs[precision, axes] = function.lower(*inputs).compile()
        with despite_dot_instructions(self.dtype):
            results, runs = run_counting(self._programs[precision, axes], *inputs)
        runs = {name: count for name, count in runs.items() if name.startswith("conv_")}
        assert sum(runs.values()) == 2, runs
        return [np.asarray(a) for a in results], set(runs)

    def run(self, *inputs, axes=None):
        """y and dx. With `axes`, under `vmap`."""
        results, kernels = self._call(self.precision, axes, inputs)
        if self.served is not None:
            assert kernels == WINOGRAD if self.served else not kernels & WINOGRAD, kernels
        return results

    def run_directly(self, *inputs, axes=None):
        results, kernels = self._call("highest", axes, inputs)
        # Another direct kernel would sum in another order, and pass for Winograd's method.
        assert kernels == {"conv_forward/dense", "conv_input_grad/dense"}
        return results

    def reach(self, in_x, in_dy):
        """Which elements of y and of dx have one of the marked inputs in their window."""
        return [a > 0 for a in reference.conv_peaks(in_x, in_dy, self.window, **self.options)]

    def expect(self, x, w, bias, dy):
        """For y and for dx, the true values and the errors that their own windows allow."""
        with np.errstate(invalid="ignore"):
            want = list(reference.conv(x, w, 0, dy, **self.options)[:2])
            want[self.transposed] += np.float64(bias)
            scales = list(reference.conv_scales(x, w, dy, **self.options))
        # Unless a window is blank, the bias is one more term of its sum, and is rounded with it.
        scales[self.transposed] += (scales[self.transposed] > 0) * abs(np.float64(bias))
        return [(a, WINDOW_ERROR * scale) for a, scale in zip(want, scales, strict=True)]

    def check_windows(self, inputs, context=""):
        """Blank windows give the bias, NaN and inf stay in theirs, and errors follow each one."""
        expected = self.expect(*inputs)
        for isa in each_isa():
            for name, got, want in zip(("y", "dx"), self.run(*inputs), expected, strict=True):
                assert_within(got, *want, f"{name} on {isa} {context}")

    def check_made_by_winograd(self, inputs, where=(True, True)):
        """Its rounding differs from the direct method's in some 95% of float32 results."""
        x, _, _, dy = inputs
        chosen = [filled & mask for filled, mask in zip(self.reach(x, dy), where, strict=True)]
        # Rounding to a half type hides all but a few of the differences.
        share = 0.8 if self.dtype == "float32" else 0
        # A quarter of such a dx has one tap, which leaves the method nothing to save.
        shares = share, share * (0.75 if (self.window, self.stride) == ((3, 3), (2, 2)) else 1)
        for isa in each_isa():
            results = self.run(*inputs), self.run_directly(*inputs)
            for got, direct, mask, least in zip(*results, chosen, shares, strict=True):
                assert differing_bits(got, direct)[mask].mean() > least, isa

    def check_made_directly(self, inputs, context=""):
        for isa in each_isa():
            for got, direct in zip(self.run(*inputs), self.run_directly(*inputs), strict=True):
                assert_same_bits(got, direct, context=f"{isa} {context}")

    def marks(self, axis, choose):
        """Marks in x and in dy what `choose(indices along the axis)` picks."""
        x_shape, _, _, dy_shape = self.shapes
        return [choose(np.indices(shape)[axis]) for shape in (x_shape, dy_shape)]


def each_isa():
    """Yields the name of each instruction set, while that one is in use."""
    for name, context in run_modes("native").items():
        with context:
            yield name


def wide(size, window=3, channels=72, **options):
    """Tiles along one axis save less, so they need more channels to be chosen."""
    return Layer(size, window, channels, filters=channels, **options)


image = functools.partial(Layer, (18, 21))
volume = functools.partial(Layer, channels=32, filters=32)
sequence = functools.partial(wide, (150,), channels=96)
strided = functools.partial(wide, (32, 32), channels=128, stride=2)

LAYERS = {
    "image": image(),
    "channels first": image(first=True),
    "transposed": image(transposed=True),
    "transposed, channels first, unpadded": image(transposed=True, first=True, padding=0),
    "enabled": image(enabled=True),
    "enabled, channels first": image(enabled=True, first=True),
    "enabled, transposed": image(enabled=True, transposed=True),
    "enabled, 1-D": sequence(enabled=True),
    "bfloat16": image(dtype="bfloat16"),
    "float16, channels first": image(dtype="float16", first=True),
    "small tiles": wide((6, 6), batch=6),
    "small tiles, channels first": wide((6, 6), batch=6, first=True),
    "1-D": sequence(),
    "1-D, dilated, channels first": sequence(dilation=5, padding=5, first=True),
    "3x1": wide((24, 9), (3, 1), 96, padding=(1, 0)),
    "2x3, dilated": wide((9, 24), (2, 3), dilation=(3, 1)),
    "dilated": Layer((17, 23), dilation=(2, 3), padding=(2, 3)),
    "cropped": Layer((19, 22), padding=((-2, 1), (1, -1))),
    "windows of only padding": Layer((15, 18), padding=((-2, 5), (1, -1))),
    "stride over one window": Layer((2, 12, 12), (1, 3, 3), stride=(2, 1, 1), padding=(0, 1, 1)),
    "3-D": Layer((5, 8, 12), channels=21, filters=35),
    "3-D, channels first": volume((4, 8, 8), first=True),
    "groups": Layer((12, 11), channels=120, filters=108, groups=3),
    "groups, channels first": Layer((12, 11), channels=120, filters=108, groups=3, first=True),
    "several blocks of channels": Layer((12, 12), channels=129, filters=130),
    "5x5": image(5, padding=2),
    "5x5, dilated, channels first": image(5, padding=4, dilation=2, first=True),
    "1-D, 5 taps": sequence(5, padding=2),
    "4x4 at stride 2": strided(4),
    "4x4 at stride 2, transposed, enabled": strided(4, transposed=True, enabled=True),
    "3x3 at stride 2": strided(3),
    "3x3 at stride 2, channels first": strided(3, first=True),
    "3x3 at stride 2, transposed": wide((31, 31), 3, 128, stride=2, transposed=True),
    "5x5 at stride 2": strided(5, padding=2),
    "1-D at stride 2": wide((300,), 4, 128, stride=2),
    "causal rows": wide((14, 16), padding=((2, 0), 1)),
}
# F(4x4), F(2x2) and F(4).
ONE_OF_EACH_TILE = ["image", "small tiles", "1-D"]


def on_layers(*names):
    return pytest.mark.parametrize("layer", [LAYERS[name] for name in names], ids=names)


on_every_layer = on_layers(*LAYERS)
# For what only the kernel decides. The enabled layers make the calls of others.
on_every_geometry = on_layers(*(name for name in LAYERS if not name.startswith("enabled")))
on_each_tile = on_layers(*ONE_OF_EACH_TILE)
