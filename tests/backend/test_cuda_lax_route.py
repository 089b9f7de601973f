"""The values of the XLA route that convolutions take on CUDA. Without a GPU, the CPU runs it."""

import contextlib
from functools import partial
from unittest import mock

import jax
import pytest
from support.backends import on_gpu
from support.cases import ConvTranspose, dense, depthwise, grouped, random_conv
from support.compare import assert_equal
from support.inputs import arrays

from jax_gradops._backend import route
from jax_gradops._ops.conv import lax_cudnn

pytestmark = pytest.mark.gpu

ORDINARY = [
    dense((7, 8), (3, 2), 4, 5, stride=(2, 1), padding=((0, 1), 1)),
    dense((9,), 3, 4, 5, stride=3, dilation=2, first=True),
    grouped((6, 5), 3, 2, 4, stride=2, padding=1, first=True),
    depthwise((4, 5, 3), 2, 3, multiplier=2, padding=1),
]


@contextlib.contextmanager
def as_on_cuda():
    """Gives a spy that the route calls once or more for each pass that it serves."""
    with contextlib.ExitStack() as stack:
        if not on_gpu():
            stack.enter_context(mock.patch.object(route, "_CUDNN_PLATFORM", "cpu"))
        jax.clear_caches()
        stack.callback(jax.clear_caches)
        yield stack.enter_context(
            mock.patch.object(lax_cudnn, "_convolve", wraps=lax_cudnn._convolve)
        )


@pytest.mark.parametrize("case", ORDINARY, ids=str)
def test_ordinary_layers(case):
    with as_on_cuda() as spy:
        case.check("xla")
        ConvTranspose(**vars(case)).check("xla")
    assert spy.call_count == 6


def test_any_other_geometry_is_right_too():
    with as_on_cuda():
        for seed in range(12):
            random_conv(seed).check("xla")


@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (None, 0, None, 0), (0, None, 0, 0)], ids=str)
def test_problems(axes):
    case = ORDINARY[2]
    inputs = arrays(*(s if a is None else (3, *s) for s, a in zip(case.shapes, axes, strict=True)))
    passes = partial(jax.vmap, in_axes=axes)
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(passes(case.passes("native")))(*inputs)
    with as_on_cuda() as spy:
        assert_equal(jax.jit(passes(case.passes("xla")))(*inputs), want)
    assert spy.call_count == 3
