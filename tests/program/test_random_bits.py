"""Random numbers from a loop have stock JAX's bits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from support.fusion import conv, fresh, normal, run_enabled

SHAPE = (3, 21, 25)
SAMPLERS = [
    partial(random.bernoulli, p=0.9, shape=SHAPE),
    partial(random.bernoulli, p=np.linspace(0, 1, 25, dtype="float32"), shape=SHAPE),
    partial(random.uniform, shape=SHAPE),
    partial(random.uniform, shape=SHAPE, minval=0.1, maxval=1.1),
    partial(random.uniform, shape=SHAPE, dtype=jnp.bfloat16),
    partial(random.uniform, shape=SHAPE, dtype=jnp.float16),
    partial(random.normal, shape=SHAPE),
    partial(random.truncated_normal, lower=-2, upper=2, shape=SHAPE),
    partial(random.gumbel, shape=SHAPE),
    partial(random.bits, shape=SHAPE),
]


def check(samplers, key):
    def program(key, x, w):
        return conv(x, w), [sample(key) for sample in samplers]

    arrays = key, *normal((1, 4, 4, 2), (1, 1, 2, 2))
    (_, got), runs = run_enabled(program, *arrays)
    for place, (a, b) in enumerate(zip(got, fresh(program)(*arrays)[1], strict=True)):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), place
    return runs.get("fused_loop", 0)


def test_the_samplers():
    apart = [lambda key, i=i: SAMPLERS[i](random.fold_in(key, i)) for i in range(len(SAMPLERS))]
    assert check(apart, random.key(2**31 + 5)) == len(SAMPLERS)


def test_mapped_keys_and_old_style_keys():
    few = [
        SAMPLERS[0],
        SAMPLERS[6],
        partial(random.bernoulli, shape=(700,)),
        partial(random.uniform, shape=(3,)),
    ]
    for sample, count in zip(few, (2, 2, 2, 400), strict=True):
        assert check([jax.vmap(jax.vmap(sample))], random.split(random.PRNGKey(1), (count, 3))) == 1


@pytest.mark.parametrize("kind", ["rbg", "not partitionable"])
def test_other_generators_stay_with_xla(kind):
    with jax.threefry_partitionable(kind == "rbg"):
        assert check(SAMPLERS[:1], random.key(0, impl="rbg" if kind == "rbg" else None)) == 0
