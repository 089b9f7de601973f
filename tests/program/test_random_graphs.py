"""Random graphs and their first and second derivatives, fused, against stock JAX in float64.

`--cases` and `--seed` choose them; `make test-programs` draws 5,000.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.fusion import conv, errors, fresh, in_float64, run_fused

# Few, so that the reference can run one cached operation at a time.
SHAPES = [(2, 6, 6, 8), (3, 5, 5, 12)]
PARTS = 4

UNARY = [
    *(jnp.negative, jnp.abs, jnp.square, jnp.tanh, jnp.sin, lax.erf, lax.erfc, lax.stop_gradient),
    *(jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu, jax.nn.sigmoid, jax.nn.silu, jax.nn.gelu),
    *(jax.nn.hard_swish, jax.nn.elu, jax.nn.softplus),
    lambda x: jax.nn.gelu(x, approximate=False),
    lambda x: jnp.exp(-jnp.abs(x)),
    lambda x: jnp.log(1 + x * x),
    lambda x: lax.rsqrt(x * x + 0.5),
    lambda x: jnp.sqrt(x * x + 2),
    lambda x: (1 + x * x) ** -3,
    lambda x: jnp.maximum(x, 0),
    lambda x: jnp.clip(x, -1, 0.5),
    lambda x: lax.clamp(x.dtype.type(-0.5), x, x.dtype.type(1)),
    lambda x: x * (x > 0.25),
    jax.checkpoint(lambda x: x * jnp.tanh(x)),
    lax.optimization_barrier,
]
BINARY = [
    *(jnp.add, jnp.add, jnp.subtract, jnp.multiply, jnp.multiply, jnp.maximum, jnp.minimum),
    lambda x, y: x / (1 + y * y),
    lambda x, y: jnp.where(x >= y, x, 0.5 * y),
    lambda x, y: jnp.where((x < 1) & ~(y == 0) | (x != y), x, y * y),
]


def some_axes(rng, rank):
    return tuple(axis for axis in range(rank) if rng.random() < 0.5)


def draw_step(rng, shape, count):
    """A function of the `count` values so far and the weights."""
    i, j = (int(count - 1 - min(rng.geometric(0.5) - 1, count - 1)) for _ in range(2))
    kind = rng.choice(
        ["unary", "binary", "sum", "group", "turn", "twins", "conv", "dense"],
        p=[0.28, 0.28, 0.2, 0.06, 0.06, 0.04, 0.05, 0.03],
    )
    unary, binary = UNARY[rng.integers(len(UNARY))], BINARY[rng.integers(len(BINARY))]
    axes, order = some_axes(rng, 4), rng.permutation(4)

    def whole(x):
        return jnp.broadcast_to(x, shape)

    def grouped(values, w):
        x = whole(values[i]).reshape(*shape[:3], 2, -1)
        return binary(x, x.sum((1, 2, 4), keepdims=True) / 64).reshape(shape)

    def turned(values, w):
        x, y = (whole(values[k]).transpose(order) for k in (i, j))
        return binary(x, unary(y).sum(axes, keepdims=True) / 8).transpose(np.argsort(order))

    def twins(values, w):
        """One chain twice, under two shapes, with a reader that is not a loop."""
        x, y = (
            jnp.flip(unary(whole(values[k]).reshape(own)), 0).reshape(shape)
            for k, own in [(i, (-1, shape[3])), (j, (shape[3], -1))]
        )
        return binary(x, y)

    def summed(values, w):
        total = values[i].sum(axes, keepdims=True)
        return total * 2.0 ** -(values[i].size // total.size - 1).bit_length()

    return {
        "unary": lambda values, w: unary(values[i]),
        "binary": lambda values, w: binary(values[i], values[j]),
        "sum": summed,
        "group": grouped,
        "turn": turned,
        "twins": twins,
        "conv": lambda values, w: conv(whole(values[i]), w),
        "dense": lambda values, w: whole(values[i]) @ w[0, 0],
    }[kind]


def draw_graph(rng):
    shape = SHAPES[rng.integers(len(SHAPES))]
    small = [1 if rng.random() < 0.5 else size for size in shape]
    steps = [draw_step(rng, shape, 4 + k) for k in range(rng.integers(3, 9))]
    # Quarters, so that there are ties, and values right on the kinks.
    x, y, b, w = (
        np.float32(rng.integers(-8, 9, own) / 4)
        for own in (shape, shape, small, (3, 3, shape[3], shape[3]))
    )
    x[0, :3] = 0
    if rng.random() < 0.1:
        y[1, 2, 3, 1] = rng.choice([np.nan, np.inf, -np.inf])
    signs = rng.integers(-2, 3, shape)

    def loss(x, y, b, w):
        values = [y, x, b, conv(x, w / 8) + b]
        for step in steps:
            values.append(step(values, w / 8))
        result = values[-1] * values[3] + values[-2]
        return (result * signs.astype(x.dtype)).sum(), result

    def derivatives(*arrays):
        first = jax.grad(loss, (0, 1, 2, 3), has_aux=True)
        directions = tuple(jnp.cos(array) for array in (arrays[0], arrays[0], *arrays[2:]))
        (gradients, result), (second, _) = jax.jvp(first, arrays, directions)
        return result, gradients, second

    return derivatives, (x, y, b, w)


def step_by_step(function, *arrays):
    """Stock JAX's primitives one at a time, which seldom has to compile."""
    closed = jax.make_jaxpr(function)(*arrays)
    with jax.disable_jit():
        return jax.extend.core.jaxpr_as_fun(closed)(*arrays)


@pytest.mark.parametrize("part", range(PARTS))
def test_random_graphs(part, request):
    cases, seed = (request.config.getoption(name) for name in ("cases", "seed"))
    fused = 0
    for case in range(part, 2 * cases, PARTS):
        function, arrays = draw_graph(np.random.default_rng([seed, case]))
        got, runs = run_fused(function, *arrays)
        want = in_float64(partial(step_by_step, function), *arrays)
        ours, allowed = errors(got, want), 2e-5
        if (ours > allowed).any():
            # Cancellation, or a tie that float32 breaks, which stock JAX must then share.
            allowed = np.maximum(allowed, 4 * errors(fresh(function)(*arrays), want))
        assert (ours <= allowed).all(), f"case {case}: {ours} for {allowed}"
        fused += "fused_loop" in runs
        request.node.user_properties.append(("case", 1))
    assert fused > 0.8 * 2 * cases / PARTS
