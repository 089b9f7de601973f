"""When a depthwise layer's gradients get one CUDA kernel, on a GPU or else emulated."""

import re
from functools import partial
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import reference
from support.backends import registered_name
from support.cases import dense, depthwise, with_gradients
from support.compare import assert_equal
from support.inputs import arrays
from support.runs import calls_per_pass, run_counting

import jax_gradops as jg
from jax_gradops._backend.cuda_defaults import trying_stencils

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

CASE = depthwise((6, 7), 3, 8, padding=1)
INPUTS = arrays(*CASE.shapes)
GRADIENTS = reference.conv(*INPUTS, **CASE.options)[1:]
LAYER = CASE.bind(jg.conv, "native")


def lax_layer(x, w, bias):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, 8) + bias


def check(function, inputs, want, calls):
    got, runs = run_counting(jax.jit(function), *inputs)
    assert_equal(list(got), list(want), "float32")
    assert calls_per_pass(runs) == dict.fromkeys(calls, 1)


def on_the_cpu(function, *inputs):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.block_until_ready(jax.jit(function)(*inputs))


def some_gradients(layer, used):
    return lambda *inputs: list(compress(with_gradients(layer)(*inputs)[1:], used))


@pytest.mark.parametrize(
    ("used", "calls"),
    [
        ((1, 1, 1), ["conv_backward"]),
        ((1, 1, 0), ["conv_backward"]),
        ((1, 0, 1), ["conv_input_grad", "bias_grad"]),
        ((0, 1, 0), ["conv_weight_grad"]),
    ],
    ids=str,
)
def test_only_gradients_that_are_used_are_computed(used, calls):
    want = list(compress(GRADIENTS, used))
    # Without and with `vmap`, which binds the primitives without their `custom_vjp`.
    for layer in (LAYER, jax.vmap(LAYER, (0, None, None))):
        check(some_gradients(layer, used), INPUTS, want, calls)
    with jg.enabled(), trying_stencils(True):
        check(some_gradients(lax_layer, used), INPUTS, want, set(calls) - {"bias_grad"})


def test_conv_backward():
    x, w, _, dy = INPUTS
    options = CASE.options | {"implementation": "native"}
    backward = partial(jg.conv_backward, output_mask=(True, True, True), **options)
    check(backward, (dy, x, w), GRADIENTS, ["conv_backward"])


def test_under_enable_the_kernel_also_sums_the_bias_gradient_in_a_loop():
    def steps(*inputs):
        passes = some_gradients(lax_layer, (1, 1, 1))
        return lax.map(lambda dy: passes(*inputs[:-1], dy), jnp.stack([inputs[-1]] * 2))

    def has_a_sum_for_xla():
        return re.search(
            r"reduce.*6x7x8.*-> tensor<8xf32>", jax.jit(steps).lower(*INPUTS).as_text()
        )

    with jg.enabled(fuse=False), trying_stencils(True):
        assert has_a_sum_for_xla()
    with jg.enabled(), trying_stencils(True):
        assert not has_a_sum_for_xla()
        got, runs = run_counting(jax.jit(steps), *INPUTS)
    assert runs == {"conv_backward/depthwise_stencil": 2}
    assert_equal([array[1] for array in got], list(GRADIENTS), "float32")


def test_under_enable_a_gradient_that_needs_the_other_stays_apart():
    def function(layer, x, w, bias, dy):
        (dw,) = some_gradients(layer, (0, 1, 0))(x, w, bias, dy)
        return some_gradients(layer, (1, 0, 0))(x, w - dw, bias, dy)

    want = on_the_cpu(partial(function, lax_layer), *INPUTS)
    with jg.enabled(), trying_stencils(True):
        check(partial(function, lax_layer), INPUTS, want, ["conv_input_grad", "conv_weight_grad"])


def test_the_gradients_have_derivatives():
    def derivatives(layer, x, w, bias, dy):
        gradients, pull_back = jax.vjp(some_gradients(layer, (1, 1, 1)), x, w, bias, dy)
        transposed = jax.linear_transpose(jax.vjp(layer, x, w, bias)[1], dy)
        with jg.forward_mode():
            tangent = jax.jvp(layer, (x, w, bias), (dy, w, bias))[1]
        return *pull_back([x, w, bias]), *transposed((x, w, bias)), tangent, *gradients

    got, runs = run_counting(jax.jit(partial(derivatives, LAYER)), *INPUTS)
    assert {key.split("/")[1] for key in runs} == {"depthwise_stencil", "bias"}
    assert_equal(got, on_the_cpu(partial(derivatives, lax_layer), *INPUTS))


def call_the_target(case, **changes):
    """As a stored program does: this is the format that must not change."""
    x, w, bias, dy = (array[None] for array in arrays(*case.shapes))
    given = {"dy": dy, "w": w, "x": x, "dx": x, "dw": w, "dbias": bias}
    given = given | {"workspace": np.zeros(4096, np.uint8)} | changes
    given = [array for array in given.values() if array is not None]
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in given[3:]]
    low, high = np.int64(case.padding).T
    return jax.block_until_ready(
        jax.ffi.ffi_call(registered_name("gradops_conv_backward_v1"), types)(
            *given[:3],
            stride=np.int64(case.stride),
            dilation=np.int64(case.dilation),
            padding_low=low.copy(),
            padding_high=high.copy(),
            groups=np.int64(case.groups),
        )
    )


@pytest.mark.parametrize(
    ("case", "kernel"),
    [(CASE, "depthwise_stencil"), (dense((20, 20), 2, 3, 4), "separate")],
    ids=str,
)
def test_the_target_serves_any_layer(case, kernel):
    got, runs = run_counting(call_the_target, case)
    assert runs == {f"conv_backward/{kernel}": 1}
    want = reference.conv(*arrays(*case.shapes), **case.options)[1:]
    assert_equal([array[0] for array in got[:3]], list(want), "float32")


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("x", (1, 2, 6, 8, 8)),
        ("x", (2, 2, 6, 7, 8)),
        ("dw", (1, 3, 2, 1, 8)),
        ("dw", (2, 3, 3, 1, 8)),
        ("dbias", (1, 4)),
        ("dbias", (8,)),
    ],
    ids=str,
)
def test_the_target_refuses_an_array_that_does_not_fit(name, shape):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"INVALID_ARG.*{name} "):
        call_the_target(CASE, **{name: np.zeros(shape, np.float32)})
