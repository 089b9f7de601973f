"""One suite for every operator and route, against stock JAX and its built-in gradients."""

import contextlib
import functools
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.backends import (
    cuda_kernels,
    emulating,
    on_gpu,
    skip_unless_cuda_has,
    using_emulator_settings,
)
from support.cases import with_gradients
from support.compare import assert_equal, weighted_sum
from support.inputs import allowing, arrays, with_axis
from support.operators import OPERATORS
from support.runs import calls_per_pass, exported, run_counting, run_on
from support.suite import Form

import jax_gradops as jg


@dataclass(frozen=True)
class Route:
    backend: str
    implementation: str

    def __str__(self):
        return f"{self.backend}-{self.implementation}"

    def bind(self, function):
        return partial(function, implementation=self.implementation)

    def run(self, function, *args):
        """The result and the handler calls per pass, of which only a native route has any."""
        result, runs = run_counting(function, *args)
        if emulating():
            with using_emulator_settings(reversed=True):
                assert_equal(run_counting(function, *args)[0], result, context="when reversed")
        assert bool(runs) == (self.implementation == "native")
        return result, calls_per_pass(runs)


CUDA = Route("cuda" if on_gpu() else "emulated", "native")
NATIVE_ROUTES = [Route("cpu", "native"), pytest.param(CUDA, marks=pytest.mark.gpu)]
ROUTES = [*NATIVE_ROUTES, Route("cpu", "xla")]
FORMS = {str(form): form for rank in (1, 2, 3) for form in (Form(rank), Form(rank, True))}
OTHER_DTYPES = {"NCW": "float16", "NHWC": "bfloat16", "NCDHW": "float64"}
FORMS_AND_DTYPES = [(form, OTHER_DTYPES.get(form, "float32")) for form in FORMS]

pytestmark = pytest.mark.parametrize("name", OPERATORS)
on_every_route = pytest.mark.parametrize("route", ROUTES, ids=str, indirect=True)
on_native_routes = pytest.mark.parametrize("route", NATIVE_ROUTES, ids=str, indirect=True)


@pytest.fixture
def route(request, operator):
    if request.param == CUDA:
        skip_unless_cuda_has(operator.passes)
    with cuda_kernels() if request.param == CUDA else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def operator(name):
    return expected(name, "NWC")[0]


def on_stock(function, *args):
    """On the CPU, which is exact; unoptimized, as compiling takes nearly all this suite's time."""
    with jax.default_device(jax.devices("cpu")[0]):
        options = {"xla_backend_optimization_level": 0}
        return jax.device_get(jax.jit(function, compiler_options=options)(*args))


@functools.cache
def expected(name, form, dtype="float32"):
    """The operator, its inputs and `dy`, and stock JAX's value and gradients."""
    operator = OPERATORS[name](FORMS[form])
    inputs = operator.inputs(dtype)
    (dy,) = arrays(jax.eval_shape(operator.stock, *inputs).shape, dtype=dtype, seed=1)
    inputs = [*inputs, dy]
    if dtype == "complex64":
        inputs = [a + 1j * np.flip(a) for a in inputs]
    return operator, inputs, on_stock(with_gradients(operator.stock), *inputs)


@on_every_route
@pytest.mark.parametrize(("form", "dtype"), FORMS_AND_DTYPES)
def test_value_and_gradients(name, form, dtype, route):
    operator, inputs, want = expected(name, form)

    def function(*inputs):
        direct = (
            route.bind(operator.backward)(inputs[-1], *inputs[:-1]) if operator.backward else []
        )
        return with_gradients(route.bind(operator.ours))(*inputs), direct

    with allowing(dtype):
        (got, direct), calls = route.run(jax.jit(function), *(a.astype(dtype) for a in inputs))
    operator.assert_close((got, direct), (want, want[1 : 1 + len(direct)]), dtype)
    assert not calls or set(calls) == set(operator.passes)


@on_native_routes
@pytest.mark.parametrize("form", ["NWC", "NCHW"])
def test_no_batch_axis_and_several(name, form, route):
    operator, (x, *rest, dy), want = expected(name, form)
    ours = route.bind(operator.ours)

    def function():
        several = with_gradients(ours)(x[None, :, None], *rest, dy[None, :, None])
        return ours(x[1], *rest), several

    y, dx, *others = want
    got, _ = route.run(jax.jit(function))
    operator.assert_close(got, (y[1], y[None, :, None], dx[None, :, None], others))


@on_every_route
def test_an_empty_batch(name, route):
    operator, (x, *rest, dy), (y, dx, *others) = expected(name, "NWC")
    function = jax.jit(with_gradients(route.bind(operator.ours)))
    operator.assert_close(function(x[:0], *rest, dy[:0]), (y[:0], dx[:0], [0 * a for a in others]))


def test_integers_take_the_xla_route(name):
    operator, (*inputs, _), (y, *_) = expected(name, "NHWC")
    integers = [a.astype(np.int32) for a in inputs]
    operator.assert_close(operator.ours(*integers), y, operator.result_for_integers)
    if operator.result_for_integers == "int32":
        with pytest.raises(ValueError, match=r"implementation='native'.*int32"):
            operator.ours(*integers, implementation="native")


def test_complex_numbers_take_the_xla_route_or_real_convolutions(operator, name):
    if not operator.takes_complex:
        with pytest.raises(TypeError, match="x must be real"):
            operator.ours(*operator.inputs("complex64"))
        return
    operator, inputs, want = expected(name, "NCW", "complex64")
    function = jax.jit(with_gradients(operator.ours))
    passes = set(operator.passes) - {"bias_grad"} if "conv" in name else ()
    operator.assert_close(run_on("native", passes, function, *inputs), want)


@on_native_routes
def test_without_jit(name, route):
    operator, inputs, want = expected(name, "NWC")
    got, _ = route.run(with_gradients(route.bind(operator.ours)), *inputs)
    operator.assert_close(got, want)


@on_native_routes
def test_explain_names_the_kernels_that_run(name, route):
    operator, inputs, _ = expected(name, "NWC")
    function = jax.jit(with_gradients(route.bind(operator.ours)))
    _, runs = run_counting(function, *inputs)
    steps = jg.explain(function, *inputs)
    named = [f"{step.operation.removesuffix('_winners')}/{step.kernel}" for step in steps]
    assert sorted(named) == sorted(key for key, count in runs.items() for _ in range(count))
    assert {(step.route, step.reason) for step in steps} == {("native", None)}


def test_other_platforms_get_no_custom_call(name):
    operator, inputs, _ = expected(name, "NWC")
    traced = jax.jit(with_gradients(operator.ours)).trace(*inputs)
    assert "custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@on_native_routes
def test_export_with_a_symbolic_batch(name, route):
    operator, (x, *rest, dy), want = expected(name, "NWC")
    (batch,) = jax.export.symbolic_shape("n")
    any_x, any_dy = (jax.ShapeDtypeStruct((batch, *a.shape[1:]), a.dtype) for a in (x, dy))
    function = exported(with_gradients(route.bind(operator.ours)), any_x, *rest, any_dy)
    operator.assert_close(route.run(function, x, *rest, dy)[0], want)


# Stock JAX's results, which every route is compared with.
STOCK_RESULTS = {}


def compare(program, operator, route, shapes=None):
    """Checks `program(function, inputs)` against stock JAX; returns the handler calls per pass."""
    # Smaller than elsewhere, lest derivatives of higher order outgrow float32's integers.
    inputs = [a.clip(-1, 2) for a in arrays(*(shapes or operator.shapes))]
    got, calls = route.run(jax.jit(partial(program, route.bind(operator.ours))), inputs)
    key = program.__qualname__, operator.stock, str(shapes)
    if key not in STOCK_RESULTS:
        STOCK_RESULTS[key] = on_stock(partial(program, operator.stock), inputs)
    operator.assert_close(got, STOCK_RESULTS[key])
    return calls


def loss(function, inputs):
    return weighted_sum(function(*inputs) ** 2)


def gradient(function, inputs):
    return jax.grad(partial(loss, function))(inputs)


def second_order(function, inputs):
    def reverse_twice(inputs):
        return weighted_sum(gradient(function, inputs))

    return jax.grad(reverse_twice)(inputs), jax.hessian(partial(loss, function))(inputs)


def in_control_flow(function, inputs):
    def total(inputs):
        def step(total, scale):
            body = jax.checkpoint(partial(loss, jax.jit(function)))
            return total + lax.cond(scale != 0, body, lambda _: 0.0, [scale * a for a in inputs]), 0

        return lax.scan(step, 0.0, jnp.array([1.0, 0.0, -2.0]))[0]

    return jax.value_and_grad(total)(inputs)


def forward_derivatives(function, inputs):
    y, linear = jax.linearize(function, *inputs)
    each_alone = [jax.jacfwd(function, place)(*inputs) for place in range(len(inputs))]
    return linear(*inputs), jax.linear_transpose(linear, *inputs)(y), each_alone


@on_every_route
def test_second_derivatives(operator, route):
    compare(second_order, operator, route)


@on_native_routes
def test_scan_cond_checkpoint_and_jit(operator, route):
    assert set(compare(in_control_flow, operator, route)) == set(operator.passes)


@on_native_routes
def test_forward_mode(operator, route):
    with jg.forward_mode():
        compare(forward_derivatives, operator, route)


def test_forward_mode_is_needed_and_is_seen_through_jit_caches(operator):
    x, *rest = operator.inputs()
    function = jax.jit(lambda x: operator.ours(x, *rest))
    want = jax.jvp(lambda x: operator.stock(x, *rest), (x,), (x,))
    for _ in range(2):
        with pytest.raises(TypeError, match="custom_vjp"):
            jax.jvp(function, (x,), (x,))
        with jg.forward_mode():
            operator.assert_close(jax.jvp(function, (x,), (x,)), want)


def mapped_axes(operator):
    """The first operand alone, mapped on its last axis; and all others, if there are any."""
    x, *rest = operator.shapes
    return [len(x)] + [None] * len(rest), [None] + [0] * len(rest) if rest else [0]


@on_native_routes
def test_grad_of_vmap(operator, route):
    for axes in mapped_axes(operator):

        def program(function, inputs, axes=axes):
            return gradient(jax.vmap(function, axes), inputs)

        compare(program, operator, route, with_axis(operator.shapes, axes))


@on_every_route
def test_nested_vmap_of_grad_adds_no_calls(operator, route):
    inner, outer = mapped_axes(operator)

    def program(function, inputs):
        return jax.vmap(jax.vmap(partial(gradient, function), [inner]), [outer])(inputs)

    shapes = with_axis(with_axis(operator.shapes, inner), outer, size=2)
    unmapped = jax.jit(partial(gradient, route.bind(operator.ours)))
    assert compare(program, operator, route, shapes) == route.run(unmapped, operator.inputs())[1]
