"""The handler of fused loops, called directly: its box, its maths and its checks."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.backends import using_isa
from support.compare import assert_equal, assert_same_bits
from support.runs import run_counting, run_python

from jax_gradops import _cpu
from jax_gradops._backend import ffi
from jax_gradops._ops.loop import generated
from jax_gradops._ops.loop.code import MOST_INSTRUCTIONS, Attributes, Code, Op
from jax_gradops._ops.loop.primitives import TARGET


def shape_in(sizes, axes):
    return tuple(size if axes & bit else 1 for size, bit in zip(sizes, (4, 2, 1), strict=True))


def as_function(loop, types, **options):
    call = jax.ffi.ffi_call(TARGET, types, **options)
    return jax.jit(lambda *operands: call(*operands, **ffi.encode(loop.given())))


def run_each_way(loop, types, *operands, **options):
    """Yields each instruction set and its results, which the two executors must agree on."""
    function = as_function(loop, types, **options)
    for isa in (name for name in _cpu.isas() if not name.endswith("bf16")):
        with using_isa(isa):
            generated.keep(0)
            interpreted, runs = run_counting(function, *operands)
            assert runs == {"fused_loop/interpreted_loop": 1}
            generated.generate(loop, operands, types)
            got, runs = run_counting(function, *operands)
            assert runs == {"fused_loop/loop": 1}
        for pair in zip(got, interpreted, strict=True):
            assert_same_bits(*pair, context=isa)
        yield isa, got


def elementwise(write, *operands, dtype=None, **options):
    """`write(code, *values)` gives the values of the results."""
    code, x = Code(), operands[0]
    values = write(code, *(code(Op.OPERAND, i) for i in range(len(operands))))
    loop = Attributes((1, 1, x.size), (7,) * (len(operands) + len(values)), code.integers(), values)
    types = [jax.ShapeDtypeStruct(x.shape, dtype or x.dtype)] * len(values)
    return run_each_way(loop, types, *operands, **options)


# A strip has 16 elements, a row with sums up to 1,024, and a task 16,384 or more.
SIZES = [
    *((1, 1, n) for n in (1, 31, 256, 257, 40_000)),
    *((2, 5, n) for n in (1, 3, 49, 255, 256, 600, 1024, 1025, 5000)),
    *((3, 700, n) for n in (1, 24, 67)),
    (300, 1, 17),
    (1, 3000, 16),
    (2, 2, 40_000),
]


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [*((s, "float32") for s in SIZES), *itertools.product(SIZES[6:14:3], ["bfloat16", "float16"])],
    ids=str,
)
def test_operands_and_sums_along_any_axes(sizes, dtype):
    rng, code = np.random.default_rng(0), Code()
    operands = [rng.integers(-2, 3, shape_in(sizes, axes)) for axes in range(8)]
    total = code(Op.OPERAND, 0)
    for place in range(1, 8):
        total = code(Op.ADD, total, code(Op.OPERAND, place))
    kept = [0, 1, 2, 4, 5, 6, 7]
    loop = Attributes(sizes, (*range(8), *kept), code.integers(), (total,) * len(kept))
    whole = sum(operands)
    want = [whole.sum(tuple(a for a in range(3) if not k & 4 >> a), keepdims=True) for k in kept]
    types = [jax.ShapeDtypeStruct(array.shape, dtype) for array in want]
    with np.errstate(over="ignore"):
        want = [np.float32(array).astype(jnp.dtype(dtype)) for array in want]
    for isa, got in run_each_way(loop, types, *(a.astype(jnp.dtype(dtype)) for a in operands)):
        assert_equal(got, want, context=isa)


def test_a_nan_stays_in_its_own_row_and_column():
    sizes = (1, 37, 21)
    loop = Attributes(sizes, (7, 1, 2), (Op.OPERAND, 0, 0, 0), (0, 0))
    types = [jax.ShapeDtypeStruct((n,), "float32") for n in (21, 37)]
    for row, column in [(0, 0), (36, 20), (35, 3)]:
        x = np.ones(sizes, np.float32)
        x[0, row, column] = np.nan
        for isa, got in run_each_way(loop, types, x):
            assert_equal(got, [x.sum((0, 1)), x.sum((0, 2))], context=isa)


def in_float64(function):
    return lambda x: np.float64([*map(function, x.tolist())])


MATHS = {
    Op.SQRT: np.sqrt,
    Op.EXP: np.exp,
    Op.EXPM1: np.expm1,
    Op.LOG: np.log,
    Op.LOG1P: np.log1p,
    Op.LOGISTIC: lambda x: 1 / (1 + np.exp(-x)),
    Op.TANH: np.tanh,
    Op.ERF: in_float64(math.erf),
    Op.ERFC: in_float64(math.erfc),
}
TINY = float(np.finfo(np.float32).tiny)


@pytest.mark.parametrize("operation", MATHS, ids=lambda operation: operation.name)
def test_maths_over_the_whole_range(operation, request):
    """Evenly spaced bit patterns, more of them with --long, and the edges."""
    step = 61 if request.config.getoption("long") else 4099
    x = np.arange(0, 2**32, step, np.int64).astype(np.uint32).view(np.float32)
    edges = np.float32([0, np.inf, np.nan, 1, TINY, 3.4028235e38, 88.72283, 88.72284, 87.33654])
    # XLA reads a subnormal as zero.
    x = np.concatenate([x[~(abs(x) < TINY)], edges, -edges])
    with np.errstate(all="ignore"):
        want = MATHS[operation](np.float64(x))
        rounded = np.float32(want)
    ordinary = np.isfinite(rounded) & (want != 0)
    unit = 2.0 ** (np.floor(np.log2(abs(want[ordinary]))) - 23)
    stated = 8 if operation is Op.ERFC else 4
    allowed = np.where(abs(want[ordinary]) < 1.01 * TINY, 1.01 * TINY, stated * unit)
    for isa, results in elementwise(lambda code, x: (code(operation, x),), x):
        got = np.asarray(results[0])
        assert_same_bits(got, rounded, ~ordinary, isa)
        share = abs(got[ordinary] - want[ordinary]) / allowed
        assert share.max() <= 1, (isa, x[ordinary][share.argmax()], stated * share.max())


def test_maximum_and_minimum_are_those_of_jax():
    special = np.float32([0, -0.0, 1, -1, 2.5, np.inf, -np.inf, np.nan, -np.nan])
    x, y = (array.ravel() for array in np.meshgrid(special, special))
    want = jnp.maximum(x, y), jnp.minimum(x, y)
    for isa, got in elementwise(lambda c, *v: (c(Op.MAXIMUM, *v), c(Op.MINIMUM, *v)), x, y):
        for pair in zip(got, want, strict=True):
            assert_same_bits(*pair, context=isa)

    def bounded(code, x):
        bounds = map(code.number, special[:-1])
        return tuple(code(op, x, bound) for bound in bounds for op in (Op.MAXIMUM, Op.MINIMUM))

    want = [f(x, np.full_like(x, b)) for b in special[:-1] for f in (jnp.maximum, jnp.minimum)]
    for isa, got in elementwise(bounded, x):
        for pair in zip(got, want, strict=True):
            assert_same_bits(*pair, context=isa)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_types_widen_exactly_and_round_to_nearest_even(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = np.float32(halves)
        ties = exact[:-1] / 2 + exact[1:] / 2
        x = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        rounded = x.astype(dtype)
    for isa, (got,) in elementwise(lambda code, x: (x,), halves, dtype="float32"):
        assert_same_bits(got, exact, context=isa)
    for isa, (got,) in elementwise(lambda code, x: (x,), x, dtype=dtype):
        assert_same_bits(got, rounded, context=isa)


def test_a_result_may_overwrite_an_operand_that_is_read_later():
    def write(code, x):
        doubled = code(Op.ADD, x, x)
        return doubled, code(Op.MULTIPLY, code(Op.NEGATE, doubled), x)

    x = np.arange(1000, dtype=np.float32)
    for isa, got in elementwise(write, x[:-1], input_output_aliases={0: 0}):
        assert_equal(got, [2 * x[:-1], -2 * x[:-1] ** 2], context=isa)


def print_sums():
    x = np.random.default_rng(0).standard_normal((4, 3000, 100), np.float32)
    loop = Attributes(x.shape, (7, 1, 6, 0), (Op.OPERAND, 0, 0, 0), (0, 0, 0))
    types = [jax.ShapeDtypeStruct(shape_in(x.shape, axes), "float32") for axes in loop.axes[1:]]
    print([hash(tuple(array.ravel().tolist())) for array in as_function(loop, types)(x)])


def test_sums_have_the_same_bits_for_any_number_of_threads():
    code = f"import {__name__} as tests; tests.print_sums()"
    printed = {run_python("-c", code, NPROC=str(n), PJRT_NPROC=str(n)).stdout for n in (1, 7)}
    assert len(printed) == 1 and "" not in printed


GOOD = Attributes((1, 2, 3), (7, 1), (Op.OPERAND, 0, 0, 0, Op.EXP, 0, 0, 0), (1,))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sizes": (2, 3)}, "one entry for each of 3"),
        ({"sizes": (1, 0, 3)}, "must be from 1"),
        ({"sizes": (2**40, 2**40, 3)}, "at most 2\\*\\*40 elements"),
        ({"sizes": (1, 3, 3)}, "it must have 9 elements"),
        ({"sizes": (2, 3, 1), "axes": (7, 8)}, "from 0 to 7"),
        ({"axes": (7,)}, "an entry for each operand"),
        ({"code": GOOD.code[:-1]}, "must have 4 for each"),
        ({"code": GOOD.code * MOST_INSTRUCTIONS}, f"at most {MOST_INSTRUCTIONS} instructions"),
        ({"code": (Op.OPERAND, 1, 0, 0) * 2}, "argument 0 must be at least 0 and less than 1"),
        ({"code": (*GOOD.code[:4], Op.ADD, 0, 1, 0)}, "argument 1 must be"),
        ({"code": (*GOOD.code[:4], Op.CONSTANT, 2**32, 0, 0)}, "less than 4294967296"),
        ({"code": (*GOOD.code[:4], len(Op), 0, 0, 0)}, "unknown operation"),
        ({"result_values": (2,)}, "only 2 instructions"),
        ({"result_values": (1, 1)}, "an entry for each result"),
        ({"maxima": (1,)}, "only 1 results"),
        ({"pieces": (1,), "walks": (1, 3, 1, 2, 3)}, "leaves its array"),
        ({"pieces": (1,), "walks": (0, 2, 1, 2, 3)}, "the loop has 6"),
        ({"parts": (1, 0, 0, 0)}, "only 1 results"),
        ({"parts": (0, 0, 3, 6), "axes": (7, 7)}, "leaves its array"),
        ({"carried": 2}, "operands"),
        ({"pieces": (2,), "walks": (0, 3, 1, 2, 3)}, "each needs an operand"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_description_is_an_error(change, message):
    x, types = np.zeros(6, np.float32), [jax.ShapeDtypeStruct((3,), "float32")]
    assert_equal(as_function(GOOD, types)(x), [np.full(3, 2, np.float32)])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"{TARGET}: .*{message}"):
        jax.block_until_ready(as_function(GOOD._replace(**change), types)(x))


def test_the_numbers_of_the_operations_are_a_stored_format():
    assert [
        int(op) for op in (Op.CONSTANT, Op.EXP, Op.ERFC, Op.NOT, Op.ADD, Op.EQUAL, Op.SELECT)
    ] == [1, 5, 12, 15, 16, 22, 27]
