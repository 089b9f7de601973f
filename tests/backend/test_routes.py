"""Which route a call takes, and what `explain` says about it."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.inputs import arrays
from support.runs import run_counting

import jax_gradops as jg

X, W, B = arrays((2, 8, 8, 32), (3, 3, 32, 32), (32,))


def loss(x, w, bias, implementation=None):
    y = jg.conv(x, w, bias, implementation=implementation)
    y = jg.conv(y, w[:, :, :1], groups=32, padding=1, implementation=implementation)
    y = jg.max_pool(y, 2, implementation=implementation)
    return (jg.avg_pool(y, 2, implementation=implementation) ** 2).sum()


def lowered(function, *platforms):
    return jax.jit(function).trace(X, W, B).lower(lowering_platforms=platforms).as_text()


def gradient(implementation):
    return jax.grad(lambda *a: loss(*a, implementation), (0, 1, 2))


def test_on_cpu_no_pass_is_left_to_xla():
    text = lowered(gradient(None), "cpu")
    assert "gradops_conv_weight_grad" in text
    for operation in ("stablehlo.convolution", "reduce_window", "select_and_scatter"):
        assert operation not in text


@pytest.mark.parametrize(("platform", "route"), [("cpu", "xla"), ("rocm", None), ("tpu", None)])
def test_the_xla_route_has_no_custom_call(platform, route):
    text = lowered(gradient(route), platform)
    assert "stablehlo.convolution" in text
    assert "custom_call" not in text


def test_one_program_for_two_platforms_has_both_routes():
    text = lowered(gradient(None), "cpu", "tpu")
    assert "stablehlo.convolution" in text
    assert "@gradops_conv_forward_v1" in text


def test_native_is_refused_where_there_are_no_kernels():
    with pytest.raises(ValueError, match="no kernels for platform tpu"):
        lowered(gradient("native"), "tpu")


def test_precision_reaches_every_pass_on_xla():
    assert "HIGHEST" not in lowered(gradient("xla"), "cpu")
    with jax.default_matmul_precision("float32"):
        text = lowered(gradient("xla"), "cpu")
    assert "HIGHEST" in text
    assert "precision DEFAULT" not in text
    assert "HIGHEST" in lowered(lambda *a: jg.conv(*a, precision="highest"), "tpu")


def test_explain_says_why_a_step_stays_with_xla():
    def function(x, w):
        jg.conv(x, w, implementation="xla")
        jg.max_pool(x.astype(jnp.int8), 2)
        lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    asked, integer, convolution, pool = steps = jg.explain(function, X, W)
    assert {(step.route, step.kernel) for step in steps} == {("xla", None)}
    assert "implementation='xla'" in asked.reason
    assert "int8" in integer.reason
    assert (convolution.operation, pool.operation) == ("conv_general_dilated", "reduce_window_max")
    assert convolution.shapes == (X.shape, W.shape)
    lines = str(steps).splitlines()[1:]
    assert all(line.endswith(step.reason) for line, step in zip(lines, steps, strict=True))


def test_explain_for_another_platform_leaves_keywords_to_the_function():
    def function(x, platform, fn):
        return jg.max_pool(x, platform + fn)

    (step,) = jg.explain_for("TPU", function, X, platform=1, fn=1)
    assert step.reason == "there are no kernels for platform tpu"
    here = jg.explain(function, X, platform=1, fn=1)
    assert here == jg.explain_for("cpu", function, X, platform=1, fn=1)
    assert here[0].kernel == "pool"
    with pytest.raises(ValueError, match=r"platform must be one of .*cuda.*; got 'gpu'"):
        jg.explain_for("gpu", function, X, 1, 1)


def test_explain_looks_inside_control_flow():
    @jax.checkpoint
    def branch(x):
        return jg.avg_pool(x, 1)

    def step(x, _):
        return lax.cond(x.sum() > 0, branch, lambda x: jg.max_pool(x, 1), x), None

    steps = jg.explain(jax.jit(lambda x: lax.scan(step, x, length=3)), X)
    assert sorted(step.operation for step in steps) == ["avg_pool", "max_pool"]


def test_explain_takes_shapes_and_static_arguments_and_runs_nothing():
    x = jax.ShapeDtypeStruct((1024, 512, 512, 64), jnp.bfloat16)
    (step,), runs = run_counting(lambda: jg.explain(jg.max_pool, x, (2, 2), padding="SAME"))
    assert (step.operation, step.dtype, step.shapes) == ("max_pool", "bfloat16", ((1, *x.shape),))
    assert not runs
    assert str(jg.explain(jnp.sin, X)) == "no convolutions or pools"


def test_explain_takes_a_symbolic_batch():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, ...", like=X.shape), X.dtype)
    (step,) = jg.explain(jg.conv, x, W[:, :, :1], groups=32)
    assert step.kernel == "depthwise_rows"
