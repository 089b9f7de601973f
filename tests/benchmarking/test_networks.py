"""Whole networks' gradients against float64: small ones, and with --long the benchmark's own."""

import jax
import numpy as np
import optax
import pytest
from support.fusion import fresh, in_float64
from support.runs import calls_per_pass, run_counting

import jax_gradops as jg
from benchmarking.networks import shortened
from benchmarks.steps.training import NETWORKS, Task

# A single ReLU that rounding flips can outweigh all other errors, on either side. Whole
# networks flip one in about every other batch, so their median needs more.
BATCHES, LONG_BATCHES = 5, 15


def distance(got, want):
    got, want = (np.concatenate([*map(np.ravel, jax.tree.leaves(t))]) for t in (got, want))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_are_at_most_twice_as_far_off_as_in_stock_jax(name, request):
    is_long = request.config.getoption("long")
    network = NETWORKS[name] if is_long else shortened(name)
    task = Task(network, batch=4, size=96)
    model = task.in_flax()

    def loss(params, statistics, images):
        logits, _ = model.apply(params, statistics, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, task.labels).mean()

    gradient, errors = fresh(jax.grad(loss)), []
    for seed in range(LONG_BATCHES if is_long else BATCHES):
        images = np.random.default_rng(seed).standard_normal(task.images.shape, np.float32)
        images[:, :10] = 0
        inputs = model.params, model.statistics, images
        with jg.enabled():
            ours, runs = run_counting(gradient, *inputs)
        assert {"fused_loop", "conv_weight_grad"} <= set(calls_per_pass(runs))
        want = in_float64(gradient, *inputs)
        errors.append([distance(ours, want), distance(gradient(*inputs), want)])
    ours, stock = np.median(errors, axis=0)
    print(f"{name}: ours {ours:.1e}, stock JAX's {stock:.1e}")
    assert ours <= 2 * stock, errors
