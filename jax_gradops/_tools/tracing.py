"""Turns a call with any arguments into a function of arrays alone, which JAX can trace."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_gradops._core.jax_internals import is_of_current_trace
from jax_gradops._tools import keras_models
from jax_gradops._tools.snapshot import Snapshot

# By their places among the leaves of the arguments.
Arrays = dict[int, Any]
# By their places, and their paths in the tree.
Results = dict[tuple[int, str], jax.Array]
OfArrays = Callable[[Arrays], Results]
_Traced = TypeVar("_Traced")
_PASS_THE_MODULE = (
    "explain and profile trace fn, and Flax NNX lets a trace update only the modules that it is "
    "given. Make each module, optimizer and Rngs an argument of fn: explain(fn, model, x)."
)


@contextlib.contextmanager
def undoing(fn: Any, *arguments: Any) -> Iterator[list[jax.core.Tracer]]:
    """Undoes what a trace assigns to all that a call leads to. The list then has its tracers."""
    stored: list[jax.core.Tracer] = []
    snapshot = Snapshot((fn, *arguments), keras_models.live_objects())
    try:
        with keras_models.refusing_loops(fn, snapshot.objects):
            yield stored
    except Exception as error:
        if type(error).__name__ == "TraceContextError":
            error.add_note(_PASS_THE_MODULE)
        raise
    finally:
        stored += snapshot.restore()


def of_arrays(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[OfArrays, Arrays]:
    """The function takes any subset of the arrays, and passes all other leaves as they are."""
    if not callable(fn):
        raise TypeError(
            f"fn must be a function, followed by its arguments; got {type(fn).__name__}"
        )
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {
        place: leaf
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    }

    def call(tracers: Arrays) -> Results:
        merged = [tracers.get(place, leaf) for place, leaf in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(tree, merged)
        with undoing(fn, args, kwargs) as stored:
            results = with_paths("result", fn(*args, **kwargs))
            given = with_paths("args", args) + with_paths("kwargs", kwargs)
        # Flax NNX and Keras update in place. Unless updates count, the backward pass is unused.
        paths = {id(leaf): path for path, leaf in given}
        updates = enumerate(filter(is_of_current_trace, stored))
        return numbered(results + [(paths.get(id(own), f"update {i}"), own) for i, own in updates])

    return call, arrays


def with_paths(root: str, tree: Any) -> list[tuple[str, Any]]:
    return [
        (root + jax.tree_util.keystr(path), own) for path, own in jax.tree.leaves_with_path(tree)
    ]


def numbered(leaves: list[tuple[str, Any]]) -> Results:
    """The arrays among them."""
    return {(i, path): own for i, (path, own) in enumerate(leaves) if isinstance(own, jax.Array)}


def trace_data(trace: Callable[[Arrays], _Traced], arrays: Arrays) -> tuple[_Traced, Arrays]:
    """`trace` of the arrays that are not options, and those arrays.

    Only a trace can tell an option, such as `stride=np.array([2, 2])`, from a small input.
    """
    data = {place: array for place, array in arrays.items() if not _may_be_an_option(array)}
    try:
        return trace(arrays), arrays
    except TypeError:  # What JAX and the operators raise when they need a traced array's values.
        if len(data) == len(arrays):
            raise
    return trace(data), data


def _may_be_an_option(array: Any) -> bool:
    if isinstance(array, jax.ShapeDtypeStruct):
        return False
    return array.ndim == 0 or (array.ndim <= 2 and not jnp.issubdtype(array.dtype, jnp.inexact))
