"""Runs the passes on each program that is lowered for the CPU alone, or for CUDA alone."""

import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jax_gradops._backend.partition import devices_of
from jax_gradops._backend.route import is_cuda
from jax_gradops._core import jax_internals
from jax_gradops._core.switches import switches, taking_over
from jax_gradops._program.gradients import join_gradients
from jax_gradops._program.pipeline import optimise

# JAX lowers bodies and helper functions through the same function as the program itself.
_is_inside = ContextVar("is_inside", default=False)
# For the inputs of the program that is being lowered: their shardings, and which are donated.
_inputs: ContextVar[tuple[Sequence[Any], Sequence[bool]]] = ContextVar("inputs", default=((), ()))


def is_fusing() -> bool:
    return taking_over.value and switches.value.fuse and not jax_internals.obstacle_to_fusion()


def join_if_on_cuda(jaxpr: Any, platform: str) -> Any:
    """For the program, and for each body in it."""
    applies = is_cuda(platform) and is_fusing()
    return if_possible(join_gradients, jaxpr, platform) if applies else jaxpr


def if_possible(run: Callable[..., Any], jaxpr: Any, *settings: Any) -> Any:
    """A fault in a pass must not stop a program that runs without it."""
    try:
        return run(jaxpr, *settings)
    except Exception:
        warnings.warn(
            "jax_gradops cannot rewrite this program, because of a fault of its own. The program "
            f"runs as with fuse=False. Please report this:\n{traceback.format_exc()}",
            RuntimeWarning,
            stacklevel=1,
        )
        return jaxpr


def _optimising(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def lower(module: Any, jaxpr: Any, *args: Any, **kwargs: Any) -> Any:
        if len(module.platforms) == 1 and is_cuda(platform := module.platforms[0]):
            return stock(module, join_if_on_cuda(jaxpr, platform), *args, **kwargs)
        if _is_inside.get():
            return stock(module, jaxpr, *args, **kwargs)
        before = _is_inside.set(True)
        try:
            if is_fusing() and tuple(module.platforms) == ("cpu",):
                jaxpr = if_possible(optimise, jaxpr, devices_of(module), *_inputs.get())
            return stock(module, jaxpr, *args, **kwargs)
        finally:
            _is_inside.reset(before)

    return lower


def _noting_inputs(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def lower(*args: Any, **kwargs: Any) -> Any:
        before = _inputs.set((kwargs.get("arg_shardings") or (), kwargs.get("donated_args") or ()))
        try:
            return stock(*args, **kwargs)
        finally:
            _inputs.reset(before)

    return lower


def install() -> ExitStack:
    """Closing the result removes the pass again."""
    return jax_internals.replace_jaxpr_lowering(_noting_inputs, _optimising)
