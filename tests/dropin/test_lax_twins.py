"""`jg.lax`: the signatures, results and transformations of `lax`, on our kernels."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_equal, weighted_sum
from support.inputs import allowing, arrays
from support.lax_cases import xla_operations
from support.runs import run_counting, run_on

import jax_gradops as jg

NHWC = ("NHWC", "HWIO", "NHWC")
X, W = arrays((2, 6, 5, 4), (3, 2, 2, 4))


def conv(module, x, w, **options):
    return module.conv_general_dilated(x, w, (2, 1), "SAME", None, None, NHWC, 2, **options)


def layers(module, x, w):
    y = module.reduce_window(conv(module, x, w), -np.inf, lax.max, (1, 2, 2, 1), (1, 1, 2, 1))
    return module.reduce_window(y, 0.0, lax.add, (1, 2, 1, 1), (1, 1, 1, 1), "SAME")


def total(function):
    return lambda *args: weighted_sum(function(*args) ** 2)


@pytest.mark.parametrize("name", jg.lax.__all__)
def test_the_signature_is_that_of_lax(name):
    ours, theirs = (inspect.signature(getattr(module, name)) for module in (jg.lax, lax))
    assert [(p.name, p.kind, p.default) for p in ours.parameters.values()] == [
        (p.name, p.kind, p.default) for p in theirs.parameters.values()
    ]


TRANSFORMATIONS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x + 1, w - 1)),
    "linearize": lambda f: lambda x, w: jax.linearize(f, x, w)[1](x + 1, w - 1),
    "jacfwd": lambda f: jax.jacfwd(f, 1),
    "hessian": lambda f: jax.hessian(total(f), 1),
    "per-example gradients": lambda f: (
        lambda x, w: jax.vmap(jax.grad(total(f), 1), (0, None))(x[:, None], w)
    ),
    "ensemble": lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, jnp.stack([w, -w])),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(f)), (0, 1)),
    "shard_map": lambda f: jax.grad(
        total(
            jax.shard_map(
                f,
                mesh=jax.sharding.Mesh(jax.devices()[:1], "batch"),
                in_specs=(jax.P("batch"), jax.P()),
                out_specs=jax.P("batch"),
            )
        ),
        (0, 1),
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation(name):
    ours, theirs = (jax.jit(TRANSFORMATIONS[name](partial(layers, m))) for m in (jg.lax, lax))
    assert not xla_operations(ours.lower(X, W))
    got, runs = run_counting(ours, X, W)
    assert runs
    assert_equal(got, theirs(X, W))


def test_linear_transpose():
    def transposed(module):
        return jax.linear_transpose(lambda x: conv(module, x, W), X)(X[:, ::2])

    assert_equal(run_on("native", ["conv_input_grad"], transposed, jg.lax), transposed(lax))


@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [("bfloat16", "float32"), ("float16", None), ("float16", "bfloat16"), ("float32", "float64")],
)
def test_preferred_element_type(dtype, preferred):
    @partial(jax.jit, static_argnums=0)
    def passes(module, x, w):
        y, pull_back = jax.vjp(partial(conv, module, preferred_element_type=preferred), x, w)
        return y, pull_back(jnp.ones_like(y))

    with allowing(preferred), jax.numpy_dtype_promotion("strict"):
        x, w = jnp.asarray(X, dtype), jnp.asarray(W, dtype)
        all_passes = ["conv_forward", "conv_input_grad", "conv_weight_grad"]
        assert_equal(run_on("native", all_passes, passes, jg.lax, x, w), passes(lax, x, w))


def test_a_wider_result_is_not_rounded_on_the_way():
    ones = jnp.ones((1, 257, 1), "bfloat16")
    y = jg.lax.conv_general_dilated(ones, ones, (1,), "VALID", preferred_element_type="float32")
    assert_equal(y, np.float32([[[257]]]))


def test_a_weak_type_stays_weak():
    x = jnp.full((2, 2, 4), 1.0)
    assert jg.lax.conv_general_dilated(x, x, (1,), "SAME").weak_type
    assert jg.lax.reduce_window(x, 0.0, lax.add, (1, 1, 2)).weak_type
    assert not jg.lax.reduce_window(X, 0.0, lax.add, (1, 1, 2, 1)).weak_type


@pytest.mark.parametrize(("start", "operation"), [(-np.inf, lax.max), (2.0, lax.add)])
def test_the_initial_value_may_be_a_jax_array(start, operation):
    def pool(module):
        return module.reduce_window(X, jnp.float32(start), operation, (1, 2, 2, 1))

    got, runs = run_counting(pool, jg.lax)
    assert runs
    assert_equal(got, pool(lax))


def test_precision_reaches_the_primitive():
    def program(**options):
        return str(jax.make_jaxpr(lambda x, w: conv(jg.lax, x, w, **options))(X, W))

    assert "HIGHEST" not in program()
    assert "HIGHEST" in program(precision=("default", "highest"))
    for default in ("highest", "F32_F32_F32"):
        with jax.default_matmul_precision(default):
            assert "HIGHEST" in program()


@pytest.mark.parametrize("spec", [jax.P("batch"), jax.P(None, None, None, "batch"), jax.P()])
def test_out_sharding(spec):
    with jax.set_mesh(jax.make_mesh((1,), ("batch",), (jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(X, jax.P("batch"))
        got = run_on("native", ["conv_forward"], lambda: conv(jg.lax, x, W, out_sharding=spec))
        want = conv(lax, x, W, out_sharding=spec)
        assert jax.typeof(got) == jax.typeof(want)
    assert_equal(got, want)


LEFT_TO_LAX = {
    "int32": lambda m: conv(m, X.astype("int32"), W.astype("int32")),
    "not 0": lambda m: m.conv_general_dilated(X[0, 0], X[1, 0], (), "VALID"),
    "not 4": lambda m: m.reduce_window(X, 0.0, lax.add, (2, 2, 2, 2)),
    "empty": lambda m: conv(m, X[:0], W),
    "base_dilation": lambda m: m.reduce_window(
        X, 0.0, lax.add, (1, 2, 1, 1), base_dilation=(1, 2, 1, 1)
    ),
    "limits": lambda m: m.reduce_window(X, 0.0, lax.add, (1, 2, 1, 1), (1, 2**41, 1, 1)),
    "max, min or add": lambda m: m.reduce_window(X, 1.0, lax.mul, (1, 2, 2, 1)),
    "one array": lambda m: m.reduce_window(
        (X, -X), (0.0, 0.0), partial(jax.tree.map, lax.add), (1, 2, 2, 1)
    ),
}


@pytest.mark.parametrize("reason", LEFT_TO_LAX)
def test_what_the_kernels_cannot_serve_goes_to_lax_and_explain_says_why(reason):
    function = LEFT_TO_LAX[reason]
    want = function(lax)
    assert_equal(run_on("xla", [], function, jg.lax), want)
    (step,) = jg.explain(lambda: function(jg.lax))
    assert reason in step.reason
    with jg.enabled():
        assert_equal(run_on("xla", [], function, lax), want)
        assert jg.explain(lambda: function(lax)) == (step,)


def test_explain_names_the_kernels():
    steps = jg.explain(jax.grad(total(partial(layers, jg.lax))), X, W)
    _, runs = run_counting(jax.jit(jax.grad(total(partial(layers, jg.lax)))), X, W)
    assert {f"{s.operation.removesuffix('_winners')}/{s.kernel}" for s in steps} == set(runs)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: conv(m, X, W[:, :, :1]),
        lambda m: conv(m, X, W.astype("float16")),
        lambda m: m.conv_general_dilated(X, W, (1, 1), "SAME", (2, 2), None, NHWC, 2),
        lambda m: m.reduce_window(X, 0.0, lax.add, (2, 2)),
    ],
    ids=["channels", "dtypes", "named padding", "rank"],
)
def test_bad_arguments_get_the_errors_of_lax(call):
    with pytest.raises((TypeError, ValueError)) as theirs:
        jax.eval_shape(lambda: call(lax))
    with pytest.raises(theirs.type) as ours:
        call(jg.lax)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    ("combine", "initial", "y", "dx"),
    [
        (lax.max, 4.5, [5, 4.5], [0, 1, 0, 0]),
        (jnp.maximum, 4.0, [5, 4], [0, 1, 1, 0]),
        (lax.max, np.nan, [np.nan, np.nan], [0, 0, 0, 0]),
        (lax.min, 1.5, [1, 1.5], [1, 0, 0, 0]),
        (lambda a, b: b + a, 10.0, [16, 16], [1, 1, 1, 1]),
    ],
)
def test_any_initial_value(combine, initial, y, dx):
    def pool(module, x):
        return module.reduce_window(x, np.float32(initial), combine, (2,), (2,))

    x = np.float32([1, 5, 4, 2])
    (got, pull_back), runs = run_counting(jax.vjp, partial(pool, jg.lax), x)
    assert runs
    assert_equal((got, pool(lax, x)), [np.float32(y)] * 2)
    assert_equal(pull_back(np.ones(2, "float32")), np.float32(dx))


@pytest.mark.parametrize("combine", [lambda a, b: a + a, lambda a, b: (a + b, a)[1]])
def test_a_reduction_that_only_looks_like_a_sum_is_left_alone(combine):
    def pool(module):
        return module.reduce_window(X, 1.0, combine, (1, 2, 2, 1))

    assert_equal(run_on("xla", [], pool, jg.lax), pool(lax))
