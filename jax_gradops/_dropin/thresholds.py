"""When XLA is faster than our kernels, so that `enable()` leaves an operation to it."""

from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn, primitives

from jax_gradops._dropin import costs
from jax_gradops._dropin.equation import Equation
from jax_gradops._dropin.jaxprs import is_real_transpose
from jax_gradops._dropin.registry import Takeover

# Nanoseconds. Entering a handler can take this long, so shorter estimates are not worth quoting.
_TINY = 10_000
# Routes are compared on this many threads, whatever the machine has. The two round differently, and
# a program must give the same bits for any number of threads.
THREADS = 2
_CHOICES = (primitives.reduce_window_max_p, primitives.reduce_window_min_p)

FUSED_ON_CUDA = "on a GPU, XLA fuses this pool with its neighbours"


def compare_cpu_times(
    takeover: Takeover, equation: Equation, steps: Sequence[JaxprEqn]
) -> str | None:
    """Why XLA is faster than our `steps`, or None. A symbolic size counts as large."""
    arrays = (*equation.operands, equation.result)
    if any(jax.export.is_symbolic_dim(size) for array in arrays for size in array.shape):
        return None
    theirs = costs.xla_time(takeover.xla_work(equation), THREADS)
    ours = costs.our_time(steps, THREADS)
    if ours <= theirs:
        return None
    if theirs < _TINY:
        return "it is so small that XLA is faster"
    place = " in a loop or a branch" if equation.in_control_flow else ""
    return f"XLA is faster on this shape{place}: about {theirs / 1e3:.0f} us, not {ours / 1e3:.0f}"


def compare_on_cuda(equation: Equation, steps: Sequence[JaxprEqn]) -> str | None:
    """Why a GPU is better left to XLA than to our `steps`, even if their kernels have won."""
    if equation.primitive is primitives.reduce_window_sum_p or (
        equation.primitive in _CHOICES and not equation.differentiated
    ):
        return FUSED_ON_CUDA
    if any(map(is_real_transpose, steps)):
        return "on a GPU, the transposes that the kernels need would cost more than they save"
    return None
