"""Turns a call with any arguments into a function of arrays alone, which JAX can trace."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

# By their places among the leaves of the arguments.
Arrays = dict[int, Any]
OfArrays = Callable[[Arrays], list[jax.Array]]
_Traced = TypeVar("_Traced")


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

    def call(tracers: Arrays) -> list[jax.Array]:
        merged = [tracers.get(place, leaf) for place, leaf in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(tree, merged)
        results = jax.tree.leaves(fn(*args, **kwargs))
        # Flax NNX updates its arguments in place. Unless those count, the backward pass is unused.
        given = set(map(id, merged))
        results += [leaf for leaf in jax.tree.leaves((args, kwargs)) if id(leaf) not in given]
        return [result for result in results if isinstance(result, jax.Array)]

    return call, arrays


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
