"""Symbolic sizes of any form and under any constraints, where a planner needs numbers."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.cases import with_gradients
from support.compare import assert_equal
from support.inputs import arrays
from support.operators import OPERATORS
from support.runs import exported, run_on
from support.suite import Form

import jax_gradops as jg
from jax_gradops._backend.cuda_defaults import trying_stencils

SIZES = {
    "n - 300": ["n >= 1000"],
    "floordiv(n, 2)": ["n >= 1000"],
    "floordiv(n, 1000)": ["n >= 1000"],
    "n - m": ["n >= m + 1"],
    "100 - n": ["n <= 50"],
    "mod(n, 256)": ["mod(n, 256) >= 1"],
    "floordiv(n, m - 256)": ["m >= 300", "floordiv(n, m - 256) >= 1"],
    "max(n - 300, 1)": [],
    "a*b*c*d*e*f": [],
}


def symbolic(formula):
    return jax.export.symbolic_shape(formula, constraints=SIZES[formula])[0]


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")


def kernels(function, *shapes):
    """Those of the function and its gradients."""
    types = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    steps = jg.explain(with_gradients(function), *types, jax.eval_shape(function, *types))
    assert steps and all(step.kernel for step in steps)
    return [step.kernel for step in steps]


@pytest.mark.parametrize("formula", SIZES)
@pytest.mark.parametrize("name", ["conv", "depthwise_conv", "max_pool", "max_unpool", "pad"])
def test_any_batch_is_planned_as_a_large_one(backend, name, formula):
    operator = OPERATORS[name](Form(1, channels_first=True))
    function, (x, *rest) = partial(operator.ours, implementation="native"), operator.shapes
    want = kernels(function, (256, *x[1:]), *rest)
    assert kernels(function, (symbolic(formula), *x[1:]), *rest) == want


@pytest.mark.parametrize("formula", ["n - 300", "100 - n", "a*b*c*d*e*f"])
def test_sizes_that_depend_on_each_other(backend, formula):
    n, native = symbolic(formula), {"implementation": "native"}
    pad, conv = partial(jg.pad, **native), partial(jg.conv, **native)
    assert kernels(partial(pad, pad_width=[(5000, 1), (-700, -3)]), (n, n + 1000))[0] == "pad"
    assert kernels(partial(pad, pad_width=1), (n,) * 6)[0] == "pad"
    assert kernels(partial(jg.im2col, window=3, **native), (2, 9, 3 * n))[0] == "patches"
    assert kernels(partial(conv, groups=3), (n, 9, 3 * n), (2, n, 9 * n))[0] == "dense"
    assert kernels(jax.vmap(conv), (n, n, 512, 512, 128), (n, 2, 2, 128, 16))[0] == "dense"


def depthwise(x, w):
    return lax.conv_general_dilated(x, w, (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 8)


def test_an_exported_program_slices_a_constrained_batch(backend):
    def loss(w, x):
        parts = [x[300:], x[: x.shape[0] // 2]]
        return sum((depthwise(part, w) ** 2).sum() for part in parts)

    w, x = arrays((3, 3, 1, 8), (1001, 3, 4, 8))
    shape = jax.export.symbolic_shape("n, ...", like=x.shape, constraints=["n >= 1000"])
    with jg.enabled(), trying_stencils(True):
        function = exported(jax.grad(loss), w, jax.ShapeDtypeStruct(shape, jnp.float32))
    got = run_on("native", ["conv_forward", "conv_weight_grad"], function, w, x)
    assert_equal(got, jax.jit(jax.grad(loss))(w, x))
