"""Times an equation with our kernels and with XLA."""

from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax import lax

import jax_gradops as jg
from benchmarks.case import random_arrays
from benchmarks.contenders import OURS, STOCK
from benchmarks.costs.comparison import jax_program
from benchmarks.timing import time_alternately, timed
from jax_gradops._dropin import costs, thresholds
from jax_gradops._dropin.equation import Equation
from jax_gradops._ops.conv.translate import has_swapped_weights

_LOOP_STEPS = 4


class Times(NamedTuple):
    """In nanoseconds, for one run of the equation."""

    ours: float
    xla: float


def time_routes(equation: Equation, rounds: int) -> Times:
    dtype, steps = equation.result.dtype.name, count_steps(equation)
    first, *others = (operand.shape for operand in equation.operands)
    with jax.enable_x64(dtype == "float64"):
        first = (steps, *first) if equation.in_control_flow else first
        arrays = jax.device_put(random_arrays(dtype, first, *others))
        contenders = []
        for label, reason in ((OURS, None), (STOCK, "it is being timed")):
            verdict = mock.patch.object(thresholds, "compare_cpu_times", return_value=reason)
            with jg.enabled(), verdict:
                contenders.append(jax_program(label, partial(_run, equation), *arrays))
        seconds = time_alternately({c: timed(c.call)[1] for c in contenders}, rounds, True)
    return Times(*(1e9 * max(seconds[c] - _dispatch_seconds(), 0) / steps for c in contenders))


def count_steps(equation: Equation) -> int:
    """How often its timed program runs it."""
    return _LOOP_STEPS if equation.in_control_flow else 1


def count_sliced_bytes(equation: Equation) -> int:
    """What the loop round an equation copies in each step: its first operand, and its result."""
    first = equation.operands[0]
    copied = costs.count_bytes(first, first if equation.differentiated else equation.result)
    return 2 * copied * equation.in_control_flow


@cache
def _dispatch_seconds() -> float:
    """What any call of a program takes."""
    call = jax_program(STOCK, lambda _: None, 0.0).call
    return min(timed(call)[1] for _ in range(200))


def _run(equation: Equation, first: jax.Array, *others: jax.Array) -> Any:
    def once(first: jax.Array) -> Any:
        operands, numbers = [first, *others], equation.params.get("dimension_numbers")
        if numbers and has_swapped_weights(numbers):
            # As JAX does before an input gradient. Our kernels undo it.
            operands[1] = lax.rev(operands[1], numbers.rhs_spec[2:])
        bound = partial(equation.primitive.bind, **equation.params)
        if not equation.differentiated:
            return bound(*operands)
        result, pull_back = jax.vjp(bound, *operands)
        return pull_back(result)

    return lax.map(once, first) if equation.in_control_flow else once(first)
