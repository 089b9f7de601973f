"""Compiles a user's call, and runs it again and again without harm to its arguments or its Refs."""

import gc
import resource
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_gradops._tools.tracing import numbered, of_arrays, trace_data, undoing, with_paths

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
                "Running fn needs real arrays, not tracers or ShapeDtypeStructs. Call profile and "
                "compare outside jit, grad and vmap; explain works from shapes alone."
            )
        start = time.perf_counter()
        self._is_wrapped = not isinstance(fn, _JITTED | jax.stages.Compiled)
        if self._is_wrapped:
            jitted = jax.jit(call)
            fn, args, kwargs = jitted, (trace_data(jitted.trace, arrays)[1],), {}
        # Otherwise each call would copy NumPy's arrays to the device.
        args, kwargs = jax.tree.map(_on_device, (args, kwargs))
        compiled: Any = fn
        if isinstance(fn, _JITTED):
            with undoing(fn, args, kwargs):
                self.lowered = compiled.lower(*args, **kwargs)
            compiled = self.lowered.compile()
        self.compiled, self.compile_seconds = compiled, time.perf_counter() - start
        refs = sorted(_refs_in(compiled, jax.tree.leaves((args, kwargs))), key=lambda ref: ref.size)
        self._refs = [(ref, ref[...]) for ref in refs]
        self.program: str = compiled.as_text()
        self.laps: list[Lap] = []
        self._fn, self._arguments = fn, (args, kwargs)
        self._donates = any(info.donated for info in jax.tree.leaves(compiled.args_info))

    @property
    def inputs(self) -> list[jax.Array]:
        """The arrays among the arguments, and the values of the Refs."""
        leaves = jax.tree.leaves((self._arguments, [value for _, value in self._refs]))
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    def __call__(self) -> None:
        try:
            self._run(self._arguments)
        finally:
            self._restore_refs()

    def results(self, changed: Mapping[int, jax.Array]) -> dict[tuple[int, str], np.ndarray]:
        """Of one more lap, with what it leaves in the Refs. `changed` replaces inputs, by `id`."""
        try:
            for ref, value in self._refs:
                ref[...] = changed.get(id(value), value)
            results = self._run(jax.tree.map(lambda x: changed.get(id(x), x), self._arguments))
            found = results if self._is_wrapped else numbered(with_paths("result", results))
            found |= {(id(ref), str(jax.typeof(ref))): ref[...] for ref, _ in self._refs}
            return {name: _on_host(array) for name, array in found.items()}
        finally:
            self._restore_refs()

    def _run(self, arguments: Any) -> Any:
        """Returns the results: to free them is not part of the step."""
        arguments = jax.tree.map(_copy, arguments) if self._donates else arguments
        args, kwargs = jax.block_until_ready(arguments)
        faults, start = _page_faults(), time.perf_counter()
        results = jax.block_until_ready(self._fn(*args, **kwargs))
        if not jax.tree.leaves(results):  # Then wait for the smallest Ref, which is copied.
            jax.block_until_ready([ref[...] for ref, _ in self._refs[:1]])
        self.laps.append(Lap(time.perf_counter() - start, _page_faults() - faults))
        return results

    def _restore_refs(self) -> None:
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


def _on_host(array: jax.Array) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def _copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
