"""Lowering for CUDA, which needs no GPU: the defaults, the workspaces, and a build without it."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.backends import emulator, skip_unless_cuda_has, using_backend
from support.cases import dense, depthwise, grouped, with_gradients
from support.h100 import tracing_for_cuda
from support.inputs import arrays
from support.operators import OPERATORS
from support.runs import run_python
from support.suite import Form

import jax_gradops as jg
from jax_gradops import _cpu
from jax_gradops._backend import backends, native
from jax_gradops._backend.backends import Cuda
from jax_gradops._backend.route import _warn_once, calls_among
from jax_gradops._dropin.jaxprs import equations_in

OURS = {"unpool", "patches"}
XLAS = {"dense", "narrow_groups", "empty", "bias", "pad"}
ALLOWED = [jax.export.DisabledSafetyCheck.custom_call(target) for target in _cpu.targets()]
LAYER = depthwise((28, 28), 5, channels=32, padding=2)


@pytest.fixture(autouse=True)
def built():
    """Where there is no nvcc, the emulator stands in: its planner is the same code."""
    with using_backend("cuda", Cuda(native.cuda or emulator())):
        yield


def lowered(function, inputs, *platforms):
    return jax.jit(function).trace(*inputs).lower(lowering_platforms=platforms).as_text()


def targets(text):
    return set(re.findall(r"custom_call @gradops_(\w+)_v\d", text))


def workspace_bytes(text, target):
    (line,) = (line for line in text.splitlines() if f"@gradops_{target}_v" in line)
    return int(re.search(r"tensor<(\d+)xui8>\)", line)[1])


def passes_of(name, implementation):
    operator = OPERATORS[name](Form(2))
    skip_unless_cuda_has(operator.passes)
    inputs = operator.inputs()
    inputs.append(jax.eval_shape(operator.ours, *inputs))
    return operator, with_gradients(partial(operator.ours, implementation=implementation)), inputs


@pytest.mark.parametrize("name", OPERATORS)
def test_native_always_gets_our_kernels(name):
    operator, function, inputs = passes_of(name, "native")
    assert targets(lowered(function, inputs, "cuda")) == set(operator.passes)
    assert {step.route for step in jg.explain_for("cuda", function, *inputs)} == {"native"}


@pytest.mark.parametrize("name", OPERATORS)
def test_the_default_follows_the_spec_and_explain_says_so(name):
    _, function, inputs = passes_of(name, None)
    steps = jg.explain_for("cuda", function, *inputs)
    forced = jg.explain_for("cuda", passes_of(name, "native")[1], *inputs)
    calls = calls_among([step for step, _ in equations_in(jax.make_jaxpr(function)(*inputs))])
    for step, native_step, call in zip(steps, forced, calls, strict=True):
        slower, kernel = call.target.slower_on_cuda, native_step.kernel
        reason = slower(call, kernel) if callable(slower) else slower
        if reason is None:
            assert step == native_step
            assert kernel not in XLAS
        else:
            assert (step.route, step.kernel) == ("xla", None)
            assert reason in step.reason
            assert kernel not in OURS
    ours = {step.operation.removesuffix("_winners") for step in steps if step.kernel}
    assert targets(lowered(function, inputs, "cuda")) == ours


@pytest.mark.parametrize(
    ("case", "kernel", "is_ours"),
    [
        (dense((8, 8)), "dense", False),
        (grouped((8, 8), 2, 16, 16), "dense", False),
        (grouped((8, 8), 8, 4, 4), "narrow_groups", False),
        (depthwise((8, 8), channels=8), "depthwise_stencil", False),
        (depthwise((8, 8), channels=8, stride=2), "depthwise_stencil", True),
        (depthwise((8, 8), 5, channels=8), "depthwise_stencil", True),
        (depthwise((8, 8), 5, channels=8, first=True), "depthwise_stencil", False),
        (depthwise((8, 8), 5, channels=8, multiplier=2), "depthwise", False),
        (dense((8, 8), channels=0), "empty", False),
    ],
    ids=str,
)
def test_of_the_convolutions_only_common_depthwise_ones_are_ours_by_default(case, kernel, is_ours):
    inputs = arrays(*case.shapes)
    forced = jg.explain_for("cuda", case.passes("native"), *inputs)
    assert sorted(step.kernel for step in forced) == sorted([kernel] * 3 + ["bias"])
    steps = jg.explain_for("cuda", case.passes(None), *inputs)
    assert [step.kernel for step in steps if step.kernel] == [kernel] * 3 * is_ours


def test_3x3_at_stride_1_is_ours_in_half_types():
    inputs = arrays((2, 8, 8, 8), (3, 3, 1, 8), dtype="bfloat16")
    assert jg.explain_for("cuda", jg.conv, *inputs, groups=8)[0].route == "native"


@pytest.mark.parametrize(
    ("pool", "shape", "layout", "routes"),
    [
        (jg.avg_pool, (4, 16, 16, 8), "NHWC", ["native", "native"]),
        (jg.avg_pool, (4, 16, 16, 3), "NHWC", ["xla", "xla"]),
        (jg.avg_pool, (4, 8, 16, 16), "NCHW", ["xla", "xla"]),
        (jg.max_pool, (4, 8, 16, 16), "NCHW", ["xla"]),
        (jg.max_pool, (4, 8, 16, 16), "NCHW", ["native", "native"]),
    ],
)
def test_a_pool_of_single_elements_is_ours_only_for_its_winners(pool, shape, layout, routes):
    def total(x):
        return pool(x, (2, 2), layout=layout).sum()

    function = jax.value_and_grad(total) if len(routes) == 2 else total
    assert [step.route for step in jg.explain_for("cuda", function, *arrays(shape))] == routes


@pytest.mark.parametrize(("platform", "route"), [("cuda", "xla"), ("rocm", None), ("tpu", None)])
def test_the_xla_route_has_none_of_our_calls(platform, route):
    text = lowered(LAYER.passes(route), arrays(*LAYER.shapes), platform)
    assert "stablehlo.convolution" in text
    assert not targets(text)


def test_integers_stay_with_xla():
    (step,) = jg.explain_for("cuda", jg.max_pool, jnp.ones((1, 4, 4, 8), jnp.int8), 2)
    assert "int8" in step.reason


def test_the_workspace_is_a_last_result_on_cuda_alone():
    function, inputs = LAYER.passes("native"), arrays(*LAYER.shapes)
    text = lowered(function, inputs, "cuda")
    for target, sums in [("conv_weight_grad", 5 * 5 * 32), ("bias_grad", 32)]:
        slices, rest = divmod(workspace_bytes(text, target), 4 * sums)
        assert slices > 1
        assert rest == 0
    assert "ui8" not in lowered(function, inputs, "cpu")


def test_one_export_for_every_platform_has_each_route():
    export = jax.export.export(
        jax.jit(LAYER.passes(None)),
        platforms=("cpu", "cuda", "rocm", "tpu"),
        disabled_checks=ALLOWED,
    )
    text = export(*arrays(*LAYER.shapes)).mlir_module()
    calls = [line for line in text.splitlines() if "@gradops_conv_weight_grad" in line]
    assert sorted("ui8" in line for line in calls) == [False, True]
    assert text.count("@gradops_bias_grad_v1") == 1
    assert "stablehlo.convolution" in text


def test_symbolic_sizes_that_depend_on_each_other_get_a_workspace():
    def function(x, w, value):
        y = jg.pad(jnp.concatenate([x, x]), [(1, 2), (0, 0), (0, 0), (0, 0)], value, **native)
        return jg.conv(y, w, groups=32, **native).sum()

    native = {"implementation": "native"}
    x, w, value = arrays(*LAYER.shapes[:2], ())
    any_x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch_2, ...", like=x.shape), x.dtype)
    gradient = jax.jit(jax.grad(function, (0, 1, 2)))
    export = jax.export.export(gradient, platforms=["cuda"], disabled_checks=ALLOWED)
    text = export(any_x, w, value).mlir_module()
    assert workspace_bytes(text, "conv_weight_grad") > 0
    assert workspace_bytes(text, "pad_value_grad") > 0


def test_without_the_extension_explain_and_native_say_how_to_build_it():
    inputs = arrays(*LAYER.shapes)
    with using_backend("cuda", None):
        steps = jg.explain_for("cuda", LAYER.passes(None), *inputs)
        with pytest.raises(ValueError, match=r"implementation='native'.*nvcc.*pip install"):
            lowered(LAYER.passes("native"), inputs, "cuda")
    assert {step.route for step in steps} == {"xla"}
    assert all("GRADOPS_CUDA=ON" in step.reason for step in steps)


WITHOUT_THE_EXTENSION = """
import runpy, sys, warnings
sys.modules["jax_gradops._cuda"] = None
import jax, jax.numpy as jnp, jax_gradops as jg

def lower(platform, window, **options):
    traced = jax.jit(lambda x: jg.max_pool(x, window, **options)).trace(jnp.ones((1, 8, 4)))
    ours = "gradops_max_pool_v1" in traced.lower(lowering_platforms=(platform,)).as_text()
    print(platform, ours, len(caught))

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    lower("cpu", 2), lower("tpu", 2), lower("cuda", 2, implementation="xla")
    lower("cuda", 2), lower("cuda", 3)
print(caught[0].message)
runpy.run_module("jax_gradops", run_name="__main__")
"""


def test_without_the_extension_a_gpu_gets_xla_and_one_warning():
    result = run_python("-c", WITHOUT_THE_EXTENSION)
    assert result.returncode == 0, result.stderr
    *routes, warning, _, _, state = result.stdout.splitlines()
    assert routes == ["cpu True 0", "tpu False 0", "cuda False 0", "cuda False 1", "cuda False 1"]
    assert state.startswith("CUDA: no kernels")
    for message in (warning, state):
        assert re.search("nvcc.*pip install.*GRADOPS_CUDA=ON", message)


def test_without_the_extension_enable_warns_on_a_machine_with_a_gpu(monkeypatch):
    def gradient(x):
        window = (1, 2, 2, 1)
        return jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, window, window).sum())(x)

    monkeypatch.setattr(backends, "local_gpus", lambda: ["a GPU"])
    _warn_once.cache_clear()
    warns = pytest.warns(RuntimeWarning, match="no CUDA kernels")
    with using_backend("cuda", None), jg.enabled(), tracing_for_cuda(), warns:
        assert not targets(lowered(gradient, arrays((4, 16, 16, 8)), "cuda"))


WITH_AN_UNFIT_GPU = """
import runpy, warnings
from unittest import mock
import jax, jax.numpy as jnp, jax_gradops as jg
from jax_gradops._backend import backends, native
from support.backends import emulator

native.cuda = mock.Mock(wraps=native.cuda or emulator())
native.cuda.probe = mock.Mock(side_effect=lambda gpu: "no kernel image" if gpu == 3 else "")
backends.BACKENDS["cuda"] = backends.Cuda(native.cuda)
gpus = [mock.Mock(local_hardware_id=n, device_kind=kind) for n, kind in [(0, "H100"), (3, "T4")]]
backends.local_gpus = lambda: gpus

def is_ours(function):
    traced = jax.jit(function).trace(jnp.ones((1, 8, 8, 8)))
    return "gradops" in traced.lower(lowering_platforms=("cuda",)).as_text()

def with_lax(x):
    return jax.lax.conv_general_dilated(
        x, x[0, :3, :3, None], (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 8
    )

with warnings.catch_warnings(record=True) as caught, jg.enabled():
    warnings.simplefilter("always")
    print(is_ours(with_lax), len(caught), is_ours(lambda x: jg.max_pool(x, 2)), len(caught))
print(caught[0].message)
try:
    is_ours(lambda x: jg.max_pool(x, 2, implementation="native"))
except ValueError as error:
    print(error)
jax.export.default_export_platform = lambda: "cuda"
runpy.run_module("jax_gradops", run_name="__main__")
print(native.cuda.probe.call_count)
"""


def test_a_gpu_that_cannot_run_the_kernels_gets_xla_and_one_warning():
    result = run_python("-c", WITH_AN_UNFIT_GPU)
    assert result.returncode == 0, result.stderr
    routes, warning, error, *_, state, probes = result.stdout.splitlines()
    assert (routes, probes) == ("False 1 False 1", "2")
    for message in (warning, error, state):
        assert "cannot run on T4: no kernel image" in message


def test_the_probe_names_what_the_kernels_were_built_for():
    if native.cuda is None:
        pytest.skip("there is no CUDA extension")
    # No machine has this many GPUs.
    assert re.fullmatch(
        r".+; they were built with CUDA \d+\.\d+ for( sm_\d+)+", native.cuda.probe(999)
    )


def test_the_extension_has_the_cpus_version_and_no_target_that_it_lacks():
    for extension in filter(None, [native.cuda, emulator()]):
        assert set(extension.targets()) <= set(_cpu.targets())
    # The emulator is built apart from the package, and has no version.
    assert native.cuda is None or native.cuda.version == jg.__version__
