"""Runs functions and interpreters, with evidence of which kernels ran."""

import os
import re
import subprocess
import sys
from collections import Counter

import jax
import jax.numpy as jnp

from jax_gradops import _cpu
from support.backends import native_extension, registered_name
from support.paths import TESTS

ROUTES = ("native", "xla")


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


def as_joined(calls, runs):
    """The expected calls per pass, given that CUDA may have made a layer's gradients in one."""
    joined = calls_per_pass(runs).get("conv_backward", 0)
    if not joined:
        return calls
    parts = Counter(dict.fromkeys(["conv_input_grad", "conv_weight_grad", "bias_grad"], joined))
    assert {"conv_input_grad", "conv_weight_grad"} <= set(calls)
    return dict(Counter(calls) - parts, conv_backward=joined)


def run_on(route, passes, function, *args):
    """The function's result, having checked that the handlers of `passes` ran, or on XLA none."""
    result, runs = run_counting(function, *args)
    ran = set(calls_per_pass(runs))
    if "conv_backward" in ran:
        ran = ran - {"conv_backward"} | {"conv_input_grad", "conv_weight_grad"}
        ran |= {"bias_grad"} & set(passes)
    assert ran == (set(passes) if route == "native" else set())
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
    paths = [str(TESTS), os.environ.get("PYTHONPATH")]
    strict = ["-Werror::DeprecationWarning", "-Werror::PendingDeprecationWarning"]
    return subprocess.run(
        [sys.executable, *strict, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
