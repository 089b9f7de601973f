"""The list of what `enable()` understands fits the installed JAX, and all else is declined."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from support.compare import assert_equal
from support.fusion import conv, fresh, lowered, normal, run_fused, with_vjp

import jax_gradops as jg
from jax_gradops._dropin import vocabulary
from jax_gradops._dropin.jaxprs import equations_in
from jax_gradops._dropin.vocabulary import PARAMETERS
from jax_gradops._program.codegen.instructions import is_elementwise
from jax_gradops._program.ir.graph import Value
from jax_gradops._program.ir.jaxprs import node_of

X, W = normal((2, 6, 6, 8), (1, 1, 8, 8))
WINDOW = (1, 2, 2, 1), (1, 1, 1, 1), "SAME"


def if_new(name, *operands):
    return getattr(lax, name)(*operands) if hasattr(lax, name) else operands[0]


def every_primitive(x):
    one_operand = "neg abs sign square erf erfc exp expm1 log log1p logistic tanh sqrt rsqrt"
    two_operands = "add sub mul div max min pow eq ne lt le gt ge"
    mask, rows = lax.is_finite(x), jnp.array([0, 0])
    mesh = jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))
    ruled = jax.custom_vjp(lambda x: x)
    ruled.defvjp(lambda x: (x, None), lambda _, g: (g,))

    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, *WINDOW)

    return [
        *(getattr(lax, name)(x) for name in one_operand.split()),
        *(getattr(lax, name)(x, x) for name in two_operands.split()),
        *(
            if_new("one_minus_square", x),
            if_new("fmuladd", x, x, x),
            if_new("polynomial", x, [1.0, 2.0]),
        ),
        *(
            lax.clamp(x, x, x),
            x**3,
            jnp.where(mask & ~mask | mask, x, 0),
            x.astype(int),
            x.view("int32"),
        ),
        *(
            jnp.copy(x),
            lax.stop_gradient(x),
            checkpoint_name(x, "x"),
            x.reshape(-1),
            x[0],
            x.T,
            x[::-1],
        ),
        *(
            jnp.pad(x, 1),
            jnp.concatenate(jnp.split(x, 2)),
            jnp.tile(x, 2),
            jnp.stack([x, x]),
            jnp.arange(3),
            x.sum(),
            x.max(),
            x.cumsum(0),
        ),
        *(
            x.at[rows].add(1),
            x.at[rows].subtract(1),
            x @ x.mT,
            conv(x, W),
            jax.nn.relu(x),
            ruled(x),
        ),
        *(
            lax.reduce_window(x, *own, *WINDOW)
            for own in [(0.0, lax.add), (np.inf, lax.min), (1.0, lax.mul)]
        ),
        *(
            jax.jvp(pool, [x], [x]),
            jax.grad(lambda x: (pool(x) * x).sum())(x),
            jax.checkpoint(jnp.sin)(x),
        ),
        *(
            lax.map(jnp.sin, x),
            lax.while_loop(jnp.any, jnp.sin, x),
            lax.cond(True, jnp.sin, jnp.cos, x),
        ),
        lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos),
        jax.shard_map(
            lambda x: x + lax.psum(x, "a"), mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a")
        )(x),
    ]


def test_jax_gives_no_listed_primitive_a_new_parameter():
    equations = [equation for equation, _ in equations_in(jax.make_jaxpr(every_primitive)(X))]
    listed = [equation for equation in equations if equation.primitive.name in PARAMETERS]
    for equation in listed:
        assert equation.params.keys() <= PARAMETERS[equation.primitive.name].keys(), equation
        assert vocabulary.is_understood(equation.primitive, equation.params), equation
    missing = PARAMETERS.keys() - {equation.primitive.name for equation in listed}
    # Two are JAX's inner calls, and the rest are new.
    assert {name for name in missing if hasattr(lax, f"{name}_p")} == set()
    assert missing <= {"closed_call", "eval_jaxpr", "one_minus_square", "fmuladd", "polynomial"}


@pytest.mark.parametrize("name", [name for name in PARAMETERS if hasattr(lax, f"{name}_p")])
def test_no_function_of_lax_has_a_new_option(name):
    """JAX leaves some parameters out of an equation until they are given."""
    function = getattr(lax, name, lambda: None)
    signature = inspect.signature(function).parameters.values()
    options = {own.name for own in signature if own.kind is own.KEYWORD_ONLY}
    renamed = {"out_sharding": "sharding"} if "sharding" in PARAMETERS[name] else {}
    # These decide how JAX traces the call.
    options -= {"operand", "unroll", "linear"} if name in ("cond", "polynomial") else set()
    assert {renamed.get(option, option) for option in options} <= PARAMETERS[name].keys()


def takes_one_array(function):
    try:
        return jax.eval_shape(function, X).dtype == X.dtype
    except (TypeError, ValueError):
        return False


ACTIVATIONS = {
    **{n: f for n, f in vars(jax.nn).items() if callable(f) and n[0] != "_" and takes_one_array(f)},
    "exact gelu": partial(jax.nn.gelu, approximate=False),
}
# What is not elementwise, in those that work along an axis.
ALONG_AN_AXIS = {"reduce_sum", "reduce_max", "split", "concatenate"}
NO_ARITHMETIC = {"jit", "custom_jvp_call", "broadcast_in_dim", "reshape", "stop_gradient", "copy"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_loops_have_every_operation_in_the_gradients_of_jaxs_activations(dtype):
    assert len(ACTIVATIONS) > 25
    for name, activation in ACTIVATIONS.items():
        jaxpr = jax.make_jaxpr(with_vjp(activation))(X.astype(jnp.dtype(dtype)))
        large = (e for e, _ in equations_in(jaxpr) if X.size in [v.aval.size for v in e.outvars])
        nodes = (node_of(e, list(map(Value, e.invars)), e.outvars) for e in large)
        lacking = {node.primitive.name for node in nodes if not is_elementwise(node)}
        assert lacking <= ALONG_AN_AXIS | NO_ARITHMETIC, name


@pytest.mark.parametrize("name", ["sign", "one_minus_square", "fmuladd"])
def test_operations_that_take_several_instructions(name):
    if not hasattr(lax, name):
        pytest.skip("this release of JAX lacks it")

    def program(x):
        y = jg.max_pool(x, (1,))
        return getattr(lax, name)(*[y] * (3 if name == "fmuladd" else 1))

    x = np.tile(np.float32([0, -0.0, 1, -1, 0.5, -3, np.inf, -np.inf, np.nan]), (2, 1))
    got, runs = run_fused(program, x, weigh=lambda plans: 1)
    assert runs["fused_loop"] == 1
    assert_equal(got, program(x))
    assert_equal(
        np.signbit(got[:, :8] * (x[:, :8] > -np.inf)),
        np.signbit(program(x)[:, :8] * (x[:, :8] > -np.inf)),
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "bool"])
def test_a_product_with_a_type_of_its_own_stays_with_xla(dtype):
    def program(x, w):
        y = jnp.tanh(conv(x, w))
        return lax.mul(1e5 + y, 1e-3 + 0 * y, out_dtype=dtype)

    assert_equal(run_fused(program, X, W)[0], fresh(program)(X, W))


def has_option(function, name):
    return pytest.mark.skipif(name not in inspect.signature(function).parameters, reason="too new")


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda y: lax.expm1(y, accuracy=lax.AccuracyMode.HIGHEST), "exponential_minus_one"),
        (lambda y: lax.exp(y, accuracy=lax.Tolerance(ulps=1)), "stablehlo.exponential"),
        (lambda y: lax.dot(y[0, 0], y[0, 0].T, precision="BF16_BF16_F32"), "dot_general"),
        pytest.param(
            lambda y: lax.reduce_sum(y, [3], reduction_order="unordered"),
            "stablehlo.add",
            marks=has_option(lax.reduce_sum, "reduction_order"),
        ),
        pytest.param(
            lambda y: jax.jit(jnp.tanh, inline=jax.Inline.XLA_LATE)(y),
            "func.func private @tanh",
            marks=pytest.mark.skipif(not hasattr(jax, "Inline"), reason="too new"),
        ),
    ],
    ids=["accuracy", "tolerance", "algorithm", "order", "inline"],
)
def test_what_the_user_asks_of_xla_reaches_it(function, kept):
    text = lowered(lambda x, w: function(jnp.tanh(conv(x, w))), X, W)
    assert kept in text
    assert text.count("@gradops_fused_loop") == 1


@pytest.mark.parametrize(
    ("name", "parameter", "kept"),
    [("tanh", "accuracy", "tanh"), ("conv_general_dilated", "precision", "convolution")],
)
def test_an_unknown_parameter_warns_and_is_left_to_xla(name, parameter, kept, monkeypatch):
    known = {own: test for own, test in PARAMETERS[name].items() if own != parameter}
    monkeypatch.setitem(PARAMETERS, name, known)
    # A shape of its own, since translations are cached.
    x, w = normal((2, 5, 7, 8), (1, 1, 8, 3 + len(name)))
    with pytest.warns(RuntimeWarning, match=f"does not know the parameter {parameter}"):
        assert f"stablehlo.{kept}" in lowered(lambda x, w: jnp.tanh(conv(x, w)), x, w)
