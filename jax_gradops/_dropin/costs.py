"""Estimates how long a CPU takes over an equation, with XLA and with our kernels, in nanoseconds.

Each side's time is amounts of a few kinds of work, times a table of rates. A family's `xla_time.py`
counts XLA's work, and its rates are here. Our handlers count their own as they plan a call, and
their rates are in `xla_ffi/cpu/runtime/estimate.cc`. `make bench-fit` fits both tables.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, primitives

from jax_gradops._backend.backends import CPU
from jax_gradops._backend.native import cpu
from jax_gradops._backend.route import calls_among
from jax_gradops._dropin.jaxprs import is_real_transpose

# Amounts, by their kinds in `RATES`.
Work = Mapping[str, float]

# Near the best that XLA reaches, so that a close call goes to XLA.
RATES = {
    "wakes": 6000,  # of a thread
    "product_calls": 5800,  # of its library for plain layers
    "patch_calls": 7000,  # of its library for all others, once for each group
    "bytes": 0.034,  # read or written
    "transposes": 0.73,  # elements
    # For each multiply-add or cell of a window, in a loop that XLA generates. Three count vectors.
    "vector_steps": 0.74,
    "unrolled_steps": 1.6,  # of a short sum
    "short_run_steps": 0.21,  # of a window that is a few neighbours in memory
    "scalar_steps": 0.42,
    "choices": 2.4,  # in a maximum's gradient, for each cell of a window and each axis
    # In its libraries.
    "products": 0.27,  # vector multiply-adds
    "packs": 0.17,  # weights
    "copied_patches": 2.3,  # vectors, with their products
    "gathered_patches": 15,
    # Not fitted. By itself XLA runs a network's plain layer about as fast as we do. But our kernel
    # also adds the bias, and XLA's gradients are slower. This is for each product and pack.
    "layer_bonus": 0.35,
}
_ON_ONE_THREAD = ("product_calls", "patch_calls")
# XLA gives no thread less work than about this.
_LEAST_SHARE = 50_000


def count_lanes() -> int:
    """The float32 elements in a vector."""
    return cpu.vector_bytes() // 4


def count_loop_vectors(elements: int) -> float:
    """Vectors narrower than AVX2's make no difference to XLA's loops that we know of."""
    return elements / max(count_lanes(), 8)


def count_bytes(*arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in arrays)


def xla_time(work: Work, threads: int) -> float:
    return sum(RATES[kind] * amount for kind, amount in share_of_one_thread(work, threads).items())


def share_of_one_thread(work: Work, most_threads: int) -> Work:
    """Threads wake one after another, so short work ends before most have started."""
    shared = {kind: amount for kind, amount in work.items() if kind not in _ON_ONE_THREAD}
    alone = sum(RATES[kind] * amount for kind, amount in shared.items())
    useful = min(alone // _LEAST_SHARE, math.sqrt(alone / RATES["wakes"]))
    threads = max(1, min(most_threads, useful))
    return {**work, **{kind: shared[kind] / threads for kind in shared}, "wakes": threads - 1}


def our_time(steps: Sequence[JaxprEqn], threads: int) -> float:
    """For the steps that take an equation's place: our calls, and what XLA does round them."""
    kernels = sum(CPU.plan(call, threads).nanoseconds for call in calls_among(steps))
    return kernels + xla_time(work_round_calls(steps), threads)


def work_round_calls(steps: Sequence[JaxprEqn]) -> Work:
    work: Counter[str] = Counter()
    for step in steps:
        result: Any = step.outvars[0].aval
        if is_real_transpose(step):
            work["transposes"] += result.size
        elif step.primitive in (primitives.neg_p, primitives.pad_p):
            work["bytes"] += 2 * count_bytes(result)
    return work
