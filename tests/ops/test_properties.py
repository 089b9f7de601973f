"""What holds for every operator, in any geometry, layout, type and route that Hypothesis draws."""

import contextlib
import ctypes
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.test_util import check_grads
from support.backends import cuda_has, cuda_kernels, emulator, using_isa
from support.cases import multiples, with_gradients
from support.compare import WINOGRAD_ERROR, assert_close
from support.inputs import FLOATS, allowing, small_integers
from support.operators import OPERATORS
from support.runs import as_joined, calls_per_pass, run_counting
from support.structured import ACTIVATIONS, DESIGNED_WEIGHTS, LEARNED_WEIGHTS
from support.structured_case import StructuredCase
from support.suite import Form

import jax_gradops as jg
from jax_gradops import _cpu

# How to make x, the weights and dy.
kinds_of_data = st.tuples(
    *map(st.sampled_from, (ACTIVATIONS, LEARNED_WEIGHTS + DESIGNED_WEIGHTS, ACTIVATIONS))
)
on_every_operator = pytest.mark.parametrize("name", OPERATORS)


def routes(name):
    """A route is an instruction set, the emulated CUDA kernels or XLA's."""
    cuda = ["cuda"] if cuda_has(OPERATORS[name](Form(1)).passes) else []
    return st.sampled_from([*_cpu.isas() * 2, *cuda, "xla"])


def taking(route):
    if route == "xla":
        return contextlib.nullcontext()
    return cuda_kernels() if route == "cuda" else using_isa(route)


def implementation_of(route):
    return "xla" if route == "xla" else "native"


@contextlib.contextmanager
def new_memory_is_nan():
    """Has glibc set every bit of what it allocates, XLA's results and temporaries included.

    It skips a block from a thread's cache, which may be any of up to 1,032 bytes.
    """
    set_option, perturb = ctypes.CDLL(None).mallopt, -6
    # Zero turns it off. New memory gets the complement of the low byte.
    set_option(perturb, 0x100)
    try:
        yield
    finally:
        set_option(perturb, 0)


@pytest.mark.parametrize("size", [600, 100_000])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_result_that_is_not_written_shows_as_nan(size, dtype):
    jax.ffi.register_ffi_target("writes_nothing", emulator().writes_nothing, platform="cpu")
    function = jax.jit(jax.ffi.ffi_call("writes_nothing", jax.ShapeDtypeStruct((size,), dtype)))
    with allowing(dtype), new_memory_is_nan():
        assert np.isnan(function()).all()


def assert_within_winograd_error(got, want):
    rounding = jnp.finfo(got.dtype).eps / 2 if got.dtype.itemsize == 2 else 0
    error = WINOGRAD_ERROR * np.abs(want).max(initial=0)
    np.testing.assert_allclose(np.float64(got), want, rtol=float(rounding), atol=error, strict=True)


def assert_adjoint(problem, inputs, results, error):
    """<y, dy> = <x, dx> for each operand x that y is homogeneous in, beside a bias's share."""
    (*operands, dy), (y, *gradients) = ([np.float64(a) for a in side] for side in (inputs, results))
    shares = [np.vdot(*pair) for pair in zip(operands, gradients, strict=True)]
    added = shares.pop() if problem.has_addend else 0
    # The maximum of an empty window depends on nothing.
    total = np.vdot(np.where(y == -np.inf, 0, y), dy)
    np.testing.assert_allclose(np.add(shares, added), total, rtol=error, equal_nan=False)


def check_reference_and_adjoint(tolerance, problem, channels_first, dtype, route, data_sets):
    rng = np.random.default_rng([size for shape in problem.shapes for size in shape])
    *operand_shapes, y_shape = problem.shapes
    integers = [small_integers(rng, shape, dtype) for shape in operand_shapes]
    integers.append(multiples(rng, problem.divisors, y_shape, dtype))
    y, *gradients = problem.reference(*integers)
    *gradients, y = problem.laid_out([*map(np.asarray, gradients), y], channels_first)
    integers = problem.laid_out(integers, channels_first)
    # Positive, so that nothing cancels and errors are relative; small enough for float16's sums.
    reals = [np.asarray(rng.uniform(0.1, 0.5, a.shape)).astype(dtype) for a in integers]

    function = jax.jit(with_gradients(problem.bind(channels_first, implementation_of(route))))
    with allowing(dtype), taking(route):
        compiled = function.lower(*integers).compile()
        with new_memory_is_nan():
            got, runs = run_counting(compiled, *integers)
            from_reals = jax.block_until_ready(compiled(*reals))
            # Compiling takes most of the time, so the same program gets the structured data too.
            for kinds in data_sets:
                StructuredCase(problem, dtype, kinds, rng).check(compiled, channels_first)

    if route == "xla":
        assert not runs
    elif all(a.size for a in integers):
        assert set(calls_per_pass(runs)) == set(as_joined(dict.fromkeys(problem.passes, 1), runs))
    got, want = list(got), [y, *gradients]
    if any(key.endswith("/winograd") for key in runs):
        assert dtype != "float64" and problem.options["precision"] is None
    # Integer weights send y and dx to the direct method, but dw never sees the weights.
    if "conv_weight_grad/winograd" in runs:
        assert_within_winograd_error(got.pop(2), want.pop(2))
    assert_close(got, want, tolerance, dtype, context=str(runs))
    error = {"float64": 1e-12, "float32": WINOGRAD_ERROR}.get(
        dtype, 2 * float(jnp.finfo(dtype).eps)
    )
    assert_adjoint(problem, reals, from_reals, max(error, tolerance))


def check_second_order(problem, channels_first, mode, route):
    rng = np.random.default_rng(0)
    # Far enough apart for a finite difference to change no maximum.
    arrays = [rng.permutation(int(np.prod(s))).reshape(s) / 8.0 for s in problem.shapes]
    if len(arrays) > 2:
        arrays = [np.asarray(np.sin(a)) for a in arrays]
    operator = problem.bind(channels_first, implementation_of(route))

    def function(*operands):
        y = operator(*operands)
        # Most operators are linear, and their own second derivatives would be zero.
        return jnp.sin(jnp.where(y == -jnp.inf, 0, y))

    def check():
        operands = problem.laid_out(arrays, channels_first)[:-1]
        check_grads(jax.jit(function), operands, order=2, modes=[mode], eps=1e-6)

    switch = jg.forward_mode() if mode == "fwd" else contextlib.nullcontext()
    with allowing("float64"), taking(route), switch:
        _, runs = run_counting(check)
    if all(a.size for a in arrays):
        assert bool(runs) == (route != "xla")


@on_every_operator
def test_the_reference_the_adjoint_identity_and_structured_data(name, for_all):
    dtypes = st.sampled_from(["float32", *FLOATS])
    data_sets = st.tuples(kinds_of_data, kinds_of_data)
    check = partial(check_reference_and_adjoint, OPERATORS[name].tolerance)
    for_all(check, OPERATORS[name].problems(), st.booleans(), dtypes, routes(name), data_sets)


@on_every_operator
def test_second_derivatives_match_finite_differences(name, for_all):
    modes = st.sampled_from(["rev", "fwd"])
    for_all(
        check_second_order,
        OPERATORS[name].problems(),
        st.booleans(),
        modes,
        routes(name),
        share=1 / 100,
    )
