"""Measures differences between results, and moves inputs by as little as rounding would."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_LAYER = re.compile(r"(?:stablehlo\.convolution|stablehlo\.dot_general|@gradops_conv_)(.*)")
_FLOATS = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}

_SAMPLE, _LARGEST_UPDATE = 256, 0.1


def epsilon(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0.0


def epsilon_of_layers(stablehlo: str) -> float:
    """Of the least precise type that a convolution or a product computes in."""
    names = re.findall(r"x(bf16|f16|f32)>", "".join(_LAYER.findall(stablehlo)))
    return max((epsilon(_FLOATS[name]) for name in set(names)), default=0.0)


def has_half_types(stablehlo: str) -> bool:
    return bool(re.search(r"xb?f16>", stablehlo))


def movable(inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """The float arrays. Whole numbers may be labels or masks, so they move only if all are such."""
    floats = [x for x in inputs if jnp.issubdtype(x.dtype, jnp.floating) and not x.weak_type]
    return [x for x in floats if not _is_whole(np.asarray(x))] or floats


def nudged(array: jax.Array, step: float, rng: np.random.Generator) -> jax.Array:
    """Each number moves up or down by `step` times its power of two. Zeros, inf and NaN stay."""
    values = np.asarray(array).astype(np.promote_types(array.dtype, np.float32))
    signs = rng.integers(0, 2, values.shape, np.int8) * 2 - 1
    with np.errstate(over="ignore", invalid="ignore"):
        moves = np.ldexp(signs * values.dtype.type(step), np.frexp(values)[1] - 1)
        moved = (values + moves).astype(array.dtype)
    moved = np.where((values != 0) & np.isfinite(moved), moved, np.asarray(array))
    return jax.device_put(moved, array.sharding if array.committed else None)


def distance(a: np.ndarray, b: np.ndarray) -> float:
    """The norm of the difference over the larger norm, where both are finite.

    For integers and bools it is the share of the elements that differ.
    """
    if not epsilon(a.dtype):
        return float(np.mean(a != b)) if a.size else 0.0
    finite = np.isfinite(a) & np.isfinite(b)
    a, b = (x[finite].astype(np.promote_types(x.dtype, np.float64)) for x in (a, b))
    scale = max(np.abs(x).max(initial=0) for x in (a, b))
    if not scale:
        return 0.0
    a, b = a / scale, b / scale
    return float(np.linalg.norm(a - b) / max(np.linalg.norm(a), np.linalg.norm(b)))


def origin_of(result: np.ndarray, inputs: Sequence[jax.Array]) -> jax.Array | None:
    """The input that it is an update of, if any is near enough."""
    alike = [own for own in inputs if (own.shape, own.dtype) == (result.shape, result.dtype)]
    sample = result.ravel()[:_SAMPLE]
    distances = [distance(np.asarray(own).ravel()[:_SAMPLE], sample) for own in alike]
    return alike[np.argmin(distances)] if min(distances, default=1) < _LARGEST_UPDATE else None


def are_finite_alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether they have NaN, inf and -inf in the same places."""
    if not epsilon(a.dtype):
        return True
    special = ~(np.isfinite(a) & np.isfinite(b))
    a, b = a[special], b[special]
    return bool(np.all((a == b) | (np.isnan(a) & np.isnan(b))))


def _is_whole(values: np.ndarray) -> bool:
    return bool(np.all((values == np.floor(values)) | np.isnan(values)))
