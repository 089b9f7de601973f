"""Lowering for CUDA, which needs no GPU: the defaults, the workspaces, and a build without it."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import reference
from support.backends import emulator, skip_unless_cuda_has, using_backend
from support.cases import CONV_PASSES, dense, depthwise, grouped, with_gradients
from support.compare import assert_equal
from support.h100 import tracing_for_cuda
from support.inputs import arrays
from support.operators import OPERATORS
from support.runs import run_on, run_python
from support.suite import Form

import jax_gradops as jg
from jax_gradops import _cpu
from jax_gradops._backend import backends, cuda_defaults, native
from jax_gradops._backend.backends import Cuda
from jax_gradops._backend.cuda_defaults import kind_of, read_times, verdicts
from jax_gradops._backend.route import _warn_once, calls_among
from jax_gradops._dropin.jaxprs import equations_in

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
def test_the_default_follows_the_table_and_explain_says_so(name):
    _, function, inputs = passes_of(name, None)
    steps = jg.explain_for("cuda", function, *inputs)
    calls = calls_among([step for step, _ in equations_in(jax.make_jaxpr(function)(*inputs))])
    for step, call in zip(steps, calls, strict=True):
        kernel = backends.BACKENDS["cuda"].plan(call).kernel
        has_won = verdicts(read_times()).get(kind_of(call, kernel))
        assert step.kernel == (kernel if has_won else None)
        assert has_won or "the default on cuda" in step.reason
    ours = {step.operation.removesuffix("_winners") for step in steps if step.kernel}
    assert targets(lowered(function, inputs, "cuda")) == ours


def test_a_kind_must_beat_stock_jax_and_our_other_kernels_wherever_it_was_timed():
    rows = [("a b", 50, "", 100), ("b c", 99, "", 100), ("d", 50, 45, 100), ("e", 50, 60, 100)]
    names = "kinds", "ours_us", "apart_us", "stock_us"
    won = verdicts(dict(zip(names, map(str, row), strict=True)) for row in rows)
    assert won == {"a": True, "b": False, "c": False, "d": False, "e": True}


@pytest.fixture
def winners(monkeypatch):
    """Stands in for the table."""
    table = {}
    monkeypatch.setattr(cuda_defaults, "_measured", lambda: table)
    # Under `enable()`, what was decided for a backend is kept.
    with using_backend("cuda", Cuda(mock.Mock(wraps=backends.BACKENDS["cuda"].extension))):
        yield table


@pytest.mark.parametrize(
    ("case", "dtype", "is_ours"),
    [
        (depthwise((8, 8), channels=8, stride=2), "bfloat16", True),
        (depthwise((8, 8), channels=8, stride=2), "float16", False),
        (depthwise((8, 8), channels=8), "bfloat16", False),
        (depthwise((8, 8), 5, channels=8, stride=2), "bfloat16", False),
        (depthwise((8, 8), channels=8, stride=2, first=True), "bfloat16", False),
        (depthwise((8, 8), channels=8, stride=2, multiplier=2), "bfloat16", False),
        (grouped((8, 8), 8, 4, 4, stride=2), "bfloat16", False),
        (dense((8, 8), stride=2), "bfloat16", False),
    ],
    ids=str,
)
def test_a_win_counts_for_one_kernel_window_type_and_layout(case, dtype, is_ours, winners):
    winners["conv_forward/depthwise_stencil/3x3s2/bfloat16"] = True
    winners["conv_input_grad/depthwise_stencil/3x3s2/bfloat16"] = False
    steps = jg.explain_for("cuda", case.passes(None), *arrays(*case.shapes, dtype=dtype))
    assert [step.operation for step in steps if step.kernel] == ["conv_forward"] * is_ours
    assert ("was no faster" if is_ours else "has not been timed") in steps[1].reason


def lax_pool_gradient(x, **options):
    def total(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), **options).sum()

    return jax.grad(total)(x)


def lax_layer_gradients(x, w):
    numbers = "NHWC", "HWIO", "NHWC"
    layer = partial(lax.conv_general_dilated, dimension_numbers=numbers, feature_group_count=8)
    return jax.grad(lambda x, w: (layer(x, w, (1, 1), "SAME") ** 2).sum(), (0, 1))(x, w)


def test_enable_takes_a_gradient_that_has_won_although_the_forward_pass_has_not(winners):
    winners["conv_backward/depthwise_stencil/3x3/float32"] = True
    for name in ("winners", "scatter"):
        winners[f"max_pool_{name}/pool_stencil/2x2s2/float32"] = True
    x, w = arrays((4, 16, 16, 8), (3, 3, 1, 8))
    with jg.enabled(), tracing_for_cuda():
        assert targets(lowered(lax_pool_gradient, [x], "cuda")) == {"max_pool", "max_pool_scatter"}
        assert targets(lowered(lax_layer_gradients, [x, w], "cuda")) == {"conv_backward"}
        steps = jg.explain_for("cuda", lax_layer_gradients, x, w)
    assert [step.operation for step in steps if step.kernel] == ["conv_backward"]


def test_enable_takes_a_gradient_that_stock_jax_refuses(winners):
    dilated = partial(lax_pool_gradient, window_dilation=(1, 2, 2, 1))
    with jg.enabled(), tracing_for_cuda():
        assert not targets(lowered(dilated, arrays((4, 16, 16, 8)), "cuda"))


def test_what_was_traced_for_cuda_runs_on_the_cpu_pass_by_pass():
    inputs = arrays(*LAYER.shapes)
    with tracing_for_cuda(), jg.enabled():
        assert "conv_backward" in targets(lowered(LAYER.passes("native"), inputs, "cuda"))
        got = run_on("native", CONV_PASSES, jax.jit(LAYER.passes("native")), *inputs)
    assert_equal(got, reference.conv(*inputs, **LAYER.options), "float32")


def test_a_line_keeps_its_layout():
    layer = partial(jg.conv, padding="CAUSAL", groups=8, layout="NCW", implementation="native")
    with tracing_for_cuda():
        text = lowered(with_gradients(layer), arrays((2, 8, 20), (8, 1, 4), (2, 8, 20)), "cuda")
    assert targets(text) == {"conv_forward", "conv_backward"}
    assert "transpose" not in text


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


def test_one_export_for_every_platform_has_each_route(winners):
    winners["conv_weight_grad/depthwise_stencil/5x5/float32"] = True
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
    monkeypatch.setattr(backends, "local_gpus", lambda: ["a GPU"])
    _warn_once.cache_clear()
    warns = pytest.warns(RuntimeWarning, match="no CUDA kernels")
    with using_backend("cuda", None), jg.enabled(), tracing_for_cuda(), warns:
        assert not targets(lowered(lax_pool_gradient, arrays((4, 16, 16, 8)), "cuda"))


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

trying = backends.cuda_defaults.trying_stencils(True)
with warnings.catch_warnings(record=True) as caught, jg.enabled(), trying:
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


def test_the_extension_has_the_cpus_version_and_one_target_that_it_lacks():
    for extension in filter(None, [native.cuda, emulator()]):
        assert set(extension.targets()) - set(_cpu.targets()) == {"gradops_conv_backward_v1"}
    # The emulator is built apart from the package, and has no version.
    assert native.cuda is None or native.cuda.version == jg.__version__
