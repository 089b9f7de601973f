"""Takes XLA's sums of half types in float32. It rounds after every term, so 4,096 ones make 256.

`widen_sum` would do for all. The other rules spare XLA a float32 copy of a large array.
"""

import math
from functools import cache, reduce
from itertools import pairwise, product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gradops._dropin.jaxprs import unwrapped
from jax_gradops._dropin.translation import choose
from jax_gradops._ops.pool.xla_time import MOST_SLICES
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import GIVEN, Freedom, Node, Value
from jax_gradops._program.ir.patterns import Op, rule
from jax_gradops._program.ir.views import before_reshapes, constant_of, is_kernel, is_reshape
from jax_gradops._program.rewrites.takeovers import equation_of
from jax_gradops._program.schedule import cost
from jax_gradops._program.schedule.streaming import bytes_of

_HALF_TYPES = (jnp.bfloat16, jnp.float16)
_SCATTERS = {"scatter-add": lax.add, "scatter-sub": lax.sub}
# XLA stores the terms of a sum that has more than this along any axis.
_MOST_STREAMED_TERMS = 32
# A longer sum of computed terms is cut into this many parts, if it has so many terms in all.
_PARTS, _LEAST_PARTED_TERMS = 8, 2**15
# The terms of a cumulative sum that each result adds up for itself.
_BLOCK = 8


def _rounds_terms(node: Node) -> bool:
    if node.result.dtype not in _HALF_TYPES or is_reshape(node):
        return False
    if node.kind in _SCATTERS:
        is_one_index = math.prod(node.operands[1].shape[:-1]) == 1
        return not (node.params["unique_indices"] or is_one_index)
    # A takeover widens the window sums that it could serve, even where it leaves them to XLA.
    return node.kind != "reduce_window_sum" or isinstance(choose("cpu", equation_of(node)), str)


@rule(Op("reduce_window_sum", "spread"))
def repeat_lone_terms(build: Builder, window: Node, spread: Value) -> Value | None:
    """In the gradient of windows that lie side by side, each sum has one term amid zeros."""
    pad, params, y = spread.producer, window.params, window.result
    if pad.kind != "pad" or constant_of(pad.operands[1]) != 0 or not y.size:
        return None
    terms, taps = pad.operands[0], tuple(params["window_dimensions"])
    is_half = any(v.dtype in _HALF_TYPES for v in (terms, *terms.producer.operands))
    steps = (*params["window_strides"], *params["base_dilation"], *params["window_dilation"])
    lows, highs, gaps = np.transpose(pad.params["padding_config"])
    is_plain = set(steps) == {1} and not np.any(params["padding"])
    if not (is_half and is_plain and terms.size and tuple(gaps + 1) == taps):
        return None
    edges = np.stack([lows - gaps, highs - gaps, 0 * gaps], 1).tolist()
    return build.call(_repeated, [terms], taps, tuple(map(tuple, edges)))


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
def add_parts_first(build: Builder, total: Node, terms: Value) -> Value | None:
    """For float16 terms that XLA computes: it vectorises no reduction that also widens them."""
    source = before_reshapes(terms).producer
    if terms.dtype != np.float16 or total.twins or source.kind == GIVEN or is_kernel(source):
        return None
    if terms.size < _LEAST_PARTED_TERMS or build.graph.shards:
        return None
    return build.call(_sum_of_parts, [terms], tuple(total.params["axes"]))


@rule(Op("reduce_sum", "terms", where=_rounds_terms))
def add_short_runs_first(build: Builder, total: Node, terms: Value) -> Value | None:
    if build.graph.shards:  # XLA's all-reduce takes only a plain addition.
        return None
    return build.call(_sum_of_runs, [terms], tuple(total.params["axes"]))


@rule(Op("cumsum", "terms", where=_rounds_terms))
def accumulate_blocks(build: Builder, total: Node, terms: Value) -> Value | None:
    # Otherwise XLA stores two arrays of twice the size.
    if total.twins or build.graph.shards or 4 * bytes_of(terms) <= cost.FREE_BYTES:
        return None
    return build.call(_cumsum_of_blocks, [terms], total.params["axis"], total.params["reverse"])


@rule(Op("scatter-add scatter-sub", where=_rounds_terms))
def widen_changed_rows(build: Builder, scatter: Node) -> Value | None:
    """For whole rows that are added to a far larger table, as in an embedding's gradient."""
    table, indices, rows = scatter.operands
    row_axes = tuple(range(indices.ndim - 1, rows.ndim))
    by_rows = scatter.params["dimension_numbers"] == (row_axes, (0,), (0,), (), ())
    is_whole = rows.shape[indices.ndim - 1 :] == table.shape[1:]
    if not (by_rows and is_whole and 0 < 4 * rows.size < table.size and table.shape[0] < 2**31 - 1):
        return None
    if build.graph.shards:  # XLA would gather the rows to sort them.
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


RULES = (
    repeat_lone_terms,
    add_slices,
    add_parts_first,
    add_short_runs_first,
    accumulate_blocks,
    widen_changed_rows,
    widen_sum,
)


@cache
def _in_float32(combine: Any) -> Any:
    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    return unwrapped(jax.make_jaxpr(combine)(scalar, scalar))


def _repeated(times: tuple[int, ...], edges: Any, x: jax.Array) -> jax.Array:
    pairs = list(zip(x.shape, times, strict=True))
    copies = lax.broadcast_in_dim(x, sum(pairs, ()), range(0, 2 * x.ndim, 2))
    return lax.pad(copies.reshape([n * k for n, k in pairs]), x.dtype.type(0), edges)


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
    # XLA would give a plain addition to its library, which needs the terms in memory, and takes on
    # what follows too. These two differ, or it would merge them.
    sums = lax.reduce(wide, np.float32(0), lambda a, b: a - (-b), [axis + 1])
    return lax.reduce(sums, np.float32(0), lambda a, b: b - (-a), axes).astype(terms.dtype)


def _sum_of_parts(axes: tuple[int, ...], terms: jax.Array) -> jax.Array:
    size, axis = max((terms.shape[axis], axis) for axis in axes)
    count = _PARTS if size > _MOST_STREAMED_TERMS else size
    length = size // count
    bounds = [*range(0, count * length + 1, length), size]
    *parts, rest = (
        lax.slice_in_dim(terms, *own, axis=axis).astype("float32") for own in pairwise(bounds)
    )
    sums = reduce(lax.add, parts)
    # This changes nothing. XLA's library lacks a select, so it takes the sums and not their parts.
    sums = lax.select(sums > 0, sums, lax.min(sums, np.float32(0)))
    total = lax.reduce_sum(sums, axes)
    return (total + lax.reduce_sum(rest, axes) if rest.size else total).astype(terms.dtype)


def _cumsum_of_blocks(axis: int, reverse: bool, terms: jax.Array) -> jax.Array:
    before, size = math.prod(terms.shape[:axis]), terms.shape[axis]
    rows = terms.reshape(before, size, -1)[:, :: -1 if reverse else 1]
    length = min(size, _BLOCK)
    padded = lax.pad(rows, rows.dtype.type(0), [(0, 0, 0), (0, -size % length, 0), (0, 0, 0)])
    blocks = padded.reshape(before, -1, length, rows.shape[2])
    own = [blocks[:, :, place : place + 1].astype("float32") for place in range(length)]
    totals = lax.cumsum(reduce(lax.add, own), 1)
    sums = lax.pad(totals, np.float32(0), [(0, 0, 0), (1, -1, 0), (0, 0, 0), (0, 0, 0)])
    places = lax.broadcasted_iota("int32", blocks.shape, 2)
    for place, term in enumerate(own):
        sums += jnp.where(places >= place, term, np.float32(0))
    made = sums.astype(terms.dtype).reshape(padded.shape)[:, :size]
    return made[:, :: -1 if reverse else 1].reshape(terms.shape)
