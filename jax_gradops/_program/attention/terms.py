"""Says how an attention's results follow from arrays in memory, as a tree of *terms*."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jax_gradops._program.attention.scores import (
    KEYS,
    QUERIES,
    Scores,
    after,
    along,
    factors_of,
    is_product,
    operands_of,
)
from jax_gradops._program.codegen import instructions
from jax_gradops._program.ir.graph import Node, Value
from jax_gradops._program.ir.strides import View, strides_of, views_behind, walk_behind
from jax_gradops._program.ir.views import constant_of, free_axes, is_reshape, result_axes
from jax_gradops._program.ir.walks import merged


class UnfitError(Exception):
    """A product chain cannot run this attention."""


@dataclass(eq=False)
class Term:
    """Without a node, it is a view of an array in memory, or a constant."""

    node: Node | None = None
    inputs: Sequence["Term"] = ()
    # Of a product, those of the queries and of the keys. Each has a last axis that is summed over.
    views: Sequence[View] = ()
    bits: int = 0
    has_keys: bool = False
    is_sum: bool = False

    def __post_init__(self) -> None:
        self.is_reduction = self.node is not None and instructions.is_reduction(self.node)
        # How many passes over a row must have ended before it is known.
        self.level: int = self.is_reduction + max((own.level for own in self.inputs), default=0)


class Output(NamedTuple):
    """A term that is stored, or its product with a factor. Both views then have one more axis."""

    term: Term
    result: View
    product: Node | None = None
    factor: View | None = None


class Terms:
    def __init__(self, scores: Scores) -> None:
        self.scores = scores
        self._terms: dict[Value, Term] = {}
        self.outputs = [own for value in scores.steps for own in self._outputs_of(value)]

    def _outputs_of(self, value: Value) -> Iterator[Output]:
        view, is_stored = self.scores.view(value), False
        for reader in dict.fromkeys(value.readers):
            if is_product(reader) and (output := self._product_of(view, reader)):
                yield output
            elif is_product(reader) or not self.scores.steps.keys() & set(reader.results):
                is_stored = True
        if is_stored:
            yield Output(self._term(view), view)

    def _product_of(self, scores: View, product: Node) -> Output | None:
        side = product.operands.index(scores.source)
        other, made = product.operands[1 - side], result_axes(product)
        dtypes = {other.dtype, scores.source.dtype, product.result.dtype}
        if other in self.scores.steps or not dtypes <= instructions.FLOATS or not other.size:
            return None
        numbers = product.params["dimension_numbers"]
        in_other = {a: b for own in numbers for a, b in zip(own[side], own[1 - side], strict=True)}
        in_result = {own[side]: axis for axis, own in enumerate(made) if side in own}
        rank, free = range(scores.source.ndim), free_axes(product, 1 - side)
        factor = _with_axis(along(scores, other, list(map(in_other.get, rank))), free)
        new_axes = [axis for axis, own in enumerate(made) if side not in own]
        result = _with_axis(along(scores, product.result, list(map(in_result.get, rank))), new_axes)
        if not (factor and result and self._term(scores).has_keys):
            return None
        given, kept = (_has_queries_and_keys(view) for view in (factor, result))
        is_plain = {given, kept} == {(True, False), (False, True)}
        return Output(self._term(scores), _last_form(result), product, factor) if is_plain else None

    def _term(self, view: View | None) -> Term:
        if view is None or view.steps is None:
            raise UnfitError
        value = view.source
        if value not in self.scores.steps:
            constant = constant_of(value)
            if constant is not None:
                return Term(bits=instructions.bits_of(constant))
            *_, first = views_behind(view)
            return Term(views=[view], has_keys=bool(first.steps is None or first.steps[KEYS]))
        if view.steps != self.scores.steps[value]:  # As in `scores + scores.T`
            raise UnfitError
        if value not in self._terms:
            self._terms[value] = self._computed(view, value.producer)
        return self._terms[value]

    def _computed(self, view: View, node: Node) -> Term:
        if behind := walk_behind(view.source):
            return self._term(view.moved(node.operands[0], *behind))
        if is_product(node):
            summed = node.params["dimension_numbers"][0]
            found = map(_with_axis, factors_of(view), summed)
            factors = {_has_queries_and_keys(own): own for own in found if own and own.source.size}
            if factors.keys() != {(True, False), (False, True)}:
                raise UnfitError
            return Term(node, views=[factors[True, False], factors[False, True]], has_keys=True)
        if instructions.is_reduction(node):
            terms = self._term(self.scores.view(node.operands[0]))
            if not terms.has_keys:
                raise UnfitError
            return Term(node, [terms], is_sum=node.kind == "reduce_sum")
        inputs = list(map(self._term, operands_of(view)))
        return Term(node, inputs, has_keys=any(own.has_keys for own in inputs))


def _with_axis(view: View | None, axes: Sequence[int]) -> View | None:
    """With one more, which runs through these axes of its array. None unless all are strided."""
    if view is None:
        return None
    shape = view.source.shape
    own = view._replace(axes=(*view.axes, merged((shape[a], strides_of(shape)[a]) for a in axes)))
    return own if own.steps else None


def _has_queries_and_keys(matrices: View) -> tuple[bool, bool]:
    steps = (matrices.steps or ())[:-1]
    return steps[QUERIES] > 0, steps[KEYS] > 0


def _last_form(view: View) -> View:
    """After the transposes that only it goes through."""
    while len(readers := view.source.readers) == 1:
        is_move = readers[0].kind == "transpose" or is_reshape(readers[0])
        later = after(view, readers[0]) if is_move else None
        if later is None or later.steps is None:
            break
        view = later
    return view


def with_saved_rows(scores: Scores, groups: Sequence[list[Output]]) -> list[list[Output]]:
    """For chains that run in this order: the first to need a row's sum or maximum stores it."""
    saved: dict[Term, Term] = {}
    chains: list[list[Output]] = []

    def reading(term: Term, known: dict[Term, Term]) -> Term:
        if term not in known:
            known[term] = replace(term, inputs=[reading(own, known) for own in term.inputs])
        return known[term]

    for place, group in enumerate(groups):
        known = dict(saved)
        chains.append([own._replace(term=reading(own.term, known)) for own in group])
        stored = {own.result.source for outputs in groups for own in outputs}
        for term in terms_in([own for later in groups[place + 1 :] for own in later]):
            value = term.node.result if term.node and term.is_reduction else None
            is_new = term in known and term not in saved
            # A half type would round it.
            if value and is_new and value.dtype == np.float32 and value not in stored:
                chains[-1].append(Output(known[term], scores.view(value)))
                saved[term] = Term(views=[scores.view(value)], is_sum=term.is_sum)
    return chains


def terms_in(outputs: Sequence[Output]) -> list[Term]:
    """Each after its inputs."""
    found: dict[Term, None] = {}

    def add(term: Term) -> None:
        if term not in found:
            for own in term.inputs:
                add(own)
            found[term] = None

    for output in outputs:
        add(output.term)
    return list(found)
