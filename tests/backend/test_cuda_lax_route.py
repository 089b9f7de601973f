"""The values of the XLA route that convolutions take on CUDA. Without a GPU, the CPU runs it."""

import contextlib
from functools import partial
from unittest import mock

import jax
import pytest
from support.backends import on_gpu
from support.cases import ConvTranspose, dense, depthwise, grouped, random_conv, with_gradients
from support.compare import assert_equal
from support.inputs import arrays

import jax_gradops as jg
from jax_gradops._backend import partition, route
from jax_gradops._ops.conv import lax_cudnn, lax_cudnn_shards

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
            stack.enter_context(route.expecting("cuda"))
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


def on_the_cpu(function, *inputs):
    with jax.default_device(jax.devices("cpu")[0]), route.expecting("cpu"):
        return jax.jit(function)(*inputs)


def ensemble(case, operator, implementation, x_axis):
    layer = case.bind(operator, implementation)
    return with_gradients(jax.vmap(layer, (x_axis, 0, 0)))


@pytest.mark.parametrize("x_axis", [0, None])
@pytest.mark.parametrize(
    ("case", "operator"),
    [
        (grouped((5, 4), 3, 2, 4, padding=1, first=True), jg.conv),
        (grouped((5,), 2, 3, 3, padding=1), jg.conv_transpose),
    ],
    ids=["plain", "transposed"],
)
def test_the_gradients_of_an_ensemble(case, operator, x_axis):
    x, *rest = case.shapes
    inputs = arrays(x if x_axis is None else (3, *x), *((3, *shape) for shape in rest))
    want = on_the_cpu(ensemble(case, operator, "native", x_axis), *inputs)
    with as_on_cuda():
        assert_equal(jax.jit(ensemble(case, operator, "xla", x_axis))(*inputs), want)


@pytest.mark.parametrize(
    ("case", "members"),
    [
        (grouped((7, 6), 3, 2, 4, stride=(2, 1), padding=((0, 1), 1), batch=4), 1),
        (grouped((9,), 2, 3, 2, dilation=2, padding=1, first=True, batch=2), 1),
        (dense((6, 5), 2, 2, 3, stride=2, first=True, batch=4), 3),
        (grouped((3, 4, 3), 2, 2, 2, window=2, padding=1, batch=4), 2),
    ],
    ids=str,
)
def test_the_form_for_a_mesh(case, members):
    """On one device, which the lowering is told are four."""
    inputs = arrays(*((members, *shape) for shape in case.shapes))
    want = on_the_cpu(jax.vmap(case.passes("native")), *inputs)
    spying = mock.patch.object(lax_cudnn_shards, "_convolve", wraps=lax_cudnn_shards._convolve)
    with as_on_cuda(), mock.patch.object(partition, "devices_of", lambda _: 4), spying as spy:
        assert_equal(jax.jit(jax.vmap(case.passes("xla")))(*inputs), want)
    assert spy.call_count == 2
