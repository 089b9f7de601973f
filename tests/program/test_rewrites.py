"""What the pass folds into the kernels, and the faults of stock JAX that it cures."""

import re
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_equal, assert_same_bits
from support.fusion import NHWC, conv, fresh, lowered, normal, run_fused, with_vjp
from support.inputs import arrays
from support.runs import run_counting

import jax_gradops as jg
from jax_gradops import _cpu
from jax_gradops._dropin import thresholds


def operations(function, *inputs):
    return set(re.findall(r"stablehlo\.(\w+)", lowered(function, *inputs)))


def check(function, inputs, without, handlers):
    """The result and gradients are stock JAX's, from `handlers` and `without` these operations."""
    function = with_vjp(function)
    got, runs = run_fused(function, *inputs)
    stock = fresh(function).lower(*inputs)
    assert_equal(got, stock.compile()(*inputs))
    assert set(runs) >= set(handlers)
    assert not operations(function, *inputs) & set(without)
    text = stock.as_text()
    assert not without or any(f"stablehlo.{name}" in text for name in without), "misspelt?"


PASSES = ["conv_forward", "conv_input_grad", "conv_weight_grad"]


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(("stride", "padding"), [(1, "VALID"), (2, "VALID"), (3, "SAME")])
def test_zero_padding_joins_the_convolution(layout, stride, padding):
    widths = [{"H": (2, 0), "W": (1, 3)}.get(axis, (0, 0)) for axis in layout]
    shape = [{"N": 2, "H": 7, "W": 6, "C": 4}[axis] for axis in layout]

    def layer(x, w):
        return conv(jnp.pad(x, widths), w, padding, stride, (layout, "HWIO", layout))

    check(layer, arrays(shape, (3, 3, 4, 5)), ["pad"], PASSES)


@pytest.mark.parametrize(
    "pad",
    [
        partial(jnp.pad, pad_width=[(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=2),
        partial(jnp.pad, pad_width=[(1, 0), (1, 1), (0, 0), (0, 0)]),
        lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, 1, 1), (0, 0, 0), (0, 0, 0)]),
        lambda x: lax.pad(x, 0.0, [(0, 0, 0), (-1, 2, 0), (0, 0, 0), (0, 0, 0)]),
        lambda x: jnp.pad(x, [(0, 0), (1, 0), (0, 0), (0, 0)]).reshape(2, 6, 7, 4),
    ],
    ids=["not zero", "batch", "interior", "negative", "reshaped"],
)
def test_other_padding_stays(pad):
    check(lambda x, w: conv(pad(x), w, "VALID"), arrays((2, 6, 6, 4), (3, 3, 4, 5)), [], PASSES)


def test_a_layer_made_causal_by_padding_is_exactly_causal():
    x, w = normal((4, 32, 32, 48), (3, 3, 48, 48))
    layer = fresh(lambda x: conv(jnp.pad(x, [(0, 0), (2, 0), (0, 0), (0, 0)]), w, "VALID"))
    other = x.copy()
    other[:, 13:] *= 1.5
    with jg.enabled():
        (y, runs), changed = run_counting(layer, x), layer(other)
    assert len(runs) == 1
    assert_same_bits(changed[:, :13], y[:, :13])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_averages_division_joins_the_pool(dtype):
    pool = partial(nn.avg_pool, window_shape=(2, 2), strides=(2, 1))
    check(pool, arrays((2, 8, 6, 4), dtype=dtype), ["divide"], ["avg_pool", "avg_pool_grad"])


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize("count_include_pad", [True, False])
@pytest.mark.parametrize("shape", [(1, 7, 7, 1), (8, 28, 28, 32)])
def test_a_float16_average_does_not_overflow(shape, count_include_pad, differentiated):
    pool = partial(
        nn.avg_pool, window_shape=(7, 7), strides=(7, 7), count_include_pad=count_include_pad
    )
    with jg.enabled():
        result = fresh(with_vjp(pool) if differentiated else pool)(np.full(shape, 2000, np.float16))
    assert (jax.tree.leaves(result)[0] == 2000).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "steps",
    [
        ((1, 1), "SAME"),
        ((3, 2), "VALID", None, (2, 3)),
        ((2, 1), [(-1, 4), (2, 0)], (1, 2)),
    ],
    ids=["padded", "dilated", "cropped"],
)
def test_a_short_window_sum_that_xla_keeps_needs_no_wide_copy(steps, dtype, monkeypatch):
    monkeypatch.setattr(thresholds, "compare_cpu_times", lambda *_: "XLA is faster")
    x = np.random.default_rng(0).integers(500, size=(40, 50)).astype(jnp.dtype(dtype))
    sums = fresh(lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 2), *steps))
    want = sums(np.float32(x))
    with jg.enabled():
        assert_equal(sums(x), want, x.dtype)
        assert sums.lower(x).compile().memory_analysis().temp_size_in_bytes < 4 * x.size


@pytest.mark.parametrize("channels", [1, 16])
@pytest.mark.parametrize("library", ["flax", "equinox"])
def test_a_bfloat16_bias_gradient_counts_every_term(library, channels):
    x, key = jnp.ones((4, 32, 32, 3), jnp.bfloat16), jax.random.key(0)
    if library == "flax":
        layer = nn.Conv(channels, (3, 3), param_dtype=jnp.bfloat16)
        params = layer.init(key, x)
        apply, bias_of = layer.apply, lambda tree: tree["params"]["bias"]
    else:
        params = eqx.nn.Conv2d(3, channels, 3, padding=1, dtype=jnp.bfloat16, key=key)
        x = x.transpose(0, 3, 1, 2)
        apply, bias_of = lambda layer, x: jax.vmap(layer)(x), lambda layer: layer.bias
    with jg.enabled():
        gradients = fresh(jax.grad(lambda params: apply(params, x).sum()))(params)
    assert (bias_of(gradients) == 4096).all()


@pytest.mark.parametrize("numbers", [None, NHWC, ("NHWC", "OIHW", "NCHW")], ids=str)
@pytest.mark.parametrize(("channels", "window"), [(3, (3, 2)), (1, (2, 2)), (4, (1, 3))], ids=str)
def test_patches_are_a_copy(numbers, channels, window):
    patches = partial(
        lax.conv_general_dilated_patches,
        filter_shape=window,
        window_strides=(2, 1),
        padding="SAME",
        rhs_dilation=(1, 2),
        dimension_numbers=numbers,
    )
    (x,) = arrays((2, 7, 6, channels) if numbers else (2, channels, 7, 6))
    check(patches, [x], ["iota", "convolution"], ["im2col", "col2im"])
    x = np.array(x)
    x.flat[0] = np.inf
    with jg.enabled():
        result = fresh(with_vjp(patches))(x)
    assert not np.isnan(result[0]).any()


def test_large_patches_take_no_memory():
    patches = fresh(lambda x: lax.conv_general_dilated_patches(x, (96, 96), (1, 1), "VALID"))
    (x,) = arrays((1, 3, 100, 100))
    with jg.enabled():
        compiled = patches.lower(x).compile()
    _cpu.take_scratch_peak()
    assert_equal(compiled(x)[0, :, 2, 3], x[0, :, 2:98, 3:99].ravel())
    assert compiled.memory_analysis().temp_size_in_bytes + _cpu.take_scratch_peak() < 2**20


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w[::-1],
        lambda w: 2 * w,
        lambda w: w.swapaxes(2, 3),
        partial(lax.rev, dimensions=[2]),
    ],
    ids=["filters reversed", "doubled", "window transposed", "window reversed"],
)
def test_other_uses_of_an_identity_matrix_stay_convolutions(change):
    def layer(x):
        w = jnp.tile(jnp.eye(4).reshape(4, 1, 2, 2), (3, 1, 1, 1))
        return conv(x, change(w), numbers=None, feature_group_count=3)

    check(layer, arrays((2, 3, 5, 5)), [], ["conv_forward", "conv_input_grad"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("numbers", "x", "w"),
    [
        (NHWC, (2, 5, 4, 8), (4, 3, 8, 19)),
        (("NCHW", "OIHW", "NCHW"), (2, 17, 5, 4), (8, 17, 2, 2)),
        (("NWC", "WIO", "NWC"), (2, 6, 16), (4, 16, 16)),
    ],
    ids=str,
)
def test_a_transposed_layers_weights_are_read_as_they_lie(numbers, x, w, dtype):
    def layer(x, w):
        return lax.conv_transpose(x, w, (2,) * (x.ndim - 2), "SAME", dimension_numbers=numbers)

    check(layer, arrays(x, w, dtype=dtype), ["reverse", "transpose"], PASSES)


@pytest.mark.parametrize(("layout", "bias"), [("NHWC", (5,)), ("NCHW", (5, 1, 1))])
def test_a_bias_joins_the_convolution(layout, bias):
    def layer(x, w, b):
        return conv(x, w, numbers=(layout, "HWIO", layout)) + b

    inputs = arrays((2, 5, 5, 5), (3, 3, 5, 5), bias)
    got, runs = run_fused(layer, *inputs)
    assert_equal(got, layer(*inputs))
    assert runs == {"conv_forward": 1}
    assert "add" not in operations(layer, *inputs)
    # Along another axis, it is no bias.
    other = [*inputs[:2], inputs[2].reshape(5, 1)]
    assert_equal(run_fused(layer, *other)[0], layer(*other))


def beside_a_pool(function):
    return lambda x, *rest: function(nn.max_pool(x, (2,), (1,), "SAME"), *rest)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("subscripts", "w"),
    [("nsc,cd->nsd", (6, 7)), ("nsc,dc->nsd", (7, 6)), ("nsc,ncd->nsd", (3, 6, 7))],
)
def test_dense_layers_take_our_products(subscripts, w, dtype):
    layer = beside_a_pool(partial(jnp.einsum, subscripts))
    check(layer, arrays((3, 5, 6), w, dtype=dtype), ["dot_general", "transpose"], PASSES)


@pytest.mark.parametrize(
    ("subscripts", "w"),
    [
        ("nsc,sd->ncd", (5, 7)),
        ("nsc,csd->nd", (6, 5, 2)),
        ("nsc,tsc->snt", (4, 5, 6)),
        ("nsc,nsd->dc", (3, 5, 4)),
    ],
)
def test_products_in_any_order_of_axes(subscripts, w):
    check(beside_a_pool(partial(jnp.einsum, subscripts)), arrays((3, 5, 6), w), [], [])


def test_small_and_mixed_products_stay_with_xla():
    x, w = arrays((8, 256, 64), (64, 64), dtype="bfloat16")
    with jg.enabled():
        for layer, stays in [
            (lambda x, w: x @ w, False),
            (lambda x, w: x[:, 0] @ w, True),
            (partial(jnp.matmul, preferred_element_type=jnp.float32), True),
        ]:
            text = fresh(beside_a_pool(layer)).lower(x, w).as_text()
            assert ("dot_general" in text) == stays


def test_transposes_cancel_across_a_norm():
    def layer(x, w, scale):
        y = conv(x, w).transpose(3, 0, 1, 2)
        y = jax.vmap(lambda plane, s: jax.nn.relu(plane * s - plane.sum()))(y, scale)
        return conv(y.transpose(1, 2, 3, 0), w)

    check(layer, arrays((2, 3, 3, 8), (1, 1, 8, 8), (8,)), ["transpose"], ["fused_loop"])
