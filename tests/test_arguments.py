"""Arguments as people write them, and errors that name the argument and its value."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import arrays, assert_equal

import jax_gradops as jg

X, W, DY = arrays((2, 8, 9, 4), (3, 3, 4, 6), (2, 6, 7, 6))
conv = partial(jg.conv, x=X, w=W)
conv_backward = partial(jg.conv_backward, dy=DY, x=X, w=W)
max_pool = partial(jg.max_pool, x=X, window=2)
avg_pool = partial(jg.avg_pool, x=X, window=2)


def label(value):
    return value.func.__name__ if isinstance(value, partial) else " ".join(str(value).split())[:40]


@pytest.mark.parametrize(
    ("operator", "written", "clean"),
    [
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
        (conv, {"precision": ("bfloat16", lax.Precision.HIGH)}, {}),
        (conv_backward, {"output_mask": [1, 0, np.True_]}, {"output_mask": (True, False, True)}),
        (max_pool, {"window": np.int64(2)}, {"window": (2, 2), "stride": 2}),
        (max_pool, {"window": [3, 2]}, {"window": (3, 2), "stride": (3, 2)}),
        (max_pool, {"rounding": "CEIL"}, {"rounding": "ceil"}),
        (max_pool, {"layout": "NCHW"}, {"layout": "channels_first"}),
        (max_pool, {"layout": "NLC", "window": [2]}, {"window": (2,)}),
        (avg_pool, {"layout": "NDHWC", "window": [2, 2, 2]}, {"window": (2, 2, 2)}),
        (avg_pool, {"divisor": np.int32(4)}, {}),
    ],
    ids=label,
)
def test_other_spellings_mean_the_same(operator, written, clean):
    assert_equal(operator(**written), operator(**clean))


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
        (conv, {"implementation": "native", "x": np.complex64(X)}, ValueError, "complex64"),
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
