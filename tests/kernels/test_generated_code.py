"""The life of generated code: who loads LLVM, who finds the code, and when it goes."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from support.compare import assert_same_bits
from support.fusion import conv, fresh, normal, with_vjp
from support.runs import exported, run_counting, run_python

import jax_gradops as jg
from jax_gradops._ops.loop import generated
from jax_gradops._ops.loop.code import Attributes, Code, Op
from jax_gradops._ops.loop.primitives import fused_loop_p

X, W = normal((8, 16, 16, 24), (1, 1, 24, 24))
STEP = with_vjp(lambda x, w: jax.nn.silu((y := conv(x, w)) - y.mean((0, 1, 2))))


def adding(count, constant=1.0, size=64):
    """A loop that adds a constant so many times. Each count has a body of its own."""
    code = Code()
    value = code(Op.OPERAND, 0)
    for _ in range(count):
        value = code(Op.ADD, value, code.number(constant))
    loop, x = Attributes((1, 1, size), (7, 7), code.integers(), (value,)), jnp.zeros(size)
    params = {"loop": loop, "in_place": (), "fused": (), "shards": None, "types": (jax.typeof(x),)}
    return jax.jit(lambda x: fused_loop_p.bind(x, **params)[0]).lower(x).compile(), x


def kernel_of(function, *arrays):
    return {name for name in run_counting(function, *arrays)[1] if "loop" in name}


COMPILED, INTERPRETED = {"fused_loop/loop"}, {"fused_loop/interpreted_loop"}


def test_other_sizes_and_constants_share_a_function():
    generated.keep(0)
    for constant, size in [(1, 64), (2.5, 100), (-3, 40_000)]:
        function, x = adding(2, constant, size)
        assert kernel_of(function, x) == COMPILED
        assert (function(x) == 2 * constant).all()
    assert len(generated._engines) == 1


def test_the_functions_that_have_not_run_for_the_longest_go(monkeypatch):
    monkeypatch.setattr(generated, "MOST_FUNCTIONS", 3)
    busy, idle = adding(1), adding(2)
    for count in range(3, 9):
        assert kernel_of(*busy) == COMPILED
        adding(count)
    assert len(generated._engines) == 3
    assert kernel_of(*idle) == INTERPRETED
    assert (idle[0](idle[1]) == 2).all()


def test_threads_may_generate_run_and_free_at_once(monkeypatch):
    monkeypatch.setattr(generated, "MOST_FUNCTIONS", 1)

    def work(count):
        function, x = adding(count, size=2**18)
        return {float(function(x)[-1]) for _ in range(20)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 13))) == [{count} for count in range(1, 13)]


def test_an_exported_program_is_interpreted_to_the_same_bits():
    with jg.enabled():
        function, want = jax.jit(exported(STEP, X, W)), fresh(STEP)(X, W)
    assert kernel_of(function, X, W) == COMPILED
    generated.keep(0)
    assert kernel_of(function, X, W) == INTERPRETED
    for pair in zip(*map(jax.tree.leaves, (function(X, W), want)), strict=True):
        assert_same_bits(*pair)


def report(cache):
    """In a new process, which first forks."""
    print("llvmlite" in sys.modules)
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    loop = Attributes((1, 1, 64), (7, 7), (Op.OPERAND, 0, 0, 0), (0,))
    generated.generate(loop, *[[np.zeros(64, np.float32)]] * 2)
    sys.stdout.flush()
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    hits = []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append("cache_hits" in event))
    jg.enable()
    print(*kernel_of(jax.jit(STEP), X, W), any(hits))


def test_llvm_loads_late_and_works_after_a_fork_and_with_the_persistent_cache(tmp_path):
    for is_cached in (False, True):
        result = run_python("-c", f"from {__name__} import report; report({str(tmp_path)!r})")
        assert result.stdout == f"False\nfused_loop/loop {is_cached}\n", result.stderr
