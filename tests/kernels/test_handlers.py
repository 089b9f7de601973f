"""The FFI handlers called directly: they check what they get, and never abort."""

import contextlib
import re

import jax
import numpy as np
import pytest
from support.backends import (
    cuda_has,
    cuda_kernels,
    native_extension,
    registered_name,
    skip_unless_cuda_has,
)
from support.handler_calls import (
    INDICES,
    PADDED,
    POOL,
    POOLED,
    WINNERS,
    W,
    X,
    buffer,
)
from support.operators import HANDLER_CALLS
from support.runs import run_on

from jax_gradops import _cpu

# On CUDA these have a further result.
WITH_WORKSPACE = ("conv_weight_grad", "bias_grad", "unpool", "pad_value_grad")
WORKSPACE = buffer(64, "uint8")
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True, params=["cpu", CUDA])
def backend(request):
    with cuda_kernels() if request.param == "cuda" else contextlib.nullcontext():
        yield


LAYOUT_FLAGS = ("channels_first", "filters_first")
# Depending on when XLA runs the call, an error arrives as either type.
ERRORS = (jax.errors.JaxRuntimeError, ValueError)


def call(name, workspaces=(WORKSPACE,), **changes):
    """The good call of a handler, with some buffers or attributes replaced, added or None."""
    if native_extension() is not _cpu:
        skip_unless_cuda_has([name])
    buffers, attributes = HANDLER_CALLS[name]
    attributes = attributes | {key: changes[key] for key in LAYOUT_FLAGS if key in changes}
    *inputs, output = buffers
    inputs += [key for key in changes if key not in buffers | attributes]
    values = buffers | attributes | changes
    *operands, result = (
        buffer(values[key]) if isinstance(values[key], tuple) else values[key]
        for key in (*inputs, output)
        if values[key] is not None
    )
    options = {
        key: np.int64(values[key]) if type(values[key]) in (int, list) else values[key]
        for key in attributes
        if values[key] is not None
    }
    takes_workspace = native_extension() is not _cpu and name in WITH_WORKSPACE
    results = [result, *workspaces] if takes_workspace else [result]
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in results]
    function = jax.ffi.ffi_call(registered_name(f"gradops_{name}_v1"), types)
    return jax.block_until_ready(function(*operands, **options))[0]


def test_every_handler_is_covered_here():
    names = [name for name in HANDLER_CALLS if native_extension() is _cpu or cuda_has([name])]
    # These are no operator's. test_loop_kernels.py and test_chains.py call their handlers wrongly.
    targets = set(native_extension().targets()) - {"gradops_fused_loop_v1", "gradops_chain_v1"}
    targets.discard("gradops_product_chain_v1")  # The C++ driver does.
    targets.discard("gradops_conv_backward_v1")  # As test_cuda_gradients.py does for this one.
    assert targets == {f"gradops_{name}_v1" for name in names}


@pytest.mark.parametrize("name", HANDLER_CALLS)
def test_a_good_call_runs(name):
    assert not run_on("native", [name], call, name).any()


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("conv_forward", "x", (2, 6, 4)),
        ("conv_forward", "x", buffer(X, "int32")),
        ("conv_forward", "w", (1, 3, 5, 8)),
        ("conv_forward", "w", (2, 3, 4, 8)),
        ("conv_forward", "w", buffer(W, "float16")),
        ("conv_forward", "bias", (1, 7)),
        ("conv_forward", "y", (1, 2, 5, 8)),
        ("conv_forward", "y", (1, 3, 4, 8)),
        ("conv_forward", "stride", [0]),
        ("conv_forward", "stride", [1, 1]),
        ("conv_forward", "dilation", [2**62]),
        ("conv_forward", "padding_low", [-(2**63)]),
        ("conv_forward", "groups", 0),
        ("conv_forward", "groups", 3),
        ("conv_input_grad", "dy", (1, 2, 3, 8)),
        ("conv_input_grad", "bias", (1, 8)),
        ("conv_weight_grad", "dy", (1, 3, 4, 8)),
        ("conv_weight_grad", "dw", (1, 3, 3, 8)),
        ("bias_grad", "dbias", (1, 9)),
        ("max_pool", "y", (1, 2, 4, 5)),
        ("max_pool", "window", [0]),
        ("max_pool", "overhang", [2**62]),
        ("max_pool_scatter", "winners", buffer((1, 2, 3, 4), "uint8")),
        ("max_pool_scatter", "winners", buffer(POOLED, "int8")),
        ("max_pool_gather", "winners", buffer((2, 2, 4, 4), "uint8")),
        ("avg_pool", "x", buffer(X, "float16")),
        ("avg_pool_grad", "dy", (1, 2, 5, 4)),
        ("adaptive_max_pool", "y", (1, 2, 4, 5)),
        ("adaptive_max_pool", "x", (2, 2, 6, 4)),
        ("adaptive_avg_pool", "y", (1, 2, 4, 4, 4)),
        ("adaptive_avg_pool", "x", (1, 2, 4)),
        ("adaptive_avg_pool_grad", "dy", (1, 3, 4, 4)),
        ("adaptive_avg_pool_grad", "dy", buffer(POOLED, "bfloat16")),
        ("unpool", "indices", WINNERS),
        ("unpool", "indices", buffer((1, 2, 3, 4), "int32")),
        ("unpool", "indices", buffer((2, 2, 4, 4), "int32")),
        ("unpool", "unpooled", (1, 2, 6, 5)),
        ("unpool", "unpooled", (1, 2, 3, 2, 4)),
        ("unpool_grad", "unpooled", (1, 1, 6, 4)),
        ("unpool_grad", "indices", buffer(POOLED)),
        ("im2col", "cols", (1, 2, 4, 13)),
        ("im2col", "cols", (1, 2, 5, 12)),
        ("im2col", "cols", (1, 2, 12, 4)),
        ("im2col", "x", buffer(X, "float16")),
        ("im2col", "window", [2**62]),
        ("im2col", "stride", [-1]),
        ("col2im", "cols", (1, 2, 4, 8)),
        ("col2im", "cols", (3, 2, 4, 12)),
        ("col2im", "overhang", [0, 0]),
        ("pad", "x", (1, 2, 6)),
        ("pad", "x", (2, 2, 6, 4)),
        ("pad", "y", (1, 2, 9, 4)),
        ("pad", "value", ()),
        ("pad", "value", (0,)),
        ("pad", "value", buffer(1, "float16")),
        ("pad", "padding_low", [0, 1]),
        ("pad", "padding_high", [0, 2**63 - 1, 0]),
        ("pad_value_grad", "padding_low", [0, 8, 0]),
        ("pad_value_grad", "dvalue", (1, 1)),
        ("pad_value_grad", "dy", ()),
    ],
    ids=lambda value: f"{value.dtype}{value.shape}" if hasattr(value, "ndim") else str(value),
)
def test_a_bad_call_is_an_error_that_names_the_culprit(name, key, value):
    with pytest.raises(ERRORS, match="INVALID_ARGUMENT") as caught:
        call(name, **{key: value})
    # A gradient may go by the name of the array whose shape it has.
    caught.match(rf"\b({key}|{re.sub('^d(?=[xyw]$)', '', key)})\b")


@pytest.mark.parametrize(
    ("name", "operand"), [("max_pool_scatter", "dy"), ("max_pool_gather", "x")]
)
def test_winners_beyond_the_window_select_nothing(name, operand):
    ones = np.ones(HANDLER_CALLS[name][0][operand], np.float32)
    assert not call(name, winners=WINNERS + 200, **{operand: ones}).any()


@pytest.mark.parametrize("index", [-(2**31), -1, 6, 2**31 - 1])
@pytest.mark.parametrize(("name", "operand"), [("unpool", "y"), ("unpool_grad", "unpooled")])
def test_indices_out_of_range_select_nothing(name, operand, index):
    ones = {operand: np.ones(HANDLER_CALLS[name][0][operand], np.float32)}
    assert call(name, **ones).any()
    assert not call(name, indices=INDICES + index, **ones).any()


@pytest.mark.parametrize("name", HANDLER_CALLS)
def test_surplus_operands_are_refused(name):
    with pytest.raises(ERRORS, match="INVALID_ARGUMENT"):
        call(name, first_surplus=X, second_surplus=X)


def mistakes(name):
    """Every attribute missing, mistyped or absurd; every array of another type, rank or size."""
    buffers, attributes = HANDLER_CALLS[name]
    for key, value in attributes.items():
        # An equal scalar of another type would find the good call in jit's cache.
        yield from ((key, wrong) for wrong in (None, "text", np.int32(value) + np.int32(2)))
        if isinstance(value, list):
            for wrong in ([], [*value, 1], [2**63 - 1] * len(value), [-(2**63)] * len(value)):
                if key != "weights" or len(wrong) != len(value):  # Any bits are a weight.
                    yield key, wrong
    for key, value in buffers.items():
        array = buffer(value) if isinstance(value, tuple) else value
        yield key, array.astype("int8")
        for shape in ((), (1,) * 9, (*array.shape[:-1], array.shape[-1] + 1)):
            # The border's sum has no other array to disagree with.
            if name != "pad_value_grad" or len(shape) != array.ndim:
                yield key, buffer(shape, array.dtype)
    if len(buffers) > 2 and "bias" not in buffers:
        yield next(iter(buffers)), None


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("name", HANDLER_CALLS)
def test_every_mistake_is_refused(name):
    """The backends share their parsers."""
    accepted = []
    for key, value in mistakes(name):
        try:
            call(name, **{key: value})
            accepted.append((key, value))
        except ERRORS as error:
            assert f"gradops_{name}_v1: " in str(error)
            assert "INVALID_ARGUMENT" in str(error)
    assert accepted == []


@pytest.mark.parametrize("backend", [CUDA], indirect=True)
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("conv_forward", {"x": (1, 2, 4, 6), "y": (1, 2, 8, 4), "channels_first": True}),
        ("conv_input_grad", {"w": (1, 8, 4, 3), "filters_first": True}),
        ("conv_weight_grad", {"dw": (1, 8, 4, 3), "filters_first": True}),
        ("bias_grad", {"dy": (1, 2, 8, 4), "channels_first": True}),
    ],
)
def test_cuda_refuses_the_layouts_that_it_has_no_kernels_for(name, changes):
    with pytest.raises(ERRORS, match=r"INVALID_ARG.*_first is set"):
        call(name, **changes)


@pytest.mark.parametrize("backend", [CUDA], indirect=True)
@pytest.mark.parametrize("name", WITH_WORKSPACE)
@pytest.mark.parametrize(
    "workspaces",
    [[], [WORKSPACE] * 2, [buffer(16)], [buffer((), "uint8")], [buffer((4, 4, 4), "uint8")]],
    ids=["none", "two", "floats", "scalar", "cube"],
)
def test_a_bad_workspace_is_refused(name, workspaces):
    with pytest.raises(ERRORS, match=r"INVALID_ARG.*workspace"):
        call(name, workspaces)


def test_a_border_around_an_enormous_array_is_summed():
    widths = {"padding_low": [1, -(2**40), -(2**40)], "padding_high": [0, 0, -(2**40)]}
    assert call("pad_value_grad", dy=np.ones(PADDED, np.float32), **widths).tolist() == [27]


def test_two_problem_axes_act_as_one():
    def pool(x, shape):
        options = {key: np.int64(value) for key, value in POOL.items()}
        target = registered_name("gradops_max_pool_v1")
        function = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct(shape, x.dtype))
        return jax.block_until_ready(function(x, **options, two_problem_axes=True))

    x = np.arange(6 * 48, dtype=np.float32).reshape(2, 3, *X[1:])
    np.testing.assert_array_equal(pool(x, (2, 3, *POOLED[1:])), x[..., 2:, :])
    with pytest.raises(ERRORS, match="two_problem_axes"):
        pool(x.ravel(), (2, 3, *POOLED[1:]))
