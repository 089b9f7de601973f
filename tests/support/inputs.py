"""Inputs on which results are exact."""

import contextlib

import jax
import numpy as np

FLOATS = ("float32", "float64", "bfloat16", "float16")


def small_integers(rng, shape, dtype="float32", limit=3):
    """Values whose sums of products are exact in float32, in whatever order they are added."""
    return rng.integers(-limit, limit + 1, shape).astype(dtype)


def arrays(*shapes, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return [small_integers(rng, shape, dtype) for shape in shapes]


def with_axis(shapes, axes, size=3):
    return [
        shape if axis is None else (*shape[:axis], size, *shape[axis:])
        for shape, axis in zip(shapes, axes, strict=True)
    ]


def allowing(dtype):
    """A context in which JAX has `dtype`, and is otherwise as users have it."""
    return jax.enable_x64(dtype == "float64")


def widened(arrays):
    return jax.tree.map(
        lambda a: np.float64(a) if jax.dtypes.issubdtype(a.dtype, np.floating) else a, arrays
    )


@contextlib.contextmanager
def making_reference():
    """With float64. What XLA's optimiser does is not under test here, so no time is spent on it."""
    previous = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        with jax.enable_x64(True):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", previous)
