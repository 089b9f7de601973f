"""Compiles a user's call, and runs it again and again without harm to its arguments."""

import resource
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_gradops._tools.staging import of_arrays, trace_data

# Flax's and Equinox's wrappers have the same methods, with other results.
_JITTED: type = type(jax.jit(lambda: None))


class Lap(NamedTuple):
    seconds: float
    page_faults: int


class Stopwatch:
    """Each call runs `fn` once, and adds to `laps`."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        call, arrays = of_arrays(fn, args, kwargs)
        if any(isinstance(a, jax.ShapeDtypeStruct | jax.core.Tracer) for a in arrays.values()):
            raise TypeError(
                "profile runs fn, so it needs real arrays, not tracers or ShapeDtypeStructs. Call "
                "it outside jit, grad and vmap; explain works from shapes alone."
            )
        if not isinstance(fn, _JITTED | jax.stages.Compiled):
            jitted = jax.jit(call)
            fn, args, kwargs = jitted, (trace_data(jitted.trace, arrays)[1],), {}
        # Otherwise each call would copy NumPy's arrays to the device.
        args, kwargs = jax.tree.map(_on_device, (args, kwargs))
        own: Any = fn
        compiled = own.lower(*args, **kwargs).compile() if isinstance(fn, _JITTED) else own
        self.program: str = compiled.as_text()
        self.laps: list[Lap] = []
        self._fn, self._arguments = fn, (args, kwargs)
        self._donates = any(info.donated for info in jax.tree.leaves(compiled.args_info))

    def __call__(self) -> None:
        arguments = jax.tree.map(_copy, self._arguments) if self._donates else self._arguments
        args, kwargs = jax.block_until_ready(arguments)
        faults, start = _page_faults(), time.perf_counter()
        results = jax.block_until_ready(self._fn(*args, **kwargs))
        self.laps.append(Lap(time.perf_counter() - start, _page_faults() - faults))
        del results  # Only now: to free them is not part of the step.


def _on_device(leaf: Any) -> Any:
    return jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf


def _copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
