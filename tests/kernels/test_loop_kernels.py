"""The handler of fused loops, called directly: its box, its maths and its checks."""

import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.backends import run_modes
from support.compare import assert_equal, assert_same_bits
from support.runs import run_counting, run_python

from jax_gradops import _cpu
from jax_gradops._backend import ffi
from jax_gradops._ops.loop.code import MOST_INSTRUCTIONS, Attributes, Code, Op
from jax_gradops._ops.loop.primitives import TARGET


def shape_in(sizes, axes):
    return tuple(size if axes & bit else 1 for size, bit in zip(sizes, (4, 2, 1), strict=True))


def as_function(loop, types, **options):
    call = jax.ffi.ffi_call(TARGET, types, **options)
    return jax.jit(lambda *operands: call(*operands, **ffi.encode(loop._asdict())))


def elementwise(write, *operands, **options):
    """`write(code, *values)` gives the values of the results."""
    code = Code()
    values = write(code, *(code(Op.OPERAND, i) for i in range(len(operands))))
    loop = Attributes(
        (1, 1, operands[0].size), (7,) * (len(operands) + len(values)), code.integers(), values
    )
    return as_function(loop, [jax.typeof(operands[0])] * len(values), **options)


# A tile has 32, 64 or 256 elements, a task 16,384 or more, and a repeated row up to 2,048.
SIZES = [
    *((1, 1, n) for n in (1, 31, 256, 257, 40_000)),
    *((2, 5, n) for n in (1, 3, 49, 255, 256, 600, 2048, 2049, 5000)),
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
    function = as_function(loop, [jax.ShapeDtypeStruct(array.shape, dtype) for array in want])
    with np.errstate(over="ignore"):
        want = [np.float32(array).astype(jnp.dtype(dtype)) for array in want]
    for isa, context in run_modes("native").items():
        with context:
            got, runs = run_counting(function, *(a.astype(jnp.dtype(dtype)) for a in operands))
        assert runs == {"fused_loop/loop": 1}
        assert_equal(got, want, context=isa)


def test_a_nan_stays_in_its_own_row_and_column():
    sizes = (1, 37, 21)
    loop = Attributes(sizes, (7, 1, 2), (Op.OPERAND, 0, 0, 0), (0, 0))
    function = as_function(loop, [jax.ShapeDtypeStruct((n,), "float32") for n in (21, 37)])
    for row, column in [(0, 0), (36, 20), (35, 3)]:
        x = np.ones(sizes, np.float32)
        x[0, row, column] = np.nan
        for context in run_modes("native").values():
            with context:
                assert_equal(jax.block_until_ready(function(x)), [x.sum((0, 1)), x.sum((0, 2))])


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
    function = elementwise(lambda code, x: (code(operation, x),), x)
    for isa, context in run_modes("native").items():
        with context:
            got = np.asarray(function(x)[0])
        assert_same_bits(got, rounded, ~ordinary, isa)
        share = abs(got[ordinary] - want[ordinary]) / allowed
        assert share.max() <= 1, (isa, x[ordinary][share.argmax()], stated * share.max())


def test_maximum_and_minimum_are_those_of_jax():
    special = np.float32([0, -0.0, 1, -1, 2.5, np.inf, -np.inf, np.nan, -np.nan])
    x, y = (array.ravel() for array in np.meshgrid(special, special))
    function = elementwise(lambda code, *v: (code(Op.MAXIMUM, *v), code(Op.MINIMUM, *v)), x, y)
    for isa, context in run_modes("native").items():
        with context:
            for got, stock in zip(function(x, y), (jnp.maximum, jnp.minimum), strict=True):
                assert_same_bits(got, stock(x, y), context=isa)


def chains(code, x, a, b, c):
    add, multiply, less = (partial(code, op) for op in (Op.ADD, Op.MULTIPLY, Op.LESS))
    logistic = code(Op.LOGISTIC, a)
    slope = multiply(logistic, code(Op.SUBTRACT, code.number(1), logistic))
    return (
        add(multiply(code(Op.SUBTRACT, x, a), b), c),
        add(c, multiply(b, x)),
        code(Op.MINIMUM, code(Op.MAXIMUM, x, a), b),
        code(Op.SELECT, code(Op.AND, less(a, x), less(x, b)), c, x),
        multiply(x, code(Op.LOGISTIC, x)),
        add(multiply(x, logistic), multiply(multiply(a, x), slope)),
        multiply(multiply(a, b), code(Op.ERFC, multiply(code(Op.NEGATE, b), c))),
    )


def test_a_compiled_chain_gives_the_bits_of_its_operations():
    operands = list(np.random.default_rng(0).standard_normal((4, 1000), np.float32))

    def reading_every_value(code, *values):
        results = chains(code, *values)
        # A value with two readers is no part of a chain.
        for value in range(len(code)):
            code(Op.NOT, value)
        return results

    for isa, context in run_modes("native").items():
        with context:
            before = _cpu.chains_chosen()
            apart, generic = run_counting(elementwise(reading_every_value, *operands), *operands)
            assert _cpu.chains_chosen() == before
            joined, chained = run_counting(elementwise(chains, *operands), *operands)
            assert _cpu.chains_chosen() > before
        assert [*chained] == [*generic] == ["fused_loop/loop"]
        for a, b in zip(joined, apart, strict=True):
            assert_same_bits(a, b, context=isa)


def test_a_result_may_overwrite_an_operand_that_is_read_later():
    def write(code, x):
        doubled = code(Op.ADD, x, x)
        return doubled, code(Op.MULTIPLY, code(Op.NEGATE, doubled), x)

    x = np.arange(1000, dtype=np.float32)
    assert_equal(elementwise(write, x, input_output_aliases={0: 0})(x), [2 * x, -2 * x * x])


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
