"""The simulation of many cores: what it records, and how it plays that out."""

import jax
import pytest
from support.compare import assert_equal
from support.inputs import arrays

import jax_gradops as jg
from benchmarks.cores.simulation import Call, Crew, Loop, Waking, fastest, recorded

MS = 1e6


def call(*tasks, workers=4, serial=0, gap=0):
    return Call("", "", [], 0, 0, gap, [Loop(workers, serial, tasks)], 0)


@pytest.mark.parametrize(
    ("own", "milliseconds"),
    [
        (call(*[MS] * 8), 2),
        (call(*[MS] * 9), 3),
        (call(*[MS] * 8, serial=5 * MS), 7),
        (call(3 * MS, *[MS] * 7), 3),  # The others take the rest of the slow one's share.
    ],
)
def test_tasks_are_shared_out(own, milliseconds):
    assert Crew(4, Waking(0, 0)).play(own) == pytest.approx(milliseconds * MS, rel=0.01)


@pytest.mark.parametrize(("gap", "wakes"), [(0, 3), (MS, 6)])
def test_workers_are_woken_again_only_after_a_pause(gap, wakes):
    crew = Crew(4, Waking(5e3, 2e4))
    first, second = (crew.play(call(*[MS] * 8, gap=gap)) for _ in range(2))
    assert crew.wakes == wakes and (second < first - 2e4) == (gap == 0)


def test_a_recorded_call_is_planned_for_its_threads_and_gives_the_same_result():
    x, w = arrays((8, 28, 28, 64), (1, 1, 64, 96))
    layer, results = jax.jit(jg.conv), []

    def run():
        results.append(jax.block_until_ready(layer(x, w)))

    (few,), (many,) = (fastest([recorded(run, threads) for _ in range(2)]) for threads in (2, 16))
    assert (few.loops[-1].workers, many.loops[-1].workers) == (2, 16)
    assert many.kernel == "pointwise" and many.work > many.serial > 0
    assert_equal(results, [layer(x, w)] * 4)
