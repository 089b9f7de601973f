"""Takes XLA's sums of half types in float32. It rounds after every term, so 4,096 ones make 256.

`widen_sum` would do for all. The rules before it spare XLA a float32 copy of a large array.
"""

import math
from functools import cache, reduce
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gradops._dropin.jaxprs import unwrapped
from jax_gradops._dropin.translation import choose
from jax_gradops._ops.pool.xla_time import MOST_SLICES
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Node, Value
from jax_gradops._program.ir.patterns import Op, rule
from jax_gradops._program.ir.views import is_reshape
from jax_gradops._program.rewrites.takeovers import equation_of

_HALF_TYPES = (jnp.bfloat16, jnp.float16)
_SCATTERS = {"scatter-add": lax.add, "scatter-sub": lax.sub}
# XLA stores the terms of a sum that has more than this along any axis.
_MOST_STREAMED_TERMS = 32


def _rounds_terms(node: Node) -> bool:
    if node.result.dtype not in _HALF_TYPES or is_reshape(node):
        return False
    if node.kind in _SCATTERS:
        is_one_index = math.prod(node.operands[1].shape[:-1]) == 1
        return not (node.params["unique_indices"] or is_one_index)
    # A takeover widens the window sums that it could serve, even where it leaves them to XLA.
    return node.kind != "reduce_window_sum" or isinstance(choose("cpu", equation_of(node)), str)


@rule(Op("reduce_window_sum", "x"))
def add_slices(build: Builder, window: Node, x: Value) -> Value | None:
    """For a short window."""
    y, params = window.result, window.params
    if y.dtype == np.float32 and x.producer.kind == "convert_element_type":
        (x,) = x.producer.operands
    is_short = math.prod(params["window_dimensions"]) <= MOST_SLICES
    if x.dtype not in _HALF_TYPES or not (is_short and x.size and y.size):
        return None
    return build.call(_sum_of_slices, [x], tuple(params.items()), y.shape, y.dtype)


@rule(Op("reduce_sum", "terms", where=_rounds_terms))
def add_short_runs_first(build: Builder, total: Node, terms: Value) -> Value:
    return build.call(_sum_of_runs, [terms], tuple(total.params["axes"]))


@rule(Op("scatter-add scatter-sub", where=_rounds_terms))
def widen_changed_rows(build: Builder, scatter: Node) -> Value | None:
    """For whole rows that are added to a far larger table, as in an embedding's gradient."""
    table, indices, rows = scatter.operands
    row_axes = tuple(range(indices.ndim - 1, rows.ndim))
    by_rows = scatter.params["dimension_numbers"] == (row_axes, (0,), (0,), (), ())
    is_whole = rows.shape[indices.ndim - 1 :] == table.shape[1:]
    if not (by_rows and is_whole and 0 < 4 * rows.size < table.size and table.shape[0] < 2**31 - 1):
        return None
    clips = scatter.params["mode"] == lax.GatherScatterMode.CLIP
    return build.call(_add_rows, scatter.operands, scatter.kind == "scatter-sub", clips)


@rule(
    Op("reduce_sum cumsum reduce_window_sum scatter-add scatter-sub", where=_rounds_terms),
    needs=Freedom.KEEP_SHAPES,
)
def widen_sum(build: Builder, total: Node) -> Value:
    dtype, combine = total.result.dtype, _SCATTERS.get(total.kind)
    operands = (build.convert(v, "float32") if v.dtype == dtype else v for v in total.operands)
    params = {"update_jaxpr": _in_float32(combine)} if combine else {}
    return build.convert(build.again(total, *operands, dtype="float32", **params), dtype)


RULES = add_slices, add_short_runs_first, widen_changed_rows, widen_sum


@cache
def _in_float32(combine: Any) -> Any:
    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    return unwrapped(jax.make_jaxpr(combine)(scalar, scalar))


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


def _sum_of_runs(axes: tuple[int, ...], terms: jax.Array) -> jax.Array:
    runs = [
        (n, a) for a in axes for n in range(1, _MOST_STREAMED_TERMS + 1) if terms.shape[a] % n == 0
    ]
    length, axis = max(runs, key=lambda run: run[0])
    before, size, after = terms.shape[:axis], terms.shape[axis], terms.shape[axis + 1 :]
    wide = terms.astype("float32").reshape(*before, size // length, length, *after)
    # XLA would give a plain addition to its library, which needs the terms in memory.
    sums = lax.reduce(wide, np.float32(0), lambda a, b: a - (-b), [axis + 1])
    return lax.reduce_sum(sums, axes).astype(terms.dtype)
