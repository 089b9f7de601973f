"""Programs that rely on what `jit` does with masks, equal values, half types and random numbers.

Their large arrays get loops whatever the gain, and their small ones stay with XLA.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support.compare import assert_close, assert_equal, assert_same_bits
from support.fusion import conv, errors, fresh, normal, run_enabled, run_fused
from support.graphs import saving_maxima
from support.interpreter import in_float64

import jax_gradops as jg
from jax_gradops._program.schedule.regions import LEAST_ELEMENTS

SHAPE = (4, 16, 16, 32)
X, W, B, T = normal(SHAPE, (1, 1, 32, 32), (32,), SHAPE)
W /= 4
run_all_fused = partial(run_fused, least_elements=LEAST_ELEMENTS, weigh=lambda plans: 1)
LABELS = np.where(T > 1, np.nan, T)


def layer(x, w, b):
    return conv(x, w) + b


def known(t):
    return ~jnp.isnan(t)


def in_one_step(function, *arrays):
    return lax.map(lambda own: function(*own), [a[None] for a in arrays])[0]


def as_float(mask):
    return mask.astype("float32")


def cross_entropy(y, t):
    logits = jnp.where(jnp.arange(32) < 30, y, -jnp.inf)
    labels = jax.nn.one_hot(jnp.isnan(t).sum(-1), 32)
    return optax.softmax_cross_entropy(logits, labels).mean()


def entropy(y, t):
    p = jax.nn.relu(y)
    return (p * jnp.log(p) * (p > 0)).sum()


def none_known(y, t):
    mask = t[..., :1] > 100
    return (jnp.tanh(y) * mask).sum() / mask.sum()


def behind_mask(product):
    return lambda y, t: jnp.tanh(product(jnp.tanh(y) - t, as_float(known(t)))).sum()


def noted(d, mask):
    jax.debug.callback(lambda _: None, mask[0, 0, 0, 0])
    return d * mask


def unrolled(d, mask):
    return lax.scan(
        lambda total, d: (total + d * mask, None), 0 * mask, jnp.stack([d, d]), unroll=True
    )[0]


def on_a_mesh(y, t):
    mesh = jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(
        lambda y, t: lax.psum(jnp.tanh((y - t) * known(t)).sum(), "a"),
        mesh=mesh,
        in_specs=jax.P("a"),
        out_specs=jax.P(),
    )(y, t)


# For each, whether stock JAX has a finite loss and finite gradients.
MASKED = {
    "missing labels": (lambda y, t: (((y - t) * known(t)) ** 2).mean(), True, True),
    "after the loss": (lambda y, t: ((y - t) ** 2 * known(t)).sum(), True, True),
    "depths": (lambda y, t: (abs(y - jnp.log(t)) * (t > 0)).mean(), True, None),
    "entropy": (entropy, True, None),
    "root": (lambda y, t: jnp.sqrt(y * (y > 0)).sum(), True, True),
    "one-hot labels": (cross_entropy, True, True),
    "nothing known": (none_known, False, True),
    "weights of nothing": (
        lambda y, t: (jnp.tanh(y) * ((t > 9) / (t > 9).sum())).sum(),
        True,
        True,
    ),
    "a dot product": (lambda y, t: jnp.vdot(jnp.tanh(y) - t, as_float(y + t < 9)), True, None),
    "stop_gradient": (
        lambda y, t: (jnp.tanh(y - t) * lax.stop_gradient(as_float(known(t)))).sum(),
        True,
        None,
    ),
    "transposed": (lambda y, t: ((jnp.tanh(y) - t).T * known(t).T).sum(), True, True),
    "a scan of one step": (
        lambda y, t: in_one_step(lambda d, m: jnp.tanh(d * m), y - t, as_float(known(t))).sum(),
        True,
        None,
    ),
    "a known branch": (
        lambda y, t: lax.cond(
            True, lambda d, m: jnp.tanh(d * m), jnp.add, y - t, as_float(known(t))
        ).sum(),
        True,
        None,
    ),
    "a checkpoint": (
        lambda y, t: jax.checkpoint(lambda d, m: jnp.tanh(d * m))(y - t, as_float(known(t))).sum(),
        True,
        None,
    ),
    "a call with an effect": (behind_mask(jax.jit(noted)), True, None),
    "an unrolled scan": (behind_mask(unrolled), True, None),
    "a shard_map": (on_a_mesh, True, True),
    "joined and sliced": (
        behind_mask(lambda d, m: d * jnp.concatenate([m, m])[: len(m)]),
        True,
        None,
    ),
    "no-ops": (behind_mask(lambda d, m: d * jnp.pad(jnp.where(True, m**1.0, 1), 0)), True, None),
    "broadcast": (
        lambda y, t: jnp.tanh((y - t) * known(t).all(-1, keepdims=True)).sum(),
        False,
        False,
    ),
    "one less a mask": (
        lambda y, t: jnp.tanh((y - t) * (1 - as_float(~known(t)))).sum(),
        False,
        False,
    ),
}


@pytest.mark.parametrize("name", MASKED)
def test_nan_and_inf_behind_a_mask(name):
    loss, *expected = MASKED[name]

    def program(x, w, b, t):
        of_bias = lambda b: loss(layer(x, w, b), t)  # noqa: E731
        return of_bias(b), jax.grad(of_bias)(b)

    got, runs = run_all_fused(program, X, W, B, LABELS)
    want = fresh(program)(X, W, B, LABELS)
    assert "fused_loop" in runs
    for own, is_finite in zip(want, expected, strict=True):
        assert is_finite in (None, np.isfinite(own).all())
    assert errors(got, want).max() < 1e-4


@pytest.mark.parametrize(
    "function",
    [
        lambda y: jnp.log(jnp.exp(y)),
        lambda y: jnp.exp(y) / jnp.exp(y + 1),
        lambda y: jnp.exp(y) * jnp.exp(1 - y),
        lambda y: jnp.tanh(jnp.sqrt((y * 1e20) ** 2) * 1e-20) + jnp.sqrt(jnp.square(y * 1e20)),
        jax.grad(lambda y: jnp.log(jnp.exp(y)).sum()),
    ],
    ids=["log of exp", "quotient", "product", "root of square", "gradient"],
)
def test_what_xla_cancels_overflows_no_sooner(function):
    def program(x, w):
        return function(conv(x, w) + 200)

    assert errors(run_all_fused(program, X, W)[0], fresh(program)(X, W)) < 1e-4


def scaled(b, y):
    return (y + b) / 0.7


def peaks(b, y):
    return scaled(b, y).max((1, 2))


def recomputing(place):
    """`peaks`, with a rule that saves the maxima and finds them again in a body of its own."""

    def backward(saved, g):
        def spread(y, peak, g):
            return (g * (scaled(saved[0], y) == peak)).sum((0, 1)) / 0.7

        return place(spread, *saved[1:], g).sum(0), None

    function = jax.custom_vjp(peaks)
    function.defvjp(lambda b, y: (peaks(b, y), (b, y, peaks(b, y))), backward)
    return function


def in_a_branch(function, *arrays):
    return lax.cond(arrays[0].sum() < np.inf, jax.vmap(function), lambda *a: a[-1], *arrays)


def in_a_while_loop(function, *arrays):
    step = lambda state: (state[0] + 1, jax.vmap(function)(*arrays))  # noqa: E731
    return lax.while_loop(lambda state: state[0] < 1, step, (0, arrays[-1]))[1]


def in_a_solve(function, *arrays):
    solve = lambda _, g: jax.vmap(function)(*arrays[:-1], g)  # noqa: E731
    return lax.custom_linear_solve(lambda g: g, arrays[-1], solve)


RECOMPUTED = {
    "checkpoint": jax.checkpoint(peaks, policy=saving_maxima),
    "map": recomputing(lambda function, *arrays: lax.map(lambda a: function(*a), arrays)),
    "cond": recomputing(in_a_branch),
    "while": recomputing(in_a_while_loop),
    "a body that is not rewritten": recomputing(in_a_solve),
}


@pytest.mark.parametrize("run", [run_enabled, run_all_fused], ids=["weighed", "all"])
@pytest.mark.parametrize("name", RECOMPUTED)
def test_a_recomputed_maximum_keeps_its_gradient(name, run):
    gradient = jax.grad(lambda b, x, w: RECOMPUTED[name](b, conv(x, w)).sum())
    assert_close(run(gradient, B, X, W)[0], np.full(32, 4 / 0.7), 1e-6, "float32")


def centred(y):
    return jnp.tanh((y - y.mean(-1, keepdims=True)) * 1.1)


# Each makes one expression twice.
TWINS = {
    "large and small": lambda y: (jnp.tanh(y).max((1, 2)), jnp.tanh(y.max((1, 2)))),
    "a pool": lambda y: (jg.max_pool(jnp.exp(y), 8), jnp.exp(jg.max_pool(y, 8))),
    "a slice": lambda y: (jax.nn.gelu(y)[1, 2], jax.nn.gelu(y[1, 2])),
    "a gather": lambda y: (
        jnp.tanh(y * 0.3 + 1)[0, 0, jnp.arange(3)],
        jnp.tanh(y[0, 0, jnp.arange(3)] * 0.3 + 1),
    ),
    "a minimum": lambda y: (jnp.tanh(y).min(), jnp.tanh(-(-y).max())),
    "widened": lambda y: [
        jnp.tanh(own.astype("bfloat16")).astype("float32")[0, 0] for own in (y, y[:1, :1])
    ],
    "row by row": lambda y: (centred(y), lax.map(centred, y)),
    "a carry": lambda y: (
        jnp.tanh(y).max(0)[0],
        jnp.tanh(lax.scan(lambda c, a: (jnp.maximum(c, a[0]), None), y[0, 0], y)[0]),
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_one_expression_has_one_value(name):
    def program(x, w, b):
        return TWINS[name](layer(x, w, b))

    assert_same_bits(*run_all_fused(program, X, W, B)[0])


def test_a_small_twin_gets_a_loop_so_that_the_large_one_may():
    def program(x, w):
        y = conv(x, w)
        return jnp.tanh(y) == jnp.tanh(y.max((1, 2), keepdims=True))

    found, runs = run_all_fused(program, X, W)
    assert (found.sum(), runs["fused_loop"]) == (4 * 32, 3)


def test_levels_that_the_data_makes_equal_stay_equal():
    def program(x, w):
        levels = jnp.round(255 * jax.nn.sigmoid(conv(x, w))) / 255
        return (levels[..., None] == jnp.arange(256.0) / 255).sum(-1)

    assert (run_all_fused(program, X[:1], W)[0] == 1).all()


def test_a_tie_between_a_large_and_a_small_array_stays_a_tie():
    def program(x, w, b):
        large, small = jnp.tanh(conv(0 * x, w) + b), jnp.tanh(b)
        return jnp.where(large >= small, large, -0.5 * small), large == small

    assert run_all_fused(program, X, W, B)[0][1].all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2), 3], ids=str)
def test_layers_and_sums_in_a_checkpoint_give_the_saved_maximum(axes, dtype):
    def block(x, w, b):
        y = jnp.tanh(jg.avg_pool(layer(x, w, b), 3, stride=1) * b)
        y = y @ w[1, 1] - (y * y).mean(axes, keepdims=True)
        return y.max((1, 2))

    def gradient(x, w, b):
        loss = lambda c: jax.checkpoint(lambda c: block(x, w + c, b), policy=saving_maxima)(c).sum()  # noqa: E731
        return jax.grad(loss)(jnp.zeros((), dtype))

    x, w, b = normal((4, 19, 19, 48), (3, 3, 48, 48), (48,), dtype=jnp.dtype(dtype))
    got, runs = run_all_fused(gradient, x, w / 16, b)
    assert np.isfinite(got) and runs["fused_loop"] >= 4


def test_a_layer_that_runs_again_image_by_image_gives_the_same_bits():
    def program(x, w):
        return conv(x, w), lax.map(lambda image: conv(image[None], w)[0], x)

    got, runs = run_enabled(program, *normal((16, 8, 8, 64), (3, 3, 64, 64)))
    assert runs["conv_forward"] == 17
    assert_same_bits(*got)


HALVES = [a.astype(jnp.bfloat16) for a in (X, W, B)]
WIDENED = {
    "in a loop": lambda x, w, b: 1 - jnp.tanh(2 * conv(x, w)).astype("float32") ** 2,
    "from XLA": lambda x, w, b: 1 - jnp.cos(conv(x, w) / 64).astype("float32"),
    "a bias": lambda x, w, b: jnp.exp(layer(x, w / 64, 0 * b + 8).astype("float32")) - np.e**8,
    "a convolution": lambda x, w, b: conv(x, w).astype("float32"),
    "a product": lambda x, w, b: (jg.max_pool(x, (1, 2)) @ w[0, 0]).astype("float32"),
}


@pytest.mark.parametrize("name", WIDENED)
def test_a_bfloat16_value_that_is_widened_at_once_is_not_rounded(name):
    # Small integers, so that the layer is exact where it is not the subject.
    arrays = (
        HALVES if name in ("a convolution", "a product") else [np.round(2 * a) / 2 for a in HALVES]
    )
    got, runs = run_all_fused(WIDENED[name], *arrays)
    assert runs
    want = in_float64(WIDENED[name], *arrays)
    # To round first would be off by a hundred times this.
    assert np.median(abs(got - want)) <= 1e-5 * np.median(abs(want)) + 1e-7


def beside_a_layer(function):
    return lambda *arrays: (conv(X[:1], W), function(*arrays))


def embedding_gradient(table):
    rows = jnp.zeros((1, 1, 1011), int)
    return jax.grad(lambda t: conv(t[rows], jnp.eye(8, dtype=t.dtype)[None, None]).sum())(table)[0]


def pool_gradient(x):
    pool = partial(lax.reduce_window, window_dimensions=(4096,), window_strides=(1,))
    return jax.grad(lambda x: pool(x, -np.inf, lax.max, padding="SAME").sum())(x[:3000, 0]).max()


ONES = jnp.ones((4096, 8))
SUMS = {
    "an embedding": (embedding_gradient, 1011),
    "segments": (lambda x: jax.ops.segment_sum(x, jnp.arange(4096) % 2 * 0, 2)[0], 4096),
    "subtracted": (lambda x: x[:1].at[jnp.zeros(4096, int)].subtract(x), -4095),
    "cumulative": (lambda x: lax.cumsum(x.ravel()[:4001] * 1.0078125)[-1], 4001 * 1.0078125),
    "a cumulative window": (
        lambda x: lax.reduce_window(x, 0.0, lax.add, (4096, 1), (1, 1), [(4095, 0), (0, 0)])[-1],
        4096,
    ),
    "a dilated base": (
        lambda x: lax.reduce_window(x, 0.0, lax.add, (8191, 1), (1, 1), "VALID", (2, 1)),
        4096,
    ),
    "a pool's gradient": (pool_gradient, 2048),
    "ties": (lambda x: jax.grad(jnp.max)(jnp.tile(x, (4, 1))), 2**-17),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", SUMS)
def test_every_sum_of_a_half_type_is_rounded_once(name, dtype):
    function, total = SUMS[name]
    _, got = run_enabled(beside_a_layer(function), ONES.astype(dtype))[0]
    assert_equal(got, np.full(got.shape, total), jnp.dtype(dtype))


@pytest.mark.parametrize("on_mesh", [False, True])
@pytest.mark.parametrize("mode", ["clip", "drop"])
@pytest.mark.parametrize("method", ["add", "subtract"])
def test_a_few_rows_added_to_a_large_half_table_need_no_wide_copy(method, mode, on_mesh):
    def update(table, rows):
        changed = getattr(table.at[rows], method)(1, mode=mode, wrap_negative_indices=False)
        return changed, lax.reduce_sum(changed[3:], [1])

    if on_mesh:
        mesh = jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))
        update = jax.shard_map(update, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))
    table, rows = (
        np.full((50_000, 8), 3, "float16"),
        np.int32([[7, 7, 9, -1, 60_000, 49_999]] * 1500),
    )
    want = update(jnp.float32(table), rows)[0].astype("float16")
    with jg.enabled():
        compiled = fresh(beside_a_layer(update)).lower(table, rows).compile()
    assert_equal(compiled(table, rows)[1][0], want)
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * table.size


@pytest.mark.parametrize(
    "draw",
    [
        partial(jax.random.uniform, minval=0.1, maxval=0.8),
        partial(jax.random.truncated_normal, lower=-1, upper=2),
        *(jax.random.normal, jax.random.gumbel, jax.random.laplace, jax.random.exponential),
    ],
)
def test_random_numbers_have_the_same_bits(draw):
    def program(x, w, key):
        noise = draw(key, shape=SHAPE)
        return noise, jnp.tanh(conv(x, w) + noise).sum((0, 1, 2))

    got, runs = run_all_fused(program, X, W, jax.random.key(0))
    assert "fused_loop" in runs
    assert_same_bits(got[0], fresh(program)(X, W, jax.random.key(0))[0])
