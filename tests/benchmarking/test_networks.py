"""Whole networks' gradients against float64: small ones, and with --long the benchmark's own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from support.fusion import fusing_at_any_size, stock_in_float64
from support.runs import calls_per_pass, run_counting

import jax_gradops as jg
from benchmarking.networks import SHORT_TIERS, shortened
from benchmarks.steps.training import NETWORKS, Task

BATCHES, LONG_BATCHES = 5, 15
# Cut down, these no longer shrink an image before their last layer, which has 1,280 channels.
SHORT_SIZES = {"mobilenetv2": 48, "efficientnet_b0": 48}
# Activations are about 1, so float32's errors stay far below this.
NEAR = 1e-3


def nudge_for_pools(x):
    """It differs by at least NEAR between any two cells of a 3x3 window."""
    rows, columns = np.indices(x.shape[1:3])
    return NEAR * (3 * rows + columns)[..., None]


KINKS = {"relu": lambda x: NEAR, "relu6": lambda x: NEAR, "max_pool": nudge_for_pools}


def without_near_ties(function, near_ties, *inputs):
    """Calls `function`, in which no gradient passes a ReLU or a pool at one of `near_ties`.

    Rounding decides those either way, and a single one outweighs all other errors. Given None,
    this finds them, which takes float64. Returns the result, and a mask for each such call.
    """
    masks = []

    def gated(kink, nudge, x, *options, **named):
        y = kink(x, *options, **named)
        if near_ties is None:
            above, below = (kink(x + n * nudge(x), *options, **named) for n in (1, -1))
            masks.append(abs(above + below - 2 * y) > 1e-6 * NEAR)
        else:
            masks.append(near_ties[len(masks)])
        return jnp.where(masks[-1], jax.lax.stop_gradient(y), y)

    with pytest.MonkeyPatch.context() as patch:
        for name, nudge in KINKS.items():
            patch.setattr(nn, name, partial(gated, getattr(nn, name), nudge))
        return function(*inputs), masks


def distance(got, want):
    got, want = (np.concatenate([*map(np.ravel, jax.tree.leaves(t))]) for t in (got, want))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def one_ulp_away(rng, weights):
    return np.nextafter(weights, np.float32(rng.choice([-np.inf, np.inf], weights.shape)))


def with_planted_fault(gradients):
    """The largest of them is off by a thousandth."""
    largest = max(jax.tree.leaves(gradients), key=np.linalg.norm)
    return jax.tree.map(lambda a: 1.001 * a if a is largest else a, gradients)


@pytest.mark.parametrize("name", SHORT_TIERS)
def test_each_batchs_gradients_are_within_twice_the_noise_floor(name, request):
    """The floor is stock JAX's error when each weight moves by one unit in the last place."""
    is_long = request.config.getoption("long")
    network = NETWORKS[name] if is_long else shortened(name)
    task = Task(network, batch=4, size=96 if is_long else SHORT_SIZES.get(name, 96))
    model = task.in_flax()

    def loss(params, statistics, images, near_ties=None):
        (logits, _), masks = without_near_ties(model.apply, near_ties, params, statistics, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, task.labels).mean(), masks

    # Unoptimised, XLA's convolutions would take longer to run than optimising them does.
    optimised = {"xla_backend_optimization_level": 2}
    gradient = jax.jit(jax.grad(loss, has_aux=True), compiler_options=optimised)
    for seed in range(LONG_BATCHES if is_long else BATCHES):
        rng = np.random.default_rng(seed)
        images = rng.standard_normal(task.images.shape, np.float32)
        images[:, :10] = 0
        want, near_ties = stock_in_float64(gradient, model.params, model.statistics, images)
        assert all(mask.mean() < 0.1 for mask in near_ties)
        batch = model.statistics, images, near_ties
        # The narrowest of the cut-down networks would gain nothing from loops.
        with jg.enabled() if is_long else fusing_at_any_size():
            (ours, _), runs = run_counting(gradient, model.params, *batch)
        assert {"fused_loop", "conv_weight_grad"} <= set(calls_per_pass(runs))
        moved = jax.tree.map(partial(one_ulp_away, rng), model.params)
        floor = distance(gradient(moved, *batch)[0], want)
        error = distance(ours, want)
        print(f"{name}, batch {seed}: ours {error:.1e}, the floor {floor:.1e}")
        assert error <= 2 * floor < distance(with_planted_fault(ours), want)
