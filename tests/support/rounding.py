"""Runs a program in float64, with or without errors like those of a narrower type's rounding.

What such errors move by much is a near-tie or a cancellation, of which no result can be demanded.
"""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from support.inputs import making_reference

_EXACT = {"max", "min", "clamp", "select_n", "reduce_max", "reduce_min", "neg", "abs"}
_MOVES = {"reshape", "squeeze", "transpose", "rev", "slice", "pad", "broadcast_in_dim", "copy"}
_MOVES |= {"concatenate", "split", "stop_gradient", "optimization_barrier", "convert_element_type"}


class _Mask(np.ndarray):
    """Converted bools, behind which NaN and inf give 0."""


def in_steps(function, *arrays, dtype=None, seed=0):
    """One primitive at a time, which seldom has to compile. With `dtype`, it has such errors."""
    with making_reference():
        arrays = [np.float64(a) if jnp.issubdtype(a.dtype, jnp.floating) else a for a in arrays]
        closed = jax.make_jaxpr(function)(*arrays)
        with np.errstate(all="ignore"):
            return _run(closed, arrays, lambda name, value: _disturbed(name, value, dtype, seed))


def _disturbed(name, value, dtype, seed):
    """Equal results of one operation get equal errors, and exact ones none."""
    if dtype is None or value.dtype != np.float64 or name in _EXACT | _MOVES:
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


def _run(closed, operands, finish):
    jaxpr = closed if isinstance(closed, jax.extend.core.Jaxpr) else closed.jaxpr
    given = [*getattr(closed, "consts", ()), *operands]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atoms):
        return [
            np.asarray(a.val, a.aval.dtype) if isinstance(a, Literal) else values[a] for a in atoms
        ]

    for equation in jaxpr.eqns:
        results = _apply(equation, read(equation.invars), finish)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _apply(equation, operands, finish):
    name, params = equation.primitive.name, equation.params
    if name == "cond":
        return _run(params["branches"][int(operands[0])], operands[1:], finish)
    if name == "scan":
        return _scan(equation, operands, finish)
    if body := params.get("jaxpr") or params.get("call_jaxpr"):
        return _run(body, operands, finish)
    if name == "mul" and (masks := [a for a in operands if isinstance(a, _Mask)]):
        return [np.where(masks[0] == 0, 0, np.asarray(operands[0] * operands[1]))]
    if name == "convert_element_type" and operands[0].dtype == bool:
        return [np.asarray(operands[0]).astype(params["new_dtype"]).view(_Mask)]
    results = jax.tree.leaves(equation.primitive.bind(*map(_on_host, operands), **params))
    return [finish(name, _on_host(result)) for result in results]


def _on_host(array):
    return array if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else np.asarray(array)


def _scan(equation, operands, finish):
    body, order = equation.params["jaxpr"], -1 if equation.params["reverse"] else 1
    end = sum(a.ndim == own.ndim for a, own in zip(operands, body.in_avals, strict=True))
    count = sum(
        v.aval.ndim == own.ndim for v, own in zip(equation.outvars, body.out_avals, strict=True)
    )
    carried, rows = operands[end - count : end], []
    for step in range(equation.params["length"])[::order]:
        own = [*operands[: end - count], *carried, *(a[step] for a in operands[end:])]
        results = _run(body, own, finish)
        carried = results[:count]
        rows.append(results[count:])
    return [*carried, *map(np.stack, zip(*rows[::order], strict=True))]
