"""What is derived from a spec, shown on a toy primitive that the package knows nothing of.

Like a batch norm's first step, it gives a result for each example beside a float32 sum over the
batch of a bfloat16 input.
"""

import ctypes
import functools
import itertools
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support.backends import using_backend
from support.compare import assert_equal
from support.devices import DEVICES, exchanges, handler_inputs, make_mesh, on_four_devices, place
from support.inputs import with_axis
from support.runs import ROUTES

import jax_gradops as jg
from jax_gradops._backend import partition
from jax_gradops._backend.backends import Cpu
from jax_gradops._core.dtypes import accumulator_dtype
from jax_gradops._core.options import Options
from jax_gradops._core.spec import Call, Operand, Result, Role, Spec, Target, element
from jax_gradops._primitives.definition import define

EXAMPLES, CHANNELS = 8, 3
X, SCALE = (EXAMPLES, CHANNELS), (CHANNELS,)


def channels(options, x, scale):
    return x.shape[2:]


def accumulator(options, dtype):
    return accumulator_dtype(dtype)


def with_lax(options, x, scale):
    y = x * scale[:, None]
    return y, jnp.broadcast_to(x, y.shape).sum(1, jnp.float32)


Y = Result("y", Role.PER_EXAMPLE, channels)
SUM = Result("sum", Role.BATCH_SUM, channels, accumulator)
TOY = Spec(
    "toy",
    operands=(Operand("x", Role.PER_EXAMPLE), Operand("scale", Role.PER_PROBLEM)),
    results=(Y, SUM),
    target=Target("gradops_toy_v1"),
    lax_route=with_lax,
)
toy_p = define(TOY)


def toy(x, scale, implementation=None):
    y, total = toy_p.bind(x[None], scale[None], options=Options(implementation))
    return y[0], total[0]


def stock(x, scale):
    return x * scale, x.sum(0, jnp.float32)


def inputs_of(x_shape, scale_shape):
    """Sums of even two of these values need more than bfloat16's 8 bits."""
    rng = np.random.default_rng(0)
    x, scale = rng.integers(128, 256, x_shape), 2 ** rng.integers(0, 4, scale_shape)
    return x.astype("bfloat16"), scale.astype("bfloat16")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("toy") / "toy.so"
    flags = ["-std=c++20", "-shared", "-fPIC", "-isystem", jax.ffi.include_dir()]
    subprocess.run(
        ["c++", *flags, Path(__file__).with_name("toy_handler.cc"), "-o", path], check=True
    )
    return str(path)


@functools.cache
def toy_backend(library):
    name, handler = TOY.target.name, jax.ffi.pycapsule(ctypes.CDLL(library).Toy)
    jax.ffi.register_ffi_target(name, handler, platform="cpu")
    jax.ffi.register_ffi_target_as_batch_partitionable(name)
    extension = ModuleType("toy")
    extension.targets = lambda: {name: handler}
    return Cpu(extension)


def check(library, route, transform, inputs):
    """Compares `transform(toy)` with stock JAX on one device, and returns its compiled program."""
    with using_backend("cpu", toy_backend(library)):
        compiled = jax.jit(transform(partial(toy, implementation=route))).lower(*inputs).compile()
    assert_equal(compiled(*inputs), jax.jit(transform(stock))(*jax.device_get(inputs)))
    assert len(handler_inputs(compiled)) == (route == "native")
    return compiled


AXES = [(0, None), (None, 0), (1, 1)]
on_both_routes = pytest.mark.parametrize("route", ROUTES)


@on_both_routes
@pytest.mark.parametrize("axes", AXES, ids=str)
def test_a_sum_does_not_run_across_a_vmap(library, route, axes):
    inputs = inputs_of(*with_axis((X, SCALE), axes))
    check(library, route, partial(jax.vmap, in_axes=axes), inputs)


@on_both_routes
@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(AXES, AXES)), ids=str)
def test_a_sum_does_not_run_across_nested_vmaps(library, route, outer, inner):
    inputs = inputs_of(*with_axis(with_axis((X, SCALE), inner), outer, size=2))
    check(library, route, lambda f: jax.vmap(jax.vmap(f, inner), outer), inputs)


@on_both_routes
@pytest.mark.parametrize("mapped", [(), (3,)], ids=["plain", "under vmap"])
@on_four_devices
def test_a_sum_covers_every_shard_of_the_batch(library, route, mapped):
    specs = [P(*[None] * len(mapped), "data"), P()]
    x, _ = inputs = place(make_mesh("Auto"), inputs_of((*mapped, *X), SCALE), specs)
    compiled = check(library, route, lambda f: jax.vmap(f, (0, None)) if mapped else f, inputs)
    assert exchanges(compiled) == [("all-reduce", x.size // EXAMPLES)]
    assert handler_inputs(compiled) == [x.size // DEVICES] * (route == "native")


def test_a_sum_that_is_always_in_a_half_type_is_not_split():
    def shards(dtype_rule):
        spec = replace(TOY, results=(replace(SUM, dtype=dtype_rule),))
        x, scale = (jax.ShapeDtypeStruct((1, *shape), "bfloat16") for shape in (X, SCALE))
        return partition.count_shards(Call(spec, Options(None), [x, scale], [scale], DEVICES))

    assert shards(accumulator) == shards(element) == DEVICES
    assert shards(lambda options, dtype: np.dtype("bfloat16")) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"results": (Y, replace(SUM, role=Role.PER_PROBLEM))}, "sum must be PER_EXAMPLE or a"),
        ({"operands": TOY.operands[1:]}, "no operand has a batch"),
        ({"operands": (Operand("x", Role.BATCH_SUM),)}, "an operand cannot be"),
    ],
)
def test_roles_that_would_hide_a_sum_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        replace(TOY, **changes)


def test_a_sum_cannot_pass_for_a_result_of_each_example():
    mistaken = define(replace(TOY, target=None, results=(Y, replace(SUM, role=Role.PER_EXAMPLE))))
    function = jax.jit(partial(mistaken.bind, options=Options(None)))
    # Even where the sum is as long as the batch.
    inputs = inputs_of((1, CHANNELS, CHANNELS), (1, CHANNELS))
    assert function.eval_shape(*inputs)[1].shape == (1, CHANNELS, CHANNELS)
    with pytest.raises(TypeError, match="sum, a PER_EXAMPLE result"):
        function.lower(*inputs)


def test_operands_are_held_to_the_spec():
    x, scale = inputs_of(X, SCALE)
    with pytest.raises(TypeError, match="scale must be bfloat16; got float32"):
        jax.eval_shape(toy, x, np.float32(scale))
    with pytest.raises(TypeError, match="takes the operands x, scale; got 1"):
        jax.eval_shape(partial(toy_p.bind, options=Options(None)), x[None])


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_a_backend_that_lacks_the_target_leaves_the_call_to_xla(backend, request):
    if backend == "cuda":
        request.getfixturevalue("cuda")
    inputs, reason = inputs_of(X, SCALE), f"there is no {backend} kernel for toy"
    assert [(step.route, step.reason) for step in jg.explain(toy, *inputs)] == [("xla", reason)]
    assert_equal(toy(*inputs), stock(*map(jnp.asarray, inputs)))
    with pytest.raises(ValueError, match=f"implementation='native' cannot be used: {reason}"):
        toy(*inputs, implementation="native")
