"""What XLA's GPU compiler makes of our programs: `make test-h100`. Nothing here runs."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec
from support.cases import with_gradients
from support.devices import exchanges
from support.h100 import (
    bytes_moved,
    compile_for_h100,
    cudnn_calls,
    on_h100,
    our_targets,
    tracing_for_cuda,
)
from support.operators import OPERATORS
from support.suite import Form

import jax_gradops as jg
from jax_gradops._backend import native
from jax_gradops._backend.cuda_defaults import trying_stencils

pytestmark = pytest.mark.h100

COPIES = ("copy", "transpose", "pad", "reverse")
LAYOUTS = {"channels_last": ("NHWC", "HWIO", "NHWC"), "channels_first": ("NCHW", "OIHW", "NCHW")}


def second_derivatives(function, *inputs):
    """Between them, the passes call every target of an operator."""
    y, backward = jax.vjp(function, *inputs)
    gradients, forward_again = jax.vjp(backward, y)
    return y, gradients, forward_again(gradients)


def test_every_target_is_accepted_and_lands_in_a_command_buffer(tmp_path):
    operators = [make(Form(2)) for name, make in OPERATORS.items() if name != "resize"]
    # Only this kind of layer has one kernel for all of its gradients.
    depthwise = partial(jg.conv, padding="SAME", groups=64, implementation="native")

    def everything(all_inputs, x, w):
        return with_gradients(depthwise)(x, w, x), [
            second_derivatives(partial(operator.ours, implementation="native"), *inputs)
            for operator, inputs in zip(operators, all_inputs, strict=True)
        ]

    types = [[on_h100(a.shape, a.dtype) for a in operator.inputs()] for operator in operators]
    x, w = layer_types("channels_last", "float32", 64, 64, 3, 64)
    compiled = compile_for_h100(everything, types, x, w, xla_dump_to=str(tmp_path))
    calls = our_targets(compiled)
    assert {f"gradops_{name}_v1" for name in calls} == set(native.cuda.targets())
    (thunks,) = (path.read_text() for path in tmp_path.glob("*thunk_sequence_after*"))
    # Those in a command buffer are indented.
    assert len(re.findall(r"^ +\d+: kCustomCall", thunks, re.M)) == calls.total()


def layer_types(layout, dtype, channels, filters, window, groups, size=28, **placing):
    x, w = (16, size, size, channels), (window, window, channels // groups, filters)
    if layout == "channels_first":
        x, w = (16, channels, size, size), (filters, channels // groups, window, window)
    return on_h100(x, dtype, **placing, sharded=bool(placing)), on_h100(w, dtype, **placing)


def compile_passes(function, x, *rest):
    y = jax.eval_shape(function, x, *rest)
    return compile_for_h100(with_gradients(function), x, *rest, x.update(shape=y.shape))


def assert_same_work(ours, stock):
    assert cudnn_calls(stock)
    assert cudnn_calls(ours) == cudnn_calls(stock)
    assert bytes_moved(ours, *COPIES) <= bytes_moved(stock, *COPIES)
    assert ours.memory_analysis().temp_size_in_bytes <= stock.memory_analysis().temp_size_in_bytes


# Channels, filters, window, groups; stride, padding, dilation.
LAYERS = {
    "3x3": ((64, 64, 3, 1), (1, "SAME", 1)),
    "strided": ((64, 128, 3, 1), (2, "SAME", 1)),
    "stem": ((3, 64, 7, 1), (2, [(3, 3)] * 2, 1)),
    "shortcut": ((64, 128, 1, 1), (2, "VALID", 1)),
    "dilated": ((64, 64, 3, 1), (1, "SAME", 2)),
    "grouped": ((128, 128, 3, 32), (2, [(1, 1)] * 2, 1)),
    "dilated depthwise": ((64, 64, 3, 64), (1, "SAME", 2)),
}
FORMS = [("channels_last", "bfloat16"), ("channels_first", "float32")]


def twins(layout, groups, stride, padding, dilation):
    """A layer as ours and as `lax`'s."""
    ours = partial(
        jg.conv, stride=stride, padding=padding, dilation=dilation, groups=groups, layout=layout
    )
    steps = (stride,) * 2, padding, None, (dilation,) * 2
    return ours, lambda x, w: lax.conv_general_dilated(x, w, *steps, LAYOUTS[layout], groups)


@pytest.mark.parametrize(("layout", "dtype"), FORMS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gets_the_cudnn_calls_of_lax(name, layout, dtype):
    sizes, steps = LAYERS[name]
    types = layer_types(layout, dtype, *sizes)
    assert_same_work(*(compile_passes(f, *types) for f in twins(layout, sizes[-1], *steps)))


def test_a_bias_and_a_relu_fuse_as_they_do_for_lax():
    ours, stock = twins("channels_last", 1, 1, "SAME", 1)
    types = *layer_types("channels_last", "float16", 64, 64, 3, 1), on_h100((64,), "float16")
    assert_same_work(
        compile_for_h100(lambda x, w, bias: jax.nn.relu(ours(x, w, bias)), *types),
        compile_for_h100(lambda x, w, bias: jax.nn.relu(stock(x, w) + bias), *types),
    )


@pytest.mark.parametrize(("layout", "dtype"), FORMS)
@pytest.mark.parametrize(("window", "padding"), [(4, "SAME"), (3, "SAME")])
def test_a_transposed_layer_gets_the_cudnn_calls_of_lax(window, padding, layout, dtype):
    def stock(x, w):
        return lax.conv_transpose(x, w, (2, 2), padding, None, LAYOUTS[layout], True)

    ours = partial(jg.conv_transpose, stride=2, padding=padding, layout=layout)
    types = layer_types(layout, dtype, 64, 64, window, 1)
    assert_same_work(compile_for_h100(ours, *types), compile_for_h100(stock, *types))

    # JAX makes the weight gradient a forward pass with an image for its window; cuDNN's own
    # weight gradient, which the plain layer gets, is the better call.
    plain = twins(layout, 1, 2, padding, 1)[1]
    large = types[0].update(shape=jax.eval_shape(ours, *types).shape)
    passes = compile_passes(ours, *types)
    assert cudnn_calls(passes) == cudnn_calls(compile_passes(plain, large, types[1]))
    assert bytes_moved(passes, *COPIES) <= bytes_moved(compile_passes(stock, *types), *COPIES)


@pytest.mark.parametrize("groups", [1, 64])
def test_four_devices_gather_nothing_and_widen_no_activation(groups):
    def block(x, w):
        return jg.max_pool(jg.conv(x, w, padding="SAME", groups=groups), 2)

    x, w = layer_types("channels_last", "bfloat16", 64, 64, 3, groups, devices=4)
    with trying_stencils(True):
        compiled = compile_passes(block, x, w)
    assert exchanges(compiled) == [("all-reduce", w.size)]
    assert ("conv_backward" in our_targets(compiled)) == (groups > 1)
    assert not re.search(r"f32\[[\d,]*28,28,64\]", compiled.as_text())


@pytest.mark.parametrize(
    ("form", "window", "stride", "more_copies"),
    [(FORMS[0], 3, 1, 0), (FORMS[0], 1, 2, 0), (FORMS[1], 3, 2, 2)],
    ids=str,
)
def test_each_of_four_devices_gets_the_calls_of_a_grouped_layer(form, window, stride, more_copies):
    ours, stock = twins(form[0], 32, stride, "SAME", 1)
    x, w = layer_types(*form, 128, 128, window, 32, devices=4)
    compiled = compile_passes(ours, x, w)
    share = on_h100((len(x) // 4, *x.shape[1:]), x.dtype), on_h100(w.shape, w.dtype)
    alone = compile_passes(stock, *share)
    assert exchanges(compiled) == [("all-reduce", w.size)]
    assert cudnn_calls(compiled) == cudnn_calls(alone)
    more = (bytes_moved(compiled, *COPIES) - bytes_moved(alone, *COPIES)) / x.dtype.itemsize
    assert round(more / share[0].size) <= more_copies


def test_a_dilated_grouped_layer_on_four_devices_reaches_cudnn_and_gathers_nothing():
    x, w = layer_types(*FORMS[0], 128, 128, 3, 32, devices=4)
    compiled = compile_passes(twins("channels_last", 32, 1, "SAME", 2)[0], x, w)
    assert exchanges(compiled) == [("all-reduce", w.size)]
    assert cudnn_calls(compiled).total() == 3


def members(array, *spec):
    sharding = array.sharding.update(spec=PartitionSpec(*spec))
    return jax.ShapeDtypeStruct((4, *array.shape), array.dtype, sharding=sharding)


@pytest.mark.parametrize("sharded", ["batch", "members"])
@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
def test_an_ensemble_on_four_devices_reaches_cudnn_and_gathers_nothing(order, sharded):
    layer = twins("channels_last", 1, 1, "SAME", 1)[0]
    x, w = layer_types("channels_last", "bfloat16", 32, 32, 3, 1, devices=4)
    specs = [(None, "data"), ()] if sharded == "batch" else [("data",)] * 2
    x, w = members(x, *specs[0]), members(w, *specs[1])
    passes = with_gradients(jax.vmap(layer))
    passes = passes if order == "grad of vmap" else jax.vmap(with_gradients(layer))
    compiled = compile_for_h100(passes, x, w, x)
    assert exchanges(compiled) == [("all-reduce", w.size)] * (sharded == "batch")
    assert cudnn_calls(compiled).total() == 3


@pytest.mark.parametrize(("groups", "x_axis"), [(1, 0), (1, None), (8, 0), (8, None)])
def test_vmap_over_weights_gets_the_cudnn_calls_of_lax(groups, x_axis):
    x, w = layer_types("channels_last", "bfloat16", 32, 32, 3, groups)
    types = x if x_axis is None else members(x), members(w), members(x)
    layers = twins("channels_last", groups, 1, "SAME", 1)
    axes = x_axis, 0
    ours, stock = (compile_for_h100(with_gradients(jax.vmap(f, axes)), *types) for f in layers)
    if groups > 1 and x_axis == 0:
        assert cudnn_calls(ours) == cudnn_calls(stock) != {}
        assert bytes_moved(ours, *COPIES) <= bytes_moved(stock, *COPIES) + 2 * 2 * types[0].size
    else:
        assert_same_work(ours, stock)
    if groups == 1:
        mapped = (jax.vmap(with_gradients(f), (*axes, 0)) for f in layers)
        assert_same_work(*(compile_for_h100(f, *types) for f in mapped))


def pool(operation, window, x):
    initial = {lax.max: -np.inf, lax.add: 0.0}[operation]
    return lax.reduce_window(x, initial, operation, window, window, "VALID")


def differentiated(function):
    return jax.grad(lambda x: (function(x) ** 2).sum())


LEFT_TO_XLA = {
    "global average": differentiated(partial(pool, lax.add, (1, 32, 32, 1))),
    "average": differentiated(partial(pool, lax.add, (1, 2, 2, 1))),
    "maximum alone": partial(pool, lax.max, (1, 2, 2, 1)),
    "channels-first maximum": differentiated(partial(pool, lax.max, (1, 1, 2, 2))),
    "channels-first depthwise": differentiated(
        lambda x: twins("channels_first", 32, 1, "SAME", 1)[1](x, x[0, :, None, :3, :3])
    ),
    "dense": differentiated(lambda x: twins("channels_last", 1, 2, "SAME", 1)[1](x, x[:3, :3])),
}


@pytest.mark.parametrize("name", LEFT_TO_XLA)
def test_what_enable_leaves_to_xla_is_the_stock_program(name):
    def lowered():
        with tracing_for_cuda():
            return jax.jit(LEFT_TO_XLA[name]).lower(on_h100((8, 32, 32, 32), "bfloat16")).as_text()

    stock = lowered()
    with jg.enabled():
        assert lowered() == stock
