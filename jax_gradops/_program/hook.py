"""Runs the pass on each program that is lowered for the CPU alone."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jax_gradops._backend.partition import devices_of
from jax_gradops._core.switches import switches
from jax_gradops._dropin import jax_internals
from jax_gradops._dropin.state import taking_over
from jax_gradops._program.pipeline import optimise

# JAX lowers bodies and helper functions through the same function as the program itself.
_is_inside = ContextVar("is_inside", default=False)


def is_fusing() -> bool:
    return taking_over.value and switches.value.fuse and jax_internals.can_replace_jaxpr_lowering()


def optimise_if_possible(jaxpr: Any, devices: int) -> Any:
    """The pass reads JAX's equations, whose fields and parameters a new release may change."""
    try:
        return optimise(jaxpr, devices)
    except (AttributeError, KeyError, TypeError) as error:
        jax_internals.warn_of_no_fusion(repr(error))
        return jaxpr


def _optimising(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def lower(module: Any, jaxpr: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_inside.get():
            return stock(module, jaxpr, *args, **kwargs)
        before = _is_inside.set(True)
        try:
            if is_fusing() and tuple(module.platforms) == ("cpu",):
                jaxpr = optimise_if_possible(jaxpr, devices_of(module))
            return stock(module, jaxpr, *args, **kwargs)
        finally:
            _is_inside.reset(before)

    return lower


def install() -> ExitStack:
    """Closing the result removes the pass again."""
    return jax_internals.replace_jaxpr_lowering(_optimising)
