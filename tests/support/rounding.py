"""Runs a program in float64, with errors like those of a narrower type's rounding.

What such errors move by much is a near-tie or a cancellation, of which no result can be demanded.
"""

import zlib
from functools import partial

import jax.numpy as jnp
import numpy as np

from support.interpreter import in_float64

_EXACT = {"max", "min", "clamp", "select_n", "reduce_max", "reduce_min", "neg", "abs"}
_MOVES = {"reshape", "squeeze", "transpose", "rev", "slice", "pad", "broadcast_in_dim", "copy"}
_MOVES |= {"concatenate", "split", "stop_gradient", "optimization_barrier", "convert_element_type"}


def disturbed(function, *arrays, dtype, seed):
    return in_float64(function, *arrays, finish=partial(_disturb, dtype=dtype, seed=seed))


def _disturb(name, value, dtype, seed):
    """Equal results of one operation get equal errors, and exact ones none."""
    if value.dtype != np.float64 or name in _EXACT | _MOVES:
        return value
    rounded = value.astype(dtype).astype(np.float64)
    # Only real rounding can make two near values equal.
    if seed == 0:
        return rounded
    key = np.uint64(zlib.crc32(f"{name} {seed}".encode()) << 1 | 1)
    mixed = (abs(value).view(np.uint64) ^ key << np.uint64(20)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    error = (mixed / 2.0**63 - 1) * float(jnp.finfo(dtype).eps)
    return np.where(rounded == value, value, value * (1 + error))
