"""Takes XLA's sums of half types in float32. It rounds after every term, so 4,096 ones make 256."""

import math
from functools import cache, lru_cache, partial, reduce
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from jax_gradops._dropin.equation import Equation
from jax_gradops._dropin.jaxprs import unwrapped
from jax_gradops._dropin.translation import choose
from jax_gradops._ops.pool.xla_time import MOST_SLICES
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, rewrite, types_of
from jax_gradops._program.takeovers import traced, write_out
from jax_gradops._program.views import is_reshape

_HALF_TYPES = (jnp.bfloat16, jnp.float16)
_SCATTERS = {"scatter-add": lax.add, "scatter-sub": lax.sub}
# XLA stores the terms of a sum that has more than this along any axis.
_MOST_STREAMED_TERMS = 32


def widen_divisors(graph: Graph) -> Graph:
    """The gradient of a maximum divides by the number of ties, which float16 may not hold."""

    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if equation.primitive is not primitives.div_p or not _has_type(equation, jnp.float16):
            return None
        if not (total := editor.producer(equation.invars[1], primitives.reduce_sum_p)):
            return None
        dividend = editor.convert(equation.invars[0], "float32")
        quotient = editor.repeat(equation, dividend, _widened(editor, total), dtype="float32")
        return [editor.convert(quotient, jnp.float16)]

    return rewrite(graph, rule)


def widen_half_sums(graph: Graph, may_reshape: bool) -> Graph:
    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if may_reshape and (sliced := _as_slices(editor, equation)):
            return sliced
        if not (_has_type(equation, *_HALF_TYPES) and _is_sum(equation)):
            return None
        if may_reshape and equation.primitive is primitives.reduce_sum_p:
            run = _fixed(_streamed_sum, tuple(equation.params["axes"]))
            return write_out(editor, traced(run, types_of(equation.invars)), equation.invars)
        if may_reshape and _adds_few_rows(equation):
            clips = equation.params["mode"] == lax.GatherScatterMode.CLIP
            run = _fixed(_add_rows, equation.primitive.name == "scatter-sub", clips)
            return write_out(editor, traced(run, types_of(equation.invars)), equation.invars)
        return [editor.convert(_widened(editor, equation), equation.outvars[0].aval.dtype)]

    return rewrite(graph, rule)


def _as_slices(editor: Editor, window: JaxprEqn) -> list[Value] | None:
    """For a short window over a half type. XLA would store its whole operand in float32."""
    if window.primitive is not primitives.reduce_window_sum_p:
        return None
    (x,), params, dtype = window.invars, window.params, window.outvars[0].aval.dtype
    if dtype == np.float32 and (widening := editor.producer(x, primitives.convert_element_type_p)):
        (x,) = widening.invars
    is_short = math.prod(params["window_dimensions"]) <= MOST_SLICES
    is_empty = not (x.aval.size and window.outvars[0].aval.size)
    if x.aval.dtype not in _HALF_TYPES or not is_short or is_empty:
        return None
    run = _fixed(_sum_of_slices, tuple(params.items()), window.outvars[0].aval.shape, dtype)
    return write_out(editor, traced(run, (x.aval,)), [x])


def _has_type(equation: JaxprEqn, *dtypes: Any) -> bool:
    return any(getattr(value.aval, "dtype", None) in dtypes for value in equation.outvars)


def _is_sum(equation: JaxprEqn) -> bool:
    match equation.primitive.name:
        case "reduce_sum":
            return not is_reshape(equation)
        case "cumsum":
            return True
        case "scatter-add" | "scatter-sub":
            is_one_index = math.prod(equation.invars[1].aval.shape[:-1]) == 1
            return not (equation.params["unique_indices"] or is_one_index)
        case "reduce_window_sum":
            # A takeover widens those that it could serve, even where it leaves them to XLA.
            return isinstance(choose("cpu", Equation.from_jaxpr(equation)), str)
    return False


def _adds_few_rows(equation: JaxprEqn) -> bool:
    """Whether it scatters whole rows to a far larger table, as an embedding's gradient does."""
    if equation.primitive.name not in _SCATTERS:
        return False
    table, indices, rows = types_of(equation.invars)
    row_axes = tuple(range(indices.ndim - 1, rows.ndim))
    by_rows = equation.params["dimension_numbers"] == (row_axes, (0,), (0,), (), ())
    is_whole = rows.shape[indices.ndim - 1 :] == table.shape[1:]
    return by_rows and is_whole and 0 < 4 * rows.size < table.size and table.shape[0] < 2**31 - 1


def _widened(editor: Editor, equation: JaxprEqn) -> Value:
    dtype = equation.outvars[0].aval.dtype
    operands = (
        editor.convert(v, "float32") if v.aval.dtype == dtype else v for v in equation.invars
    )
    combine = _SCATTERS.get(equation.primitive.name)
    params = {"update_jaxpr": _in_float32(combine)} if combine else {}
    return editor.repeat(equation, *operands, dtype="float32", **params)


@cache
def _in_float32(combine: Any) -> Any:
    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    return unwrapped(jax.make_jaxpr(combine)(scalar, scalar))


# Equal arguments give one function, which `traced` can then know again.
_fixed = lru_cache(maxsize=4096)(partial)


def _sum_of_slices(items: Any, shape: tuple[int, ...], dtype: Any, x: jax.Array) -> jax.Array:
    params = dict(items)
    strides, gaps = params["window_strides"], np.subtract(params["base_dilation"], 1)
    lows = np.array([low for low, _ in params["padding"]])
    sizes, spans = x.shape + (np.array(x.shape) - 1) * gaps, (np.array(shape) - 1) * strides + 1
    terms = []
    for tap in product(*map(range, params["window_dimensions"])):
        # Each tap pads for itself, since XLA would store a padded array that several read.
        before = lows - np.multiply(tap, params["window_dilation"])
        edges = np.stack([before, spans - sizes - before, gaps], 1).tolist()
        padded = lax.pad(x, x.dtype.type(0), list(map(tuple, edges)))
        terms.append(lax.slice(padded, [0] * x.ndim, padded.shape, strides))
    return reduce(lax.add, (term.astype("float32") for term in terms)).astype(dtype)


def _add_rows(
    subtracts: bool, clips: bool, table: jax.Array, indices: jax.Array, rows: jax.Array
) -> jax.Array:
    """Widens only the rows of the table that change."""
    count, places = len(table), indices.ravel()
    places = places.astype("int32") if places.dtype.itemsize < 4 else places
    places = jnp.clip(places, 0, count - 1) if clips else jnp.where(places < 0, count, places)
    # Not `jnp.unique`, whose primitives newer releases of JAX cannot lower this late.
    places, order = lax.sort_key_val(places, lax.iota("int32", places.size))
    groups = lax.cumsum((places != jnp.roll(places, 1)).astype("int32")) % places.size
    terms = rows.reshape(-1, *table.shape[1:])[order].astype("float32")
    sums = jnp.zeros_like(terms).at[groups].add(-terms if subtracts else terms)
    totals = table.at[places].get(mode="clip").astype("float32") + sums[groups]
    return table.at[places].set(totals.astype(table.dtype), mode="drop")


def _streamed_sum(axes: tuple[int, ...], terms: jax.Array) -> jax.Array:
    """Adds short runs first, so that XLA need not store all the terms in float32."""
    runs = [
        (n, a) for a in axes for n in range(1, _MOST_STREAMED_TERMS + 1) if terms.shape[a] % n == 0
    ]
    length, axis = max(runs, key=lambda run: run[0])
    before, size, after = terms.shape[:axis], terms.shape[axis], terms.shape[axis + 1 :]
    wide = terms.astype("float32").reshape(*before, size // length, length, *after)
    # XLA would give a plain addition to its library, which needs the terms in memory.
    sums = lax.reduce(wide, np.float32(0), lambda a, b: a - (-b), [axis + 1])
    return lax.reduce_sum(sums, axes).astype(terms.dtype)
