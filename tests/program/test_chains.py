"""Layers that are chained with the loops round them, against stock JAX."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_equal, assert_same_bits
from support.fusion import conv, errors, fresh, fusing_at_any_size, normal, run_fused, with_vjp
from support.inputs import arrays
from support.interpreter import in_float64
from support.runs import exported, run_counting, run_python

import jax_gradops as jg
from jax_gradops._backend import ffi
from jax_gradops._ops.loop import generated

# For the arrays here: a few rows of an image, one image, and several.
BANDS = [500, 6000, 20_000]


def norm(y, scale):
    mean = y.mean((0, 1, 2), jnp.float32)
    variance = jnp.square(y.astype(mean.dtype)).mean((0, 1, 2)) - mean**2
    return ((y - mean) * lax.rsqrt(variance + 1e-5) * scale + scale / 2).astype(y.dtype)


def depthwise(x, w, **options):
    return conv(x, w, feature_group_count=x.shape[-1], **options)


def block(x, up, taps, down, scale, activation=jax.nn.silu, stride=1, excites=False):
    y = activation(norm(conv(x, up), scale))
    y = activation(norm(depthwise(y, taps, stride=stride), scale))
    if excites:
        y = y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True))
    y = norm(conv(y, down), scale[:8])
    return y + x if stride == 1 else y


def block_inputs(dtype="float32", taps=3, shape=(4, 13, 7, 8)):
    weights = (1, 1, 8, 20), (taps, taps, 1, 20), (1, 1, 20, 8)
    return *normal(shape, *weights, dtype=dtype), *normal((20,))


def links_of(function, *inputs, **options):
    """Of each chain: a letter for each loop, forward pass, input gradient and weight gradient."""
    with fusing_at_any_size(band_bytes=500, **options):
        text = fresh(function).lower(*inputs).as_text()
    listed = re.findall(r"\blinks = dense<\[(.*?)\]>", text)
    return ["".join("lfiw"[int(kind)] for kind in own.split(",")) for own in listed]


@pytest.mark.parametrize("band_bytes", BANDS)
@pytest.mark.parametrize(
    ("taps", "options"),
    [(3, {}), (5, {"stride": 2, "excites": True}), (2, {"activation": jax.nn.softplus})],
    ids=["3x3", "strided and excited", "even"],
)
def test_an_inverted_residual_block(taps, options, band_bytes):
    function, inputs = with_vjp(partial(block, **options)), block_inputs(taps=taps)
    got, runs = run_fused(function, *inputs, band_bytes=band_bytes)
    assert runs["chain"] == 6 and not runs.keys() - {"chain", "fused_loop"}
    assert errors(got, in_float64(function, *inputs)).max() < 2e-5


def test_activations_and_their_gradients_are_never_whole():
    function, inputs = with_vjp(partial(block, activation=jax.nn.relu6)), block_inputs()
    assert links_of(function, *inputs) == ["fl", "lfl", "lfl", "lliwl", "lliwl", "liwl"]


@pytest.mark.parametrize("band_bytes", BANDS[:2])
@pytest.mark.parametrize(
    ("size", "taps", "options"),
    [
        ((17, 5), (3, 3), {"padding": "VALID"}),
        ((23, 5), (3, 2), {"padding": [(4, 0), (0, 1)], "rhs_dilation": (2, 1)}),
        ((22, 6), (1, 1), {"stride": 3}),
        ((21, 6), (2, 3), {"stride": 3, "padding": [(-2, 9), (1, 1)]}),
        ((70,), (4,), {"stride": 2, "numbers": ("NWC", "OIW", "NWC")}),
        ((11, 3, 4), (3, 1, 2), {"numbers": ("NDHWC", "DHWIO", "NDHWC")}),
    ],
    ids=["valid", "causal", "skipping", "cropped", "1-D", "3-D"],
)
def test_any_window(size, taps, options, band_bytes):
    def layer(x, w, scale):
        return jax.nn.relu(depthwise(jax.nn.relu(x * scale + 1), w, **options) + scale) * scale

    w = (12, 1, *taps) if len(size) == 1 else (*taps, 1, 12)
    function, inputs = with_vjp(layer), arrays((2, *size, 12), w, (12,))
    got, runs = run_fused(function, *inputs, band_bytes=band_bytes, weigh=lambda loops: 1)
    assert runs["chain"] == 2
    assert_equal(got, fresh(function)(*inputs))


def inference(x, up, taps, down, scale):
    y = jax.nn.relu6(conv(x, up) * scale - 1)
    y = jax.nn.relu6(depthwise(y, taps) * scale - 1)
    return conv(y, down) * scale[:8] + x


def dense(x, up, down, bias):
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 1, 1), (1, 1, 2, 1), "VALID")
    return jax.nn.relu(x @ up + bias) @ down + x


def test_without_a_batch_norm_a_chain_spans_several_layers():
    shapes, options = [array.shape for array in block_inputs()], {"weigh": lambda loops: 1}
    of_dense = arrays(shapes[0], (8, 20), (20, 8), (20,))
    assert links_of(inference, *arrays(*shapes), **options) == ["flflfl"]
    assert links_of(dense, *of_dense, **options) == ["flfl"]
    for function, inputs in [(inference, arrays(*shapes)), (with_vjp(dense), of_dense)]:
        got, runs = run_fused(function, *inputs, band_bytes=500, **options)
        assert runs["chain"] == 1
        assert_equal(got, fresh(function)(*inputs))


def weight_gradient(layer, x, w, dy):
    return jax.vjp(partial(layer, x), w)[1](dy)[0]


def loss_after_a_step(x, taps, up):
    def loss(taps):
        return (jax.nn.relu(depthwise(x, taps)) * x).sum()

    return loss(taps - jax.grad(loss)(taps))


DEPENDENT = {
    "the loss after a step": loss_after_a_step,
    "a gradient for weights": lambda x, taps, up: conv(x, weight_gradient(conv, x, up, x)),
    "the gradient of a result": lambda x, taps, up: (
        (y := depthwise(x, taps)),
        weight_gradient(depthwise, y, taps, x),
    ),
    "a sum for images": lambda x, taps, up: conv(
        jax.nn.relu(conv(x, up)).sum(-1), up[0], numbers=("NWC", "WIO", "NWC")
    ),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_what_needs_a_whole_array_is_not_chained_with_its_maker(name):
    inputs = [array.clip(-1, 1) for array in arrays((2, 9, 4, 4), (3, 3, 1, 4), (1, 1, 4, 4))]
    got, _ = run_fused(DEPENDENT[name], *inputs, band_bytes=200, weigh=lambda loops: 1)
    assert_equal(got, fresh(DEPENDENT[name])(*inputs))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_types_round_as_they_do_apart(dtype):
    inputs = arrays(*(array.shape for array in block_inputs()), dtype=dtype)
    options = {"weigh": lambda loops: 1}
    got, runs = run_fused(inference, *inputs, band_bytes=500, **options)
    assert runs == {"chain": 1}
    assert_equal(got, run_fused(inference, *inputs, **options)[0])

    # Over 256, so a weight gradient would be wrong if each band's were rounded.
    x, w = arrays((4, 60, 7, 8), (3, 3, 1, 8), dtype=dtype)
    function = with_vjp(lambda x, w: jax.nn.relu(depthwise(abs(x), w)))
    got, runs = run_fused(function, x, w, band_bytes=500, **options)
    assert runs.keys() <= {"chain", "fused_loop"}
    assert_equal(got, run_fused(function, x, w, **options)[0])


@pytest.mark.parametrize("options", [{}, {"stride": 2, "feature_group_count": 2}], ids=str)
def test_dense_and_grouped_layers(options):
    def layer(x, w, bias):
        return jax.nn.relu(conv(x, w, **options) + bias) * bias

    inputs = arrays((2, 17, 6, 4), (3, 3, 4 // options.get("feature_group_count", 1), 6), (6,))
    got, runs = run_fused(with_vjp(layer), *inputs, band_bytes=500)
    assert runs == {"chain": 2}
    assert_equal(got, fresh(with_vjp(layer))(*inputs))


def test_a_bare_relu_a_residual_sum_and_a_bias_gradient_take_no_pass_of_their_own():
    def residual(x, w, bias):
        return jax.nn.relu(conv(x, w) + bias + x)

    def step(x, w, bias, dy):
        y, pull_back = jax.vjp(residual, x, w, bias)
        return y, pull_back(dy)

    x = jax.ShapeDtypeStruct((8, 160, 160, 16), "float32")
    with jg.enabled():
        text = fresh(step).lower(x, *normal((1, 1, 16, 16), (16,)), x).compile().as_text()
    assert set(re.findall(r'target="gradops_(\w+)_v1"', text)) == {"chain"}
    assert " fusion(" not in text


def test_a_nan_reaches_no_further_than_in_stock_jax():
    x, *others = block_inputs()
    x[1, 6, 3, 2] = np.nan
    got, runs = run_fused(inference, x, *others, band_bytes=500, weigh=lambda loops: 1)
    assert runs == {"chain": 1}
    assert errors(got, fresh(inference)(x, *others)) < 1e-5


def test_twins_are_not_chained():
    function, inputs = with_vjp(jax.checkpoint(inference)), block_inputs()
    assert all("f" not in links for links in links_of(function, *inputs))


def test_only_what_is_too_large_for_the_cache_is_chained_and_it_takes_less_memory():
    def compiled(side):
        x = jax.ShapeDtypeStruct((8, side, side, 24), "float32")
        weights = normal((1, 1, 24, 144), (3, 3, 1, 144), (1, 1, 144, 8), (144,))
        function = jax.grad(lambda *a: block(*a, stride=2).max(), (1, 2, 3, 4))
        with jg.enabled():
            steps = [step.operation for step in jg.explain(function, x, *weights)]
            return fresh(function).lower(x, *weights).compile(), steps

    (small, _), (large, steps) = compiled(14), compiled(112)
    assert "gradops_chain" not in small.as_text() and "gradops_chain" in large.as_text()
    assert large.memory_analysis().temp_size_in_bytes < 2.8 * 8 * 112 * 112 * 144 * 4
    assert (steps.count("conv_forward"), steps.count("conv_weight_grad")) == (3, 3)


def test_profile_names_chains():
    with fusing_at_any_size(band_bytes=500):
        rows, steps = (tool(with_vjp(block), *block_inputs()) for tool in (jg.profile, jg.explain))
    chains = [row for row in rows if row.operation == "chain"]
    assert {row.kernel for row in chains} == {"chain"}
    links = {link for row in chains for link in row.links}
    assert links == {(step.operation, step.kernel) for step in steps}
    assert "holds fused_loop, pointwise y, fused_loop" in str(rows)


def test_an_exported_chain_is_interpreted_to_the_same_bits():
    function, inputs = with_vjp(block), block_inputs()
    with fusing_at_any_size(band_bytes=500):
        function = jax.jit(exported(function, *inputs))
    want, runs = run_counting(function, *inputs)
    assert runs["chain/chain"] == 6
    generated.keep(0)
    got, runs = run_counting(function, *inputs)
    assert runs["chain/interpreted_chain"] == 6
    for pair in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert_same_bits(*pair)


GOOD = {
    **{"links": (0, 1), "cuts": (2, 0, 2, 2), "bands": 4, "slices": 2},
    **{"inner_dtypes": (0,), "inner0_shape": (1, 2, 6, 3)},
    **{"link0_operands": (0,), "link0_results": (3,), "link0_sizes": (2, 6, 3)},
    **{"link0_axes": (7, 7), "link0_code": (0, 0, 0, 0, 2, 0, 0, 0), "link0_result_values": (1,)},
    **{"link1_operands": (3, 1), "link1_results": (2,), "link1_groups": 3},
    **{"link1_stride": (1,), "link1_dilation": (1,)},
    **{"link1_padding_low": (1,), "link1_padding_high": (1,)},
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"links": (0,) * 17}, "from 1 to 16"),
        ({"links": (0, 4)}, "unknown entry 4"),
        ({"cuts": (2,) * 257}, "at most 256"),
        ({"cuts": (2, 0, 1, 2)}, "must be cut by row"),
        ({"bands": 14}, "each band a row"),
        ({"bands": 2**17, "slices": 1}, "at most 65536"),
        ({"inner0_shape": (1, 2, 6, 2**30)}, r"it must have \d+ elements"),
        ({"link0_operands": (3,)}, "has not been written"),
        ({"link1_results": (3,)}, "does not exist or has been written"),
        ({"link1_channels_first": True}, "must be channels last"),
        ({"link1_padding_low": (2,)}, "gives 7 along spatial axis 0"),
        (
            {"link0_results": (2,), "link1_operands": (2, 1), "link1_results": (3,)},
            "may have only inner ones",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_description_is_an_error(change, message):
    def run(attributes):
        call = jax.ffi.ffi_call("gradops_chain_v1", jax.typeof(x))
        return jax.block_until_ready(call(x, w, **ffi.encode(attributes)))

    x, w = arrays((1, 2, 6, 3), (1, 3, 1, 3))
    assert_equal(run(GOOD)[0], depthwise(-x[0], w[0], numbers=("NWC", "WIO", "NWC")))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        run(GOOD | change)


def print_gradients():
    got, runs = run_fused(with_vjp(block), *block_inputs(shape=(4, 150, 7, 8)), band_bytes=500)
    print(runs["chain"], [hash(tuple(np.ravel(a).tolist())) for a in jax.tree.leaves(got)])


def test_the_same_bits_for_any_number_of_threads():
    code = f"import {__name__} as tests; tests.print_gradients()"
    printed = {run_python("-c", code, NPROC=str(n), PJRT_NPROC=str(n)).stdout for n in (1, 7)}
    assert len(printed) == 1 and printed.pop().startswith("6 ")
