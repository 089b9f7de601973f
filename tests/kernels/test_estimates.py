"""The estimates of time that the CPU's handlers give with their plans."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from support.cases import dense

import jax_gradops as jg
from jax_gradops import _cpu
from jax_gradops._backend.backends import CPU
from jax_gradops._backend.route import calls_among
from jax_gradops._dropin.jaxprs import equations_in

LAYER = dense((28, 28), 3, 128, 128, batch=8, padding=1, precision="highest")


def plans(function, *shape, threads=1):
    jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, "float32"))
    return [CPU.plan(call, threads) for call in calls_among([e for e, _ in equations_in(jaxpr)])]


def products(layer):
    return layer.cpu_plans()[0].work["products"]


def test_an_estimate_is_its_work_times_the_rates():
    rates = _cpu.work_rates()
    for plan in LAYER.cpu_plans(threads=8):
        assert plan.work.keys() == rates.keys()
        assert plan.nanoseconds == pytest.approx(sum(rates[k] * plan.work[k] for k in rates))


def test_products_are_counted_in_whole_vectors():
    lanes = _cpu.vector_bytes() // 4
    assert products(LAYER) == 8 * 28 * 28 * 9 * 128 * 128 / lanes
    assert products(replace(LAYER, filters=127)) == products(LAYER)


def test_winograds_method_counts_what_it_saves():
    fast = replace(LAYER, precision="default")
    assert [plan.kernel for plan in fast.cpu_plans()] == ["winograd"] * 3
    assert products(LAYER) / 4 < products(fast) < products(LAYER) * 0.9


def test_threads_shorten_only_what_is_worth_sharing():
    for one, many in zip(LAYER.cpu_plans(1), LAYER.cpu_plans(8), strict=True):
        assert one.nanoseconds / 8 < many.nanoseconds < one.nanoseconds / 4
    tiny = dense((4, 4), 3, 4, 4, padding=1)
    assert tiny.cpu_plans(1) == tiny.cpu_plans(64)


@pytest.mark.parametrize("pool", [jg.max_pool, jg.avg_pool])
def test_a_pool_that_goes_one_axis_at_a_time_hardly_grows_with_its_window(pool):
    def gradient(side):
        return jax.grad(lambda x: jnp.sum(pool(x, (side, side), stride=1, padding=side // 2)))

    small, large = (plans(gradient(side), 1, 256, 256, 16) for side in (9, 27))
    assert len(large) == 2
    for a, b in zip(small, large, strict=True):
        assert a.nanoseconds < b.nanoseconds < 4 * a.nanoseconds


def test_other_handlers_are_estimated_by_their_bytes():
    (plan,) = plans(lambda x: jg.adaptive_avg_pool(x, (2, 2)), 1, 64, 64, 32)
    assert plan.work["bytes"] == 4 * 32 * (64 * 64 + 2 * 2)
    assert plan.nanoseconds > _cpu.work_rates()["bytes"] * plan.work["bytes"]
