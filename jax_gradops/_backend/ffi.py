"""The calling convention of the native handlers."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_gradops._core.meshes import retyped
from jax_gradops._core.spec import Attributes

# Of our primitives, of the FFI targets, and of the calls in a profiler's trace.
PREFIX = "gradops_"


class Launch(NamedTuple):
    """What XLA must know to call a handler, beside the arrays. Hashable."""

    operation: str
    target: str
    attributes: tuple[tuple[str, Any], ...]
    # None if the handler takes no workspace.
    workspace_bytes: int | None = None


def encode(attributes: Attributes) -> dict[str, Any]:
    """Gives numbers the types that the handlers expect, whether or not JAX is in 64-bit mode."""

    def typed(value: Any) -> Any:
        if isinstance(value, bool | str):
            return value
        return np.float64(value) if isinstance(value, float) else np.int64(value)

    return {name: typed(value) for name, value in attributes.items()}


def plain_types(arrays: Sequence[Any]) -> list[tuple[tuple[int, ...], str]]:
    """Their shapes and the names of their dtypes, as an extension's own functions take them."""
    return [(array.shape, array.dtype.name) for array in arrays]


def typed_primitive(name: str, lower: Callable[..., Any]) -> Primitive:
    """One that is only ever lowered, for a CPU. Its parameter `types` has those of its results.

    They are a parameter since JAX lowers equations with equal operand types and parameters once.
    """
    primitive = Primitive(PREFIX + name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *operands, types, **others: types)
    mlir.register_lowering(primitive, lower, platform="cpu")
    return primitive


def run(launch: Launch, results: Sequence[Any], *operands: jax.Array) -> Sequence[jax.Array]:
    """Arrays of the types `results`. A workspace is one more result, so that XLA allocates it."""
    types = [(result.shape, result.dtype) for result in results]
    if launch.workspace_bytes is not None:
        types.append(((launch.workspace_bytes,), np.dtype(np.uint8)))
    return bind(_lower, launch, types, *operands)[: len(results)]


def bind(
    lower: Callable[..., Any], launch: Launch, types: Sequence[Any], *operands: jax.Array
) -> Sequence[jax.Array]:
    """Arrays of the shapes and dtypes `types`, from the call that the rule `lower` emits."""
    primitive = _primitive(launch.operation, lower)
    return primitive.bind(*operands, launch=launch, types=tuple(types))


@cache
def _primitive(operation: str, lower: Callable[..., Any]) -> Primitive:
    """XLA names an instruction after its primitive, so `jax.ffi.ffi_call`'s all look alike."""
    primitive = Primitive(PREFIX + operation)
    primitive.multiple_results = True
    primitive.def_abstract_eval(
        lambda first, *_, launch, types: [retyped(first, shape=s, dtype=d) for s, d in types]
    )
    mlir.register_lowering(primitive, lower)
    return primitive


def _lower(ctx: Any, *operands: Any, launch: Launch, types: Any) -> Any:
    return jax.ffi.ffi_lowering(launch.target)(ctx, *operands, **encode(dict(launch.attributes)))
