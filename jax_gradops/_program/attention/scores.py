"""Finds, round a softmax, the values that exist for each query and key, or for each query.

An attention has *axes* of its own: those of its batch, then the queries, then the keys. A value is
known by its step along each, so reshapes and transposes mean nothing.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from jax import lax

from jax_gradops._core.jax_internals import is_annotated
from jax_gradops._dropin.vocabulary import is_understood
from jax_gradops._program.codegen.instructions import FLOATS, is_elementwise, is_reduction
from jax_gradops._program.ir.graph import GIVEN, Node, Value
from jax_gradops._program.ir.strides import View, strided, strides_of, views_behind
from jax_gradops._program.ir.views import before_reshapes, is_reshape, long_axes, result_axes

Steps = tuple[int, ...]
QUERIES, KEYS = -2, -1

# Shorter rows do not fill a loop's strip.
LEAST_KEYS = LEAST_QUERIES = 16
# A task takes one matrix, so few long ones are cut along their queries, into parts of this many.
_WANTED_MATRICES, _LEAST_PART = 16, 96
# How many nodes may stand between a product and the scores.
_MOST_SEARCHED = 24
_ALGORITHMS = {
    "bfloat16": lax.DotAlgorithmPreset.BF16_BF16_F32,
    "float16": lax.DotAlgorithmPreset.F16_F16_F32,
}


@dataclass(eq=False)
class Scores:
    sizes: tuple[int, ...]
    steps: dict[Value, Steps] = field(default_factory=dict)

    def view(self, value: Value) -> View:
        return strided(value, self.sizes, self.steps[value])


def find_scores(total: Node) -> Scores | None:
    """Given the sum of a softmax."""
    if total.kind != "reduce_sum" or not is_reduction(total):
        return None
    terms = total.operands[0]
    keys = [axis for axis in long_axes(terms.shape) if axis in total.params["axes"]]
    if len(keys) != 1 or not terms.size or not _is_exponential(terms):
        return None
    order = [*(axis for axis in long_axes(terms.shape) if axis not in keys), *keys]
    axes = [(terms.shape[axis], strides_of(terms.shape)[axis]) for axis in order]
    for product in _products_behind(strided(terms, *zip(*axes, strict=True))):
        if named := _with_queries(axes, product):
            return _scores_of(terms, named)
    return None


def _is_exponential(value: Value) -> bool:
    node = before_reshapes(value).producer
    if node.kind in ("convert_element_type", "select_n") and node.operands[-1].size == value.size:
        return _is_exponential(node.operands[-1])
    return node.kind == "exp"


def _scores_of(terms: Value, axes: list[tuple[int, int]]) -> Scores | None:
    scores = Scores(tuple(size for size, _ in axes))
    _spread(scores, strided(terms, scores.sizes, [step for _, step in axes]))
    # A mask may cut an axis of the batch in two, as that of shifted windows does.
    for value in (own for own in scores.steps if is_elementwise(own.producer)):
        for operand in filter(None, operands_of(scores.view(value))):
            *_, first = views_behind(operand)
            for axis, loops in enumerate(first.axes[:QUERIES]):
                if len(loops) > 1 and first.source.size < terms.size:
                    (size, step), (inner, _) = axes[axis], loops[-1]
                    parts = [(size // inner, step * inner), (inner, step)]
                    return _scores_of(terms, [*axes[:axis], *parts, *axes[axis + 1 :]])
    return scores if terms in scores.steps else None


def is_product(node: Node) -> bool:
    """Also with the algorithm that `jax.nn` asks of half types, which float32 is no worse than."""
    if node.primitive is not lax.dot_general_p or is_annotated(node.equation):
        return False
    named = [_ALGORITHMS.get(value.dtype.name, False) for value in node.operands]
    plain = {**node.params, "precision": None}
    is_usual = node.params["precision"] in named and is_understood(node.primitive, plain)
    return node.kind == "dot_general" or is_usual


def _with_queries(axes: list[tuple[int, int]], product: View) -> list[tuple[int, int]] | None:
    """The softmax's axes in an attention's order. The queries are what the keys' factor lacks."""
    factors = factors_of(product)
    with_keys = [own for own in factors if own and own.steps and own.steps[KEYS]]
    if len(with_keys) != 1 or not (steps := with_keys[0].steps) or all(steps):
        return None
    queries, step = own = max(axis for axis, own in zip(axes, steps, strict=True) if not own)
    batch = [axis for axis in axes[:-1] if axis != own]
    # Each part has its own gradient of the keys, which must stay far smaller than its scores.
    node = product.source.producer
    depth = math.prod(node.operands[0].shape[a] for a in node.params["dimension_numbers"][0][0])
    most = min(
        _WANTED_MATRICES // math.prod(size for size, _ in batch),
        queries // max(_LEAST_PART, 4 * depth),
    )
    parts = next((count for count in range(most, 1, -1) if queries % count == 0), 1)
    batch += [(parts, step * queries // parts)] * (parts > 1 or not batch)
    is_large = queries >= LEAST_QUERIES and axes[KEYS][0] >= LEAST_KEYS
    return [*batch, (queries // parts, step), axes[KEYS]] if is_large else None


def along(view: View, target: Value, axes: Sequence[int | None]) -> View | None:
    """In another array, given which axis each of the present one's is there."""
    strides = strides_of(target.shape)
    steps = (0 if axis is None else strides[axis] for axis in axes)
    return view.moved(target, zip(view.source.shape, steps, strict=True))


def factors_of(result: View) -> list[View | None]:
    product = result.source.producer
    axes = result_axes(product)
    return [along(result, v, [own.get(i) for own in axes]) for i, v in enumerate(product.operands)]


def operands_of(result: View) -> list[View | None]:
    """Of an elementwise node."""
    rank = range(result.source.ndim)
    operands = result.source.producer.operands
    return [along(result, value, rank if value.ndim else [None] * len(rank)) for value in operands]


def _products_behind(view: View) -> Iterator[View]:
    """Those that only elementwise nodes and moves part from a view of all scores."""
    pending, size = [view], view.source.size
    for count, start in enumerate(pending):
        *_, own = views_behind(start)
        node = own.source.producer
        if count > _MOST_SEARCHED or own.source.size != size or not all(own.steps or [0]):
            continue
        if is_elementwise(node):
            pending += filter(None, operands_of(own))
        elif is_product(node) and _is_of_activations(node):
            yield own


def _is_of_activations(product: Node) -> bool:
    """Otherwise it is a classifier's last layer, whose one weight gradient would be one task."""
    values = (*product.operands, product.result)
    if not FLOATS.issuperset(value.dtype for value in values):
        return False
    return bool(product.params["dimension_numbers"][1][0]) or not any(map(_is_weights, values[:2]))


def _is_weights(value: Value) -> bool:
    while (value := before_reshapes(value)).producer.kind in ("transpose", "convert_element_type"):
        value = value.producer.operands[0]
    return value.producer.kind == GIVEN


def _spread(scores: Scores, terms: View) -> None:
    """From the products on. A node that is reached may lead back to more, as in a gradient."""
    pending = list(_products_behind(terms))
    for view in pending:
        if (steps := view.steps) is None or view.source in scores.steps:
            continue
        scores.steps[view.source] = steps
        if is_elementwise(view.source.producer) and steps[KEYS]:
            others = (own for own in operands_of(view) if own and own.source not in scores.steps)
            pending += (product for own in others for product in _products_behind(own))
        pending += filter(None, (after(view, reader) for reader in view.source.readers))


def after(view: View, reader: Node) -> View | None:
    """The reader's result, if that is for the same queries."""
    value, steps = view.source, view.steps or ()
    rank = range(value.ndim)
    if is_reshape(reader) or (is_elementwise(reader) and reader.result.size == value.size):
        return view._replace(source=reader.result)
    if reader.kind == "transpose":
        return along(view, reader.result, list(map(reader.params["permutation"].index, rank)))
    if is_reduction(reader):
        kept = [axis for axis in rank if axis not in reader.params["axes"]]
        own = along(view, reader.result, [kept.index(a) if a in kept else None for a in rank])
        if not (own and own.steps and reader.result.size * view.axes[KEYS][0][0] == value.size):
            return None
        return own if steps[KEYS] and not own.steps[KEYS] else None
    if reader.kind == "broadcast_in_dim":
        return _with_keys(view, reader.result, reader.params["broadcast_dimensions"])
    return _with_keys(view, reader.result, rank) if is_elementwise(reader) else None


def _with_keys(view: View, result: Value, axes: Sequence[int]) -> View | None:
    """A value for each query, broadcast along the keys."""
    ((keys, step),), own = view.axes[KEYS], along(view, result, axes)
    had = {axis for axis, size in zip(axes, view.source.shape, strict=True) if size > 1}
    new = [axis for axis in long_axes(result.shape) if axis not in had]
    if step or not own or [result.shape[axis] for axis in new] != [keys]:
        return None
    return own._replace(axes=(*own.axes[:KEYS], [(keys, strides_of(result.shape)[new[0]])]))
