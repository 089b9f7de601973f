"""Compiles a user's call, and runs it again and again without harm to its arguments or its Refs."""

import gc
import resource
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_gradops._tools.tracing import of_arrays, trace_data, undoing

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
        compiled: Any = fn
        if isinstance(fn, _JITTED):
            with undoing(fn, args, kwargs):
                lowered = compiled.lower(*args, **kwargs)
            compiled = lowered.compile()
        refs = sorted(_refs_in(compiled, jax.tree.leaves((args, kwargs))), key=lambda ref: ref.size)
        self._refs = [(ref, ref[...]) for ref in refs]
        self.program: str = compiled.as_text()
        self.laps: list[Lap] = []
        self._fn, self._arguments = fn, (args, kwargs)
        self._donates = any(info.donated for info in jax.tree.leaves(compiled.args_info))

    def __call__(self) -> None:
        arguments = jax.tree.map(_copy, self._arguments) if self._donates else self._arguments
        args, kwargs = jax.block_until_ready(arguments)
        faults, start = _page_faults(), time.perf_counter()
        try:
            results = jax.block_until_ready(self._fn(*args, **kwargs))
            if not jax.tree.leaves(results):  # Then wait for the smallest Ref, which is copied.
                jax.block_until_ready([ref[...] for ref, _ in self._refs[:1]])
            self.laps.append(Lap(time.perf_counter() - start, _page_faults() - faults))
            del results  # Only now: to free them is not part of the step.
        finally:
            for ref, value in self._refs:
                ref[...] = value
                ref[...].block_until_ready()  # Or the next lap would wait for it.


def _refs_in(*roots: Any) -> Iterator[Any]:
    """A compiled program holds the Refs that it closes over, though in no public place."""
    pending, seen = list(roots), set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, jax.Ref):
            yield value
        elif type(value) in (list, tuple, dict) or type(value).__module__.startswith("jax."):
            pending += gc.get_referents(value)


def _on_device(leaf: Any) -> Any:
    return jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf


def _copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
