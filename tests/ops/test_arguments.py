"""Arguments as people write them, and errors that name the argument and its value."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_equal
from support.inputs import arrays

import jax_gradops as jg

X, W, DY, POINTWISE = arrays((2, 8, 9, 4), (3, 3, 4, 6), (2, 6, 7, 6), (1, 1, 24, 2))
conv = partial(jg.conv, x=X, w=W)
conv_backward = partial(jg.conv_backward, dy=DY, x=X, w=W)
max_pool = partial(jg.max_pool, x=X, window=2)
avg_pool = partial(jg.avg_pool, x=X, window=2)
avg_pool_backward = partial(jg.avg_pool_backward, dy=X[:, :4, :4], x_shape=X.shape, window=2)
conv_transpose = partial(jg.conv_transpose, x=DY, w=W)
depthwise_conv = partial(jg.depthwise_conv, x=X, w=W)
separable_conv = partial(jg.separable_conv, x=X, depthwise=W, pointwise=POINTWISE)
adaptive_max_pool = partial(jg.adaptive_max_pool, x=X, output_size=3)
adaptive_avg_pool = partial(jg.adaptive_avg_pool, x=X, output_size=3)
max_unpool = partial(jg.max_unpool, y=X, indices=np.int32(X), output_size=2)
im2col = partial(jg.im2col, x=X, window=2)
col2im = partial(jg.col2im, cols=X, output_size=(9, 10), window=2)
pad = partial(jg.pad, x=X[0, 0], pad_width=1)
pad_backward = partial(jg.pad_backward, dy=X[0, 0], pad_width=1)


def label(value):
    return value.func.__name__ if isinstance(value, partial) else " ".join(str(value).split())[:40]


SPELLINGS = [
    (conv, {"stride": [2, 1]}, {"stride": (2, 1)}),
    (conv, {"stride": np.array([2, 1])}, {"stride": (2, 1)}),
    (conv, {"stride": jnp.array([2, 1])}, {"stride": (2, 1)}),
    (conv, {"stride": np.uint8(2)}, {"stride": (2, 2)}),
    (conv, {"dilation": np.array(2)}, {"dilation": (2, 2)}),
    (conv, {"padding": "same"}, {"padding": ((1, 1), (1, 1))}),
    (conv, {"padding": "Causal"}, {"padding": ((2, 0), (2, 0))}),
    (conv, {"padding": np.int32(1)}, {"padding": ((1, 1), (1, 1))}),
    (conv, {"padding": [1, 2]}, {"padding": ((1, 1), (2, 2))}),
    (conv, {"padding": [1, [2, 0]]}, {"padding": ((1, 1), (2, 0))}),
    (conv, {"padding": np.array([[1, 1], [2, 0]])}, {"padding": ((1, 1), (2, 0))}),
    (conv, {"layout": "nhwc", "groups": np.int64(1)}, {}),
    (conv, {"x": X.tolist(), "w": np.float64(W)}, {}),
    (conv, {"precision": "highest"}, {}),
    (conv, {"padding": jnp.array([[1, 1], [2, 0]])}, {"padding": ((1, 1), (2, 0))}),
    (conv, {"padding": [jnp.array(1), jnp.array([2, 0])]}, {"padding": ((1, 1), (2, 0))}),
    (conv, {"groups": np.array(1)}, {}),
    (conv_backward, {"output_mask": np.array([1, 0, 1], bool)}, {"output_mask": (1, 0, 1)}),
    (conv_backward, {"output_mask": jnp.array([1, 0, 1], bool)}, {"output_mask": (1, 0, 1)}),
    (avg_pool, {"divisor": np.array(4.0)}, {}),
    (avg_pool_backward, {"x_shape": np.array(X.shape)}, {}),
    (avg_pool_backward, {"x_shape": jnp.array(X.shape)}, {}),
    (adaptive_avg_pool, {"output_size": np.array([None, 3])}, {"output_size": (8, 3)}),
    (pad, {"pad_width": [jnp.array([1, 2]), np.array([1, 2])]}, {"pad_width": (1, 2)}),
    (conv, {"precision": ("bfloat16", lax.Precision.HIGH)}, {}),
    (conv_backward, {"output_mask": [1, 0, np.True_]}, {"output_mask": (True, False, True)}),
    (max_pool, {"window": np.int64(2)}, {"window": (2, 2), "stride": 2}),
    (max_pool, {"window": [3, 2]}, {"window": (3, 2), "stride": (3, 2)}),
    (max_pool, {"rounding": "CEIL"}, {"rounding": "ceil"}),
    (max_pool, {"layout": "NCHW"}, {"layout": "channels_first"}),
    (max_pool, {"layout": "NLC", "window": [2]}, {"window": (2,)}),
    (avg_pool, {"layout": "NDHWC", "window": [2, 2, 2]}, {"window": (2, 2, 2)}),
    (avg_pool, {"divisor": np.int32(4)}, {}),
    (conv_transpose, {"output_padding": np.array([1, 0])}, {"output_padding": (1, 0)}),
    (conv_transpose, {"output_padding": np.int8(1)}, {"output_padding": (1, 1)}),
    (
        conv_transpose,
        {"padding": "same", "stride": [2, 1]},
        {"padding": ((0, 1), (1, 1)), "stride": (2, 1)},
    ),
    (depthwise_conv, {"layout": "NHWC", "padding": "same", "w": W.tolist()}, {"padding": 1}),
    (separable_conv, {"activation": "ReLU"}, {"activation": jax.nn.relu}),
    (separable_conv, {"activation": "linear", "bias": [0, 0]}, {}),
    (adaptive_max_pool, {"output_size": np.array([3, 3]), "return_indices": 0}, {}),
    (adaptive_avg_pool, {"output_size": [None, np.int64(3)]}, {"output_size": (8, 3)}),
    (
        adaptive_avg_pool,
        {"layout": "NCHW"},
        {"layout": "channels_first", "output_size": (3, 3)},
    ),
    (max_unpool, {"indices": np.int64(X).tolist(), "output_size": [2, 2]}, {}),
    (im2col, {"window": np.array([2, 2]), "padding": "same"}, {"padding": ((0, 1), (0, 1))}),
    (col2im, {"output_size": np.array([9, 10]), "window": [2, 2]}, {}),
    (
        col2im,
        {"output_size": 9, "padding": [0, (1, 0)]},
        {"output_size": (9, 9), "padding": ((0, 0), (1, 0))},
    ),
    (pad, {"pad_width": np.int64(1), "value": np.array(0, "float32")}, {}),
    (pad, {"pad_width": (1,)}, {"pad_width": ((1, 1), (1, 1))}),
    (pad, {"pad_width": [1, -2]}, {"pad_width": ((1, -2), (1, -2))}),
    (pad, {"pad_width": [[1, 2]]}, {"pad_width": ((1, 2), (1, 2))}),
    (pad, {"pad_width": [[1], [2]]}, {"pad_width": ((1, 1), (2, 2))}),
    (
        pad_backward,
        {"pad_width": jnp.array([[1, 2], [0, -1]])},
        {"pad_width": ((1, 2), (0, -1))},
    ),
]


@pytest.mark.parametrize(("operator", "written", "clean"), SPELLINGS, ids=label)
def test_other_spellings_mean_the_same(operator, written, clean):
    assert_equal(operator(**written), operator(**clean))


@pytest.mark.parametrize(("operator", "written"), [row[:2] for row in SPELLINGS], ids=label)
def test_explain_takes_every_spelling(operator, written):
    steps = jg.explain(operator.func, **operator.keywords | written)
    assert steps and steps == jg.explain(partial(operator, **written))


def test_explain_takes_an_array_as_a_positional_option():
    assert jg.explain(jg.max_pool, X, np.array([3, 2])) == jg.explain(jg.max_pool, X, (3, 2))


def test_explain_traces_numpy_inputs_of_any_size():
    # NumPy's arrays have no `at`.
    def counted(x, counts):
        return jg.max_pool(x.at[0].set(0), 2), jg.pad(counts.at[0].add(1), 1)

    def pooled(x, window):
        return jg.max_pool(x.at[0].set(0), window)

    assert [step.dtype for step in jg.explain(counted, X, np.int32([2, 2]))] == ["float32", "int32"]
    assert [step.kernel for step in jg.explain(pooled, X, np.array([2, 2]))] == ["pool"]


def test_explain_shows_the_value_of_a_bad_option():
    with pytest.raises(ValueError, match=r"stride .* got array\(\[2, 0\]\)"):
        jg.explain(jg.conv, X, W, stride=np.array([2, 0]))


PRECISIONS = {
    "DEFAULT": [None, "default", "DEFAULT", "Fastest", "BFLOAT16", lax.DotAlgorithmPreset.DEFAULT],
    "HIGH": ["HIGH", "TensorFloat32", "bfloat16_3x", ("DEFAULT", "High"), lax.Precision.HIGH],
    "HIGHEST": [
        *("HIGHEST", "Highest", "FLOAT32", ["HIGHEST", None], "F32_F32_F32", "f32_f32_f32"),
        *(lax.DotAlgorithmPreset.BF16_BF16_F32, lax.DotAlgorithm("float32", "float32", "float32")),
    ],
}


@pytest.mark.parametrize(
    ("name", "written"), [(name, each) for name in PRECISIONS for each in PRECISIONS[name]], ids=str
)
def test_precision_takes_the_spellings_of_lax_in_any_letter_case(name, written):
    for operator in (conv, conv_transpose, conv_backward, depthwise_conv, separable_conv):
        program = str(jax.make_jaxpr(partial(operator, precision=written))())
        assert set(re.findall(r"precision=Precision\.(\w+)", program)) == {name}


@pytest.mark.parametrize(
    ("operator", "bad", "error", "shown"),
    [
        (conv, {"x": "image"}, TypeError, "'image'"),
        (conv, {"x": None}, TypeError, "None"),
        (conv, {"x": jax.random.key(0)}, TypeError, "key"),
        (conv, {"x": X[0, 0]}, ValueError, "(9, 4)"),
        (conv, {"x": X > 0, "w": W > 0}, TypeError, "bool"),
        (conv, {"w": W[0, 0]}, ValueError, "(4, 6)"),
        (conv, {"w": W[None, None]}, ValueError, "(1, 1, 3, 3, 4, 6)"),
        (conv, {"w": W[:, :, :3]}, ValueError, "(3, 3, 3, 6)"),
        (conv, {"w": W[:0]}, ValueError, "(0, 3, 4, 6)"),
        (conv, {"groups": 4, "w": W[:, :, :1]}, ValueError, "groups=4"),
        (conv, {"groups": 0}, ValueError, "got 0"),
        (conv, {"bias": np.ones(5)}, ValueError, "(5,)"),
        (conv, {"stride": (1, 0)}, ValueError, "(1, 0)"),
        (conv, {"stride": (1, 1, 1)}, ValueError, "(1, 1, 1)"),
        (conv, {"stride": 2.0}, TypeError, "2.0"),
        (conv, {"stride": True}, TypeError, "True"),
        (conv, {"stride": 2**41}, ValueError, str(2**41)),
        (conv, {"dilation": -1}, ValueError, "-1"),
        (conv, {"dilation": 2**40}, ValueError, str(2**40)),
        (conv, {"padding": "full"}, ValueError, "'full'"),
        (conv, {"padding": None}, TypeError, "None"),
        (conv, {"padding": [(1, 1)]}, ValueError, "[(1, 1)]"),
        (conv, {"padding": [(1, 2, 3), 0]}, ValueError, "(1, 2, 3)"),
        (conv, {"padding": -5}, ValueError, "-5"),
        (conv, {"layout": "HWCN"}, ValueError, "'HWCN'"),
        (conv, {"layout": "NDHWC"}, ValueError, "'NDHWC'"),
        (conv, {"precision": "best"}, ValueError, "'best'"),
        (conv, {"implementation": "cudnn"}, ValueError, "'cudnn'"),
        (
            conv,
            {"implementation": "native", "x": np.int32(X), "w": np.int32(W)},
            ValueError,
            "int32",
        ),
        (conv_backward, {"dy": DY[:, 1:]}, ValueError, "(2, 5, 7, 6)"),
        (conv_backward, {"output_mask": (True, True)}, ValueError, "(True, True)"),
        (conv_backward, {"output_mask": ("x", "w", "")}, TypeError, "'x'"),
        (max_pool, {"x": np.complex64(X)}, TypeError, "complex64"),
        (max_pool, {"window": 0}, ValueError, "got 0"),
        (max_pool, {"window": (1, 2, 2, 1)}, ValueError, "(1, 2, 2, 1)"),
        (max_pool, {"window": 2, "x": X[0, 0]}, ValueError, "(9, 4)"),
        (max_pool, {"window": 2**16}, ValueError, "65536"),
        (max_pool, {"layout": "NHWC", "x": X[0]}, ValueError, "one batch axis"),
        (max_pool, {"rounding": "up"}, ValueError, "'up'"),
        (max_pool, {"return_indices": "yes"}, TypeError, "'yes'"),
        (max_pool, {"implementation": "native", "x": np.int32(X)}, ValueError, "int32"),
        (avg_pool, {"divisor": 0}, ValueError, "got 0"),
        (avg_pool, {"divisor": np.nan}, ValueError, "nan"),
        (avg_pool, {"divisor": "4"}, TypeError, "'4'"),
        (avg_pool, {"count_include_pad": None}, TypeError, "None"),
        (partial(jg.max_pool_backward, x=X, window=2), {"dy": X}, ValueError, "(2, 4, 4, 4)"),
        (partial(jg.avg_pool_backward, dy=X, window=2), {"x_shape": 8}, TypeError, "got 8"),
        (partial(jg.avg_pool_backward, dy=X, window=2), {"x_shape": [2, -1, 4]}, ValueError, "-1"),
        (conv_backward, {"output_padding": 1}, ValueError, "transposed=True"),
        (conv_backward, {"transposed": "yes"}, TypeError, "'yes'"),
        (conv_backward, {"dy": DY, "x": DY, "transposed": True}, ValueError, "(2, 8, 9, 4)"),
        (conv_transpose, {"w": W.mT}, ValueError, "(*window, C_out/groups, C_in)"),
        (conv_transpose, {"groups": 4}, ValueError, "groups=4"),
        (conv_transpose, {"bias": np.ones(6)}, ValueError, "(4,)"),
        (conv_transpose, {"output_padding": -1}, ValueError, "-1"),
        (conv_transpose, {"output_padding": (0, 1), "padding": "same"}, ValueError, "(0, 1)"),
        (conv_transpose, {"padding": 5}, ValueError, "(-2, -1)"),
        (conv_transpose, {"stride": 2**40}, ValueError, str(2**40)),
        (depthwise_conv, {"w": W[:, :, :1]}, ValueError, "(3, 3, 1, 6)"),
        (depthwise_conv, {"bias": np.ones(4)}, ValueError, "(24,)"),
        (separable_conv, {"depthwise": W.mT}, ValueError, "(3, 3, 6, 4)"),
        (separable_conv, {"pointwise": POINTWISE[0, 0]}, ValueError, "(1, 1, 24, filters)"),
        (separable_conv, {"activation": "rleu"}, ValueError, "'rleu'"),
        (separable_conv, {"activation": 1}, TypeError, "got 1"),
        (separable_conv, {"activation": "relu", "x": np.complex64(X)}, TypeError, "complex64"),
        (adaptive_max_pool, {"output_size": -1}, ValueError, "-1"),
        (adaptive_avg_pool, {"output_size": None}, TypeError, "None"),
        (adaptive_avg_pool, {"output_size": X.shape}, ValueError, "(2, 8, 9, 4)"),
        (adaptive_avg_pool, {"layout": "NHWC", "x": X[0]}, ValueError, "one batch axis"),
        (max_unpool, {"indices": X}, TypeError, "float32"),
        (max_unpool, {"indices": np.int32(X[0])}, ValueError, "(8, 9, 4)"),
        (max_unpool, {"output_size": (2**16, 2**15)}, ValueError, "65536"),
        (max_unpool, {"y": X > 0}, TypeError, "bool"),
        (im2col, {"window": (2, 0)}, ValueError, "(2, 0)"),
        (im2col, {"stride": None}, TypeError, "None"),
        (col2im, {"cols": X[..., :3]}, ValueError, "(2, 8, 9, 4)"),
        (col2im, {"output_size": (9, 9)}, ValueError, "(2, 8, 8, 4)"),
        (col2im, {"output_size": (9, 10), "window": (2,)}, ValueError, "(9, 10)"),
        (pad, {"pad_width": (1, 2, 3, 4)}, ValueError, "(1, 2, 3, 4)"),
        (pad, {"pad_width": [(1, 1)] * 3}, ValueError, "2 axes"),
        (pad, {"pad_width": [1, (2, 3)]}, ValueError, "[1, (2, 3)]"),
        (pad, {"pad_width": 1.5}, TypeError, "1.5"),
        (pad, {"pad_width": -3}, ValueError, "(9, 4)"),
        (pad, {"value": (0, 1)}, ValueError, "(2,)"),
        (pad, {"value": "edge"}, TypeError, "'edge'"),
        (pad, {"value": -1, "x": np.uint8([1])}, ValueError, "uint8"),
        (pad_backward, {"pad_width": 3}, ValueError, "(9, 4)"),
    ],
    ids=label,
)
def test_bad_arguments_raise_while_tracing(operator, bad, error, shown):
    with pytest.raises(error, match=rf"\b{next(iter(bad))}\b") as caught:
        jax.eval_shape(lambda: operator(**bad))
    assert shown in str(caught.value)


def test_a_traced_size_is_refused():
    with pytest.raises(TypeError, match="stride takes integers that are known while tracing"):
        jax.jit(lambda stride: conv(stride=stride))(2)


def test_indices_that_would_overflow_are_refused():
    x = jax.ShapeDtypeStruct((1, 2**16, 2**15, 1), np.float32)
    with pytest.raises(ValueError, match="return_indices"):
        jax.eval_shape(partial(jg.max_pool, window=2, return_indices=True), x)
    with pytest.raises(ValueError, match="indices are int32"):
        jax.eval_shape(partial(jg.adaptive_max_pool, output_size=2), x)
