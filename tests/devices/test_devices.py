"""Every operator on four devices: the results of one device, with nothing needless exchanged."""

import contextlib
import functools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support.backends import cuda_kernels
from support.compare import assert_close, assert_equal
from support.devices import DEVICES, exchanges, handler_inputs, make_mesh, on_four_devices, place
from support.inputs import arrays
from support.operators import OPERATORS
from support.runs import ROUTES, calls_per_pass, exported, run_counting
from support.suite import Form

import jax_gradops as jg

BATCH = 8
KINDS = ("Auto", "Explicit")
# The operators between them bind every primitive.
FAMILIES = (
    "conv",
    "max_pool",
    "avg_pool",
    "adaptive_max_pool",
    "adaptive_avg_pool",
    "im2col",
    "pad",
    "resize",
)


def by_kind(*pairs):
    """Explicit types pass through each operator's own code. Other kinds see only its primitives."""
    names = {kind: OPERATORS if kind == "Explicit" else FAMILIES for _, kind in pairs}
    cases = [(name, layout, kind) for layout, kind in pairs for name in names[kind]]
    return pytest.mark.parametrize(("name", "layout", "kind"), cases)


def loss(function, inputs):
    return (function(*inputs) ** 2).sum()


def gradient(function, inputs):
    return jax.grad(partial(loss, function))(inputs)


def two_derivatives(function, inputs):
    def along_inputs(inputs):
        first = gradient(function, inputs)
        return sum((a * b).sum() for a, b in zip(first, inputs, strict=True)), first

    return jax.grad(along_inputs, has_aux=True)(inputs)


def under_vmap(function, inputs):
    """The gradient of a model of one example; of each pair of examples; and of an ensemble."""
    x, *rest = inputs

    def each_example(x, *rest):
        return jax.vmap(lambda x: function(x, *rest))(x)

    pairs = jax.vmap(lambda x: gradient(function, [x, *rest]))(x.reshape(-1, 2, *x.shape[1:]))
    results = [gradient(each_example, inputs), pairs]
    if rest:
        # The members share the images, and the bias if there is one.
        own, shared = (rest[:-1], rest[-1:]) if len(rest) > 1 else (rest, [])
        axes = [None] + [0] * len(own) + [None] * len(shared)
        members = [x, *(jnp.stack([a, -a]) for a in own), *shared]
    else:
        axes, members = 0, [jnp.stack([x, -x])]
    return *results, gradient(jax.vmap(function, axes), members)


def operator_and_inputs(name, layout="NHWC", batch=BATCH):
    operator = OPERATORS[name](Form(2, layout == "NCHW"))
    (_, *example), *rest = operator.shapes
    # Small, so that second derivatives stay among float32's integers.
    return operator, [a.clip(-1, 1) for a in arrays((batch, *example), *rest)]


@functools.cache
def on_one_device(program, name, layout="NHWC", batch=BATCH):
    """The compiled program and its results, which test_operators.py compares with stock JAX."""
    operator, inputs = operator_and_inputs(name, layout, batch)
    compiled = jax.jit(partial(program, operator.ours)).lower(inputs).compile()
    return compiled, jax.device_get(compiled(inputs))


def batch_specs(inputs):
    return [P("data")] + [P()] * (len(inputs) - 1)


def compile_and_check(program, function, inputs, want, tolerance=0):
    compiled = jax.jit(partial(program, function)).lower(inputs).compile()
    got, runs = run_counting(compiled, inputs)
    assert_close(got, want, tolerance)
    assert sum(runs.values()) == DEVICES * len(handler_inputs(compiled))
    return compiled


def check_data_parallel(program, name, layout, kind, implementation="native"):
    """Returns the compiled program, having checked that all it exchanges is sums."""
    operator, inputs = operator_and_inputs(name, layout)
    function = partial(operator.ours, implementation=implementation)
    mesh, specs = make_mesh("Auto" if kind == "Auto" else "Explicit"), batch_specs(inputs)
    if kind == "shard_map":
        function = jax.shard_map(function, in_specs=tuple(specs), out_specs=P("data"))
    alone, want = on_one_device(program, name, layout)
    with contextlib.nullcontext() if kind == "Auto" else jax.set_mesh(mesh):
        compiled = compile_and_check(
            program, function, place(mesh, inputs, specs), want, operator.tolerance
        )
    assert [name for name, _ in exchanges(compiled)] == ["all-reduce"] * (len(inputs) > 1)
    assert bool(handler_inputs(compiled)) == (implementation == "native")
    # An ensemble's shared input is repeated for each member, so those sizes differ.
    if implementation == "native" and program is not under_vmap:
        assert {DEVICES * size for size in handler_inputs(compiled)} == set(handler_inputs(alone))
    return compiled


# test_vmap_gathers_nothing and test_pmap have each kind in the other layout.
@pytest.mark.parametrize(
    ("layout", "kind"), [("NHWC", "Auto"), ("NCHW", "Explicit"), ("NHWC", "shard_map")]
)
@pytest.mark.parametrize("name", OPERATORS)
@on_four_devices
def test_each_device_differentiates_its_share_of_the_batch(name, layout, kind):
    check_data_parallel(two_derivatives, name, layout, kind)


@by_kind(("NHWC", "Explicit"), ("NCHW", "Auto"))
@on_four_devices
def test_vmap_gathers_nothing(name, layout, kind):
    check_data_parallel(under_vmap, name, layout, kind)


@pytest.mark.parametrize("name", [*FAMILIES, "conv_transpose"])
@on_four_devices
def test_the_xla_route_gathers_nothing(name):
    check_data_parallel(two_derivatives, name, "NCHW", "Explicit", "xla")


@on_four_devices
def test_the_xla_route_under_vmap_and_shard_map():
    check_data_parallel(under_vmap, "conv", "NCHW", "Auto", "xla")
    check_data_parallel(two_derivatives, "conv", "NHWC", "shard_map", "xla")


@pytest.mark.parametrize("name", ["conv", "max_pool", "max_unpool", "pad"])
@on_four_devices
def test_the_cuda_kernels_take_shares_and_workspaces(name):
    on_one_device(two_derivatives, name, "NCHW")
    with cuda_kernels():
        check_data_parallel(two_derivatives, name, "NCHW", "Auto")


@pytest.mark.parametrize("kind", KINDS)
@on_four_devices
def test_a_layer_of_two_groups_exchanges_its_parameters_gradients_alone(kind):
    compiled = check_data_parallel(gradient, "conv", "NHWC", kind)
    _, (_, w, bias) = operator_and_inputs("conv")
    assert exchanges(compiled) == [("all-reduce", w.size + bias.size)]


@pytest.mark.parametrize("name", FAMILIES)
@on_four_devices
def test_pmap(name):
    operator, (x, *rest) = operator_and_inputs(name, "NCHW")

    def step(x, rest):
        dx, *others = gradient(operator.ours, [x, *rest])
        return dx, lax.psum(others, "data")

    mapped = jax.pmap(step, "data", in_axes=(0, None), out_axes=(0, None))
    (dx, others), runs = run_counting(mapped, x.reshape(DEVICES, -1, *x.shape[1:]), rest)
    operator.assert_close(
        (np.reshape(dx, x.shape), others), on_one_device(two_derivatives, name, "NCHW")[1][1]
    )
    assert runs and all(count % DEVICES == 0 for count in runs.values())


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", ["conv", "separable_conv", "max_unpool", "pad"])
@on_four_devices
def test_gradients_taken_inside_shard_map(name, check_vma):
    operator, inputs = operator_and_inputs(name)

    def step(inputs):
        dx, *others = gradient(operator.ours, inputs)
        # With check_vma, the gradient of what the devices share arrives summed.
        return [dx, *(others if check_vma else lax.psum(others, "data"))]

    specs, mesh = batch_specs(inputs), make_mesh("Auto")
    mapped = jax.shard_map(step, mesh=mesh, in_specs=(specs,), out_specs=specs, check_vma=check_vma)
    assert_equal(jax.jit(mapped)(inputs), on_one_device(two_derivatives, name)[1][1])


@on_four_devices
def test_shard_map_with_shared_images_and_filters_that_vary():
    x, w, bias = inputs = arrays((2, 6, 5, 3), (3, 3, 3, 8), (8,))
    channels = P(None, None, None, "data")
    mapped = jax.shard_map(
        jg.conv, mesh=make_mesh("Auto"), in_specs=(P(), channels, P("data")), out_specs=channels
    )
    assert_equal(jax.jit(partial(gradient, mapped))([x, w, bias]), gradient(jg.conv, inputs))


@pytest.mark.parametrize("kind", KINDS)
@on_four_devices
def test_shard_map_over_one_of_two_axes(kind):
    operator, inputs = operator_and_inputs("conv")
    mesh, specs = make_mesh(kind, kind), batch_specs(inputs)
    mapped = jax.shard_map(
        operator.ours, in_specs=tuple(specs), out_specs=P("data"), axis_names={"data"}
    )
    alone, want = on_one_device(gradient, "conv")
    with jax.set_mesh(mesh):
        inputs = place(mesh, inputs, [P(("data", "model")), *specs[1:]])
        compiled = compile_and_check(gradient, mapped, inputs, want)
    if kind == "Auto":
        assert {name for name, _ in exchanges(compiled)} == {"all-reduce"}
        assert [DEVICES * size for size in handler_inputs(compiled)] == handler_inputs(alone)


def halves(array, axis, name):
    """A spec that splits `axis`, or if that is odd the nearest even axis before it."""
    even = [i for i in range(array.ndim) if array.shape[i] % 2 == 0 and i <= axis % array.ndim]
    return [name if [i] == even[-1:] else None for i in range(array.ndim)]


@by_kind(("NHWC", "Auto"), ("NCHW", "Explicit"))
@on_four_devices
def test_sharded_channels_pixels_and_weights_give_the_same_results(name, layout, kind):
    operator, (x, *rest) = operator_and_inputs(name, layout)
    of_x = [a or b for a, b in zip(halves(x, 1, "data"), halves(x, -1, "model"), strict=True)]
    specs, mesh = [of_x, *(halves(a, -1, "model") for a in rest)], make_mesh(kind, kind)
    want = on_one_device(two_derivatives, name, layout)[1][1]
    with jax.set_mesh(mesh):
        inputs = place(mesh, [x, *rest], specs)
        got, runs = run_counting(jax.jit(partial(gradient, operator.ours)), inputs)
    operator.assert_close(got, want)
    assert runs
    assert [jax.typeof(a) for a in got] == [jax.typeof(a) for a in inputs]


@pytest.mark.parametrize(("batch", "spec"), [(6, P("data")), (3, P()), (1, P()), (0, P("data"))])
@pytest.mark.parametrize("kind", KINDS)
@on_four_devices
def test_batches_that_not_all_devices_divide(kind, batch, spec):
    operator, inputs = operator_and_inputs("conv", batch=batch)
    inputs = place(make_mesh(kind, kind), inputs, [spec, P(), P()])
    want = on_one_device(gradient, "conv", batch=batch)[1]
    compiled = jax.jit(partial(gradient, operator.ours)).lower(inputs).compile()
    assert_equal(compiled(inputs), want)
    assert {name for name, _ in exchanges(compiled)} <= {"all-reduce"}


@pytest.mark.parametrize("kind", KINDS)
@on_four_devices
def test_padding_the_sharded_axis(kind):
    inputs = arrays((BATCH, 3), ())

    def function(x, value):
        return jg.pad(x, [(2, -1), (1, 0)], value)

    sharded = place(make_mesh(kind), inputs, batch_specs(inputs))
    assert_equal(jax.jit(partial(gradient, function))(sharded), gradient(function, inputs))


@pytest.mark.parametrize("kind", KINDS)
@on_four_devices
def test_direct_backward_calls_and_indices_without_jit(kind):
    def results(x, w, dy):
        pooled, indices = jg.max_pool(x, 2, return_indices=True)
        by_example = [
            jg.max_unpool(pooled, indices, 4),
            jg.adaptive_max_pool(x, 3, return_indices=True),
            jg.max_pool_backward(pooled, x, 2),
            jg.avg_pool_backward(pooled, x.shape, 2),
            jg.pad_backward(x, [(0, 0), (1, 0), (0, 1)]),
        ]
        dx, *sums = jg.conv_backward(dy, x, w)
        return jax.tree.leaves([by_example, dx]), sums

    inputs, mesh = arrays((BATCH, 4, 3), (2, 3, 5), (BATCH, 3, 5)), make_mesh(kind)
    by_example, sums = results(*place(mesh, inputs, [P("data"), P(), P("data")]))
    assert_equal((by_example, sums), results(*inputs))
    assert {a.sharding.shard_shape(a.shape)[0] for a in by_example} == {BATCH // DEVICES}
    assert all(a.sharding.is_fully_replicated for a in sums)


@on_four_devices
def test_a_sharded_carry_through_scan_checkpoint_and_forward_mode():
    def model(x, ws):
        @jax.checkpoint
        def layer(x, w):
            return jg.max_pool(jg.conv(x, w, padding=1), 3, stride=1, padding=1), None

        return lax.scan(layer, x, ws)[0]

    def results(inputs):
        with jg.forward_mode():
            along_inputs = jax.jvp(model, inputs, inputs)
        return gradient(model, inputs), along_inputs

    inputs, mesh = arrays((BATCH, 5, 2), (2, 3, 2, 2)), make_mesh("Explicit", "Explicit")
    want = jax.jit(results)(inputs)
    with jax.set_mesh(mesh):
        assert_equal(jax.jit(results)(place(mesh, inputs, [P("data", None, "model"), P()])), want)


@pytest.mark.parametrize("kind", KINDS)
@on_four_devices
def test_an_ensemble_sharded_by_member_exchanges_nothing(kind):
    operator, (x, w, bias) = operator_and_inputs("conv")

    def members(function, inputs):
        return jax.vmap(partial(gradient, function), [[None, 0, None]])(inputs)

    inputs = [x, np.stack([w, -w, w + 1, w - 1]), bias]
    want = jax.jit(partial(members, operator.ours))(inputs)
    inputs = place(make_mesh(kind), inputs, [P(), P("data"), P()])
    assert not exchanges(compile_and_check(members, operator.ours, inputs, want))


def sums_of(dy, **route):
    """The weight, bias and pad-value gradients, each of which is the sum of `dy`."""

    def function(w, bias, value):
        ones = jnp.ones_like(dy)
        border = jg.pad(ones[:, :0], [(0, 0), (1, 0), (0, 0)], value, **route)
        return jg.conv(ones, w, bias, **route) + border

    parameters = [jnp.ones(shape, dy.dtype) for shape in [(1, 1, 1), (1,), ()]]
    return [a.reshape(()) for a in jax.vjp(function, *parameters)[1](dy)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "large"), [("bfloat16", 256), ("float16", 60000)])
@on_four_devices
def test_half_types_round_once(dtype, large, kind):
    # Each share's sum would lose its 1, or overflow.
    values = [large, 1, -large, 1, large, large, -large, -large]
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        (dy,) = place(mesh, [np.array(values, dtype).reshape(BATCH, 1, 1)], [P("data")])
        for route in ROUTES:
            assert_equal(jax.jit(partial(sums_of, implementation=route))(dy), [2, 2, 2], dtype)


@pytest.mark.parametrize(
    ("channels", "groups", "size"), [(4, 4, 4), (4, 4, 40), (3, 3, 4), (3, 1, 4)]
)
@on_four_devices
def test_the_cuda_kernels_round_once_without_widening_their_operands(channels, groups, size):
    def gradients(x, dy):
        def layer(w, bias):
            return jg.conv(x, w, bias, padding=1, groups=groups, implementation="native")

        w = np.zeros((3, 3, channels // groups, channels), x.dtype)
        return jax.vjp(layer, w, w[0, 0, 0])[1](dy)

    # Each share's sum would lose its 1.
    x = np.ones((BATCH, size, size, channels), "bfloat16")
    dy = np.zeros_like(x)
    dy[:, 1, 1] = np.array([256, 1, -256, 1, 256, 256, -256, -256])[:, None]
    inputs = place(make_mesh("Auto"), [x, dy], [P("data")] * 2)
    with cuda_kernels():
        lowered = jax.jit(gradients).lower(*inputs)
        got, runs = run_counting(lowered.compile(), *inputs)
    assert list(runs.values()) == [DEVICES] * 2
    assert_equal(got, [np.full(a.shape, 2) for a in got], "bfloat16")
    assert f"{size}x{size}x{channels}xf32" not in lowered.as_text()


@pytest.mark.parametrize("size", [(4, 4), (600,)], ids=str)
@on_four_devices
def test_the_cuda_kernel_for_all_gradients_rounds_its_sums_once(size):
    x = np.ones((BATCH, *size, 4), "bfloat16")
    w, dy = np.ones((*[3] * len(size), 1, 4), x.dtype), np.zeros_like(x)
    dy[:, *[1] * len(size)] = np.array([256, 1, -256, 1, 256, 256, -256, -256])[:, None]
    backward = jax.jit(partial(jg.conv_backward, padding=1, groups=4, implementation="native"))
    inputs = place(make_mesh("Auto"), [dy, x, w], [P("data"), P("data"), P()])
    with cuda_kernels():
        (dx, *sums), runs = run_counting(backward, *inputs)
    assert calls_per_pass(runs) == {"conv_backward": DEVICES}
    assert_equal(sums, [np.full(a.shape, 2) for a in sums], "bfloat16")
    assert_equal(dx, backward(dy, x, w)[0])


@on_four_devices
def test_half_types_in_shard_map_are_summed_wide():
    mapped = jax.shard_map(sums_of, mesh=make_mesh("Auto"), in_specs=P("data"), out_specs=P())
    dy = np.array([256, 1, 1, -256], "bfloat16").reshape(DEVICES, 1, 1)
    assert_equal(jax.jit(mapped)(dy), [2, 2, 2], "bfloat16")
    # XLA widens such sums by itself on the CPU, but not everywhere.
    text = jax.jit(mapped).lower(dy).as_text()
    assert re.findall(r"all_reduce.*\n.*tensor<(\w+)>", text) == ["f32"] * 3


@pytest.mark.parametrize("kind", KINDS)
@on_four_devices
def test_export_for_four_devices(kind):
    operator, inputs = operator_and_inputs("conv")
    inputs = place(make_mesh(kind), inputs, batch_specs(inputs))
    function = exported(partial(gradient, operator.ours), inputs)
    want = on_one_device(gradient, "conv")[1]
    compiled = compile_and_check(lambda f, inputs: f(inputs), function, inputs, want)
    assert [name for name, _ in exchanges(compiled)] == ["all-reduce"]


@pytest.mark.parametrize("sharded_when_exported", [False, True])
@on_four_devices
def test_export_with_a_symbolic_batch_runs_on_four_devices(sharded_when_exported):
    operator, inputs = operator_and_inputs("conv")
    sharded = place(make_mesh("Auto"), inputs, batch_specs(inputs))
    shape = jax.export.symbolic_shape("4*n, ...", like=inputs[0].shape)
    sharding = sharded[0].sharding if sharded_when_exported else None
    any_x = jax.ShapeDtypeStruct(shape, "float32", sharding=sharding)
    function = exported(partial(gradient, operator.ours), [any_x, *inputs[1:]])
    assert_equal(function(sharded), on_one_device(gradient, "conv")[1])


@on_four_devices
def test_a_program_for_one_device_has_no_trace_of_the_others():
    operator, inputs = operator_and_inputs("conv")
    text = jax.jit(partial(gradient, operator.ours)).lower(inputs).as_text()
    assert text.count("custom_call @gradops_") == 4
    for mark in ("sdy.", "two_problem_axes", "stablehlo.reduce"):
        assert mark not in text
