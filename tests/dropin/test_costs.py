"""The threads that the estimates reckon with, and the routes that real layers get with them."""

import sys
from functools import partial

import jax
import pytest
from jax import lax
from support.backends import using_isa
from support.runs import run_python

import jax_gradops as jg
from jax_gradops import _cpu
from jax_gradops._dropin import thresholds

# The side, channels, window, filters, stride and groups.
LAYERS = [
    (224, 3, 7, 64, 2, 1),
    (224, 3, 3, 32, 2, 1),
    (224, 3, 4, 96, 4, 1),
    (56, 64, 3, 64, 1, 1),
    (14, 256, 1, 512, 2, 1),
    (7, 512, 3, 512, 1, 1),
    (112, 16, 1, 96, 1, 1),
    (14, 192, 1, 64, 1, 1),
    (7, 960, 1, 160, 1, 1),
    (56, 128, 3, 128, 1, 32),
    (7, 960, 3, 960, 1, 960),
]

THREADS = """
import jax, subprocess
from jax_gradops._backend.thread_pool import count_threads
jax.jit(jax.numpy.sin)(1.0).block_until_ready()
found = subprocess.run("cat /proc/$PPID/task/*/comm", shell=True, capture_output=True, text=True)
print(count_threads(), found.stdout.count("XLAEigen"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names in /proc")
@pytest.mark.parametrize("first", ["", "3"])
def test_the_threads_are_those_of_xlas_pool(first):
    result = run_python("-c", THREADS, PJRT_NPROC=first, NPROC=first and "5", XLA_FLAGS="")
    ours, xlas = result.stdout.split()
    assert ours == xlas == (first or xlas)


def network_layers(batch):
    results = []
    for side, channels, taps, filters, stride, groups in LAYERS:
        x = jax.numpy.ones((batch, side, side, channels))
        w = jax.numpy.ones((taps, taps, channels // groups, filters))
        numbers = ("NHWC", "HWIO", "NHWC")
        results.append(
            lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", None, None, numbers, groups)
        )
    return results


@pytest.mark.parametrize("threads", [1, 2, 8, 64])
def test_the_layers_of_networks_get_our_kernels(threads, monkeypatch):
    monkeypatch.setattr(thresholds, "THREADS", threads)
    for isa in _cpu.isas():
        for batch in (1, 32):
            with using_isa(isa), jg.enabled(fuse=False):
                steps = jg.explain(partial(network_layers, batch))
            assert len(steps) == len(LAYERS)
            assert [step for step in steps if step.route != "native"] == [], isa
