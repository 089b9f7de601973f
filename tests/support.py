"""Inputs, comparisons and evidence that a kernel ran."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from backends import native_extension, registered_name

from jax_gradops import _cpu

ROUTES = ("native", "xla")
FLOATS = ("float32", "float64", "bfloat16", "float16")


def small_integers(rng, shape, dtype="float32", limit=3):
    """Values whose sums of products are exact in float32, in whatever order they are added."""
    return rng.integers(-limit, limit + 1, shape).astype(dtype)


def arrays(*shapes, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return [small_integers(rng, shape, dtype) for shape in shapes]


def assert_equal(got, want, dtype=None, context=""):
    """Exact equality of two trees of arrays; with `dtype`, `want` is first rounded to that."""
    got, want = jax.tree.leaves(got), jax.tree.leaves(want)
    assert len(got) == len(want)
    for place, (a, b) in enumerate(zip(got, want, strict=True)):
        a, b = np.asarray(a), np.asarray(b, dtype)
        message = f"result {place} {context}"
        assert (a.shape, a.dtype) == (b.shape, b.dtype), message
        wide = np.complex128 if np.iscomplexobj(a) else np.float64
        np.testing.assert_array_equal(a.astype(wide), b.astype(wide), message)


def weighted_sum(tree):
    """A scalar that depends on every element differently, yet stays small enough to be exact."""
    return sum((a.ravel() * (jnp.arange(a.size) % 5 - 2)).sum() for a in jax.tree.leaves(tree))


def with_axis(shapes, axes, size=3):
    return [
        shape if axis is None else (*shape[:axis], size, *shape[axis:])
        for shape, axis in zip(shapes, axes, strict=True)
    ]


def allowing(dtype):
    """A context in which JAX has `dtype`, and is otherwise as users have it."""
    return jax.enable_x64(dtype == "float64")


def run_counting(function, *args):
    """The function's result, and the handler calls that it made, keyed "<pass>/<kernel>"."""
    jax.block_until_ready(jax.live_arrays())
    before = Counter(native_extension().kernel_runs())
    result = jax.block_until_ready(function(*args))
    runs = Counter(native_extension().kernel_runs()) - before
    return result, {re.sub(r"^gradops_|_v\d+(?=/)", "", key): n for key, n in runs.items()}


def calls_per_pass(runs):
    calls = Counter()
    for key, count in runs.items():
        calls[key.split("/")[0]] += count
    return dict(calls)


def run_on(route, passes, function, *args):
    """The function's result, having checked that the handlers of `passes` ran, or on XLA none."""
    result, runs = run_counting(function, *args)
    assert set(calls_per_pass(runs)) == (set(passes) if route == "native" else set())
    return result


def working_memory(function, *shapes):
    """The bytes that the handlers take as scratch, and those that XLA holds between them."""
    inputs = [jnp.ones(shape) for shape in shapes]
    compiled = jax.jit(function).lower(*inputs).compile()
    _cpu.take_scratch_peak()
    _, runs = run_counting(compiled, *inputs)
    assert runs
    return _cpu.take_scratch_peak(), compiled.memory_analysis().temp_size_in_bytes


def exported(function, *types):
    """`function` after a round trip through `jax.export`."""
    targets = map(registered_name, _cpu.targets())
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
    return jax.export.export(jax.jit(function), disabled_checks=allowed)(*types).call


def run_python(*arguments, **environment):
    """Runs a fresh interpreter that can import the tests' modules. The timeout catches hangs."""
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    strict = ["-Werror::DeprecationWarning", "-Werror::PendingDeprecationWarning"]
    return subprocess.run(
        [sys.executable, *strict, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
