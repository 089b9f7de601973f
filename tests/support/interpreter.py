"""Runs a program in float64 with NumPy, which takes less time than XLA needs to compile it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from support.inputs import making_reference, widened


class _Mask(np.ndarray):
    """Converted bools, behind which NaN and inf give 0, as they do under `jit`."""


def _broadcast(x, *, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x, *, start_indices, limit_indices, strides):
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _dot(a, b, *, dimension_numbers, **_):
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    of_a, shared = range(a.ndim), dict(zip(summed_b + batch_b, summed_a + batch_a, strict=True))
    of_b = [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    free = [axis for axis in (*of_a, *of_b) if axis not in shared.values()]
    return np.einsum(a, of_a, b, of_b, [*batch_a, *free], optimize=True)


_ELEMENTWISE = {
    **{name: getattr(np, name) for name in ("add", "abs", "sign", "square", "sqrt", "exp")},
    **{name: getattr(np, name) for name in ("expm1", "log", "log1p", "sin", "cos", "tanh")},
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "not": np.invert, "is_finite": np.isfinite},
    "div": lambda a, b: a / b if a.dtype.kind == "f" else np.trunc(a / b),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "select_n": lambda which, *cases: np.choose(which, cases),
    # Each result is converted to its equation's type anyway.
    **dict.fromkeys(["convert_element_type", "stop_gradient", "copy"], np.asarray),
}
# JAX runs the other primitives, one at a time.
_IN_NUMPY = {
    **{name: lambda *own, f=f, **_: f(*own) for name, f in _ELEMENTWISE.items()},
    "integer_pow": lambda x, *, y: x**y,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "dot_general": _dot,
    "reshape": lambda x, *, new_sizes, dimensions, **_: (
        x.transpose(dimensions) if dimensions else x
    ).reshape(new_sizes),
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "reduce_sum": lambda x, *, axes, **_: x.sum(axes),
    "reduce_max": lambda x, *, axes, **_: x.max(axes),
    "reduce_min": lambda x, *, axes, **_: x.min(axes),
}


def in_float64(function, *arrays, finish=lambda name, value: value):
    """`finish` may change each result of a primitive."""
    with making_reference(), np.errstate(all="ignore"):
        arrays = widened(arrays)
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arrays)
        results = _run(closed, jax.tree.leaves(arrays), finish)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(np.asarray, results))


def _run(closed, operands, finish):
    jaxpr = closed if isinstance(closed, jax.extend.core.Jaxpr) else closed.jaxpr
    given = [*map(_on_host, getattr(closed, "consts", ())), *operands]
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
    operands = [*map(_on_host, operands)]
    in_numpy = name in _IN_NUMPY and all(isinstance(a, np.ndarray) for a in operands)
    operation = _IN_NUMPY[name] if in_numpy else equation.primitive.bind
    results = zip(jax.tree.leaves(operation(*operands, **params)), equation.outvars, strict=True)
    return [finish(name, _on_host(result, var.aval.dtype)) for result, var in results]


def _on_host(array, dtype=None):
    return array if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else np.asarray(array, dtype)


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
