"""Orders an attention's terms as products and loops, and gives their results buffers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_gradops._ops.loop.code import MOST_INSTRUCTIONS, MOST_OPERANDS, MOST_RESULTS, Code, Op
from jax_gradops._ops.product_chain.primitives import MOST_LINKS, Kind, Link
from jax_gradops._program.attention.terms import Output, Term, UnfitError, terms_in
from jax_gradops._program.codegen import instructions
from jax_gradops._program.ir.views import is_widening


class Factor(NamedTuple):
    """One of the two of a product that makes scores, or that of an output."""

    owner: Term | int
    place: int = 0


# What a link reads or writes. A term is in memory or inner, and a number is an output's place.
Array = Term | Factor | int


class Draft(NamedTuple):
    link: Link
    operands: list[Array]
    results: list[Array]


class Links:
    """There is a loop for each level. It stores what products and later loops read."""

    def __init__(self, outputs: Sequence[Output]) -> None:
        self.drafts: list[Draft] = []
        self._stored: set[Term] = set()
        terms = terms_in(outputs)
        for level in range(max(output.term.level for output in outputs) + 1):
            due = {i: own for i, own in enumerate(outputs) if own.term.level == level}
            reductions = [term for term in terms if term.level == level + 1 and term.is_reduction]
            factors = [own.term for own in due.values() if own.product]
            stored = *reductions, *_needed_later(terms, level, factors), *factors
            wanted: dict[Array, Term] = {term: term for term in stored}
            narrow: dict[Array, Term] = {}
            for i, own in due.items():
                if not own.product:
                    (wanted if own.result.axes[-1][0][1] else narrow)[i] = own.term
            self._add_loop(wanted)
            self._add_loop(narrow)
            for i, own in due.items():
                if own.product:
                    sums_keys = own.result.axes[-2][0][1] == 0
                    kind = Kind.PRODUCT if sums_keys else Kind.SUM_OF_PRODUCTS
                    self.drafts.append(Draft(Link(kind, (), ()), [own.term, Factor(i)], [i]))
        if len(self.drafts) > MOST_LINKS:
            raise UnfitError

    def _add_scores(self, term: Term) -> None:
        if term not in self._stored:
            link = Link(Kind.PRODUCT, (), ())
            self.drafts.append(Draft(link, [Factor(term, 0), Factor(term, 1)], [term]))
            self._stored.add(term)

    def _add_loop(self, wanted: dict[Array, Term]) -> None:
        for term in (own for key, own in wanted.items() if key is own and own.node and own.views):
            self._add_scores(term)
        wanted = {key: own for key, own in wanted.items() if key not in self._stored}
        code, places = Code(), dict[Term, int]()

        def compute(term: Term) -> int:
            """Rounded to its type, so that it equals a stored copy."""
            place = unrounded(term)
            return instructions.rounded(code, place, term.node.result.dtype) if term.node else place

        def unrounded(term: Term) -> int:
            if term in places:
                return places[term]
            if term.node and term.views:
                self._add_scores(term)
            if term.views or term in self._stored:
                place = code.read(term)
            elif term.node is None:
                place = code(Op.CONSTANT, term.bits)
            elif term.node.kind == "div" and term.has_keys and term.inputs[1].is_sum:
                scores, total = map(compute, term.inputs)
                place = code(Op.MULTIPLY, scores, code(Op.DIVIDE, code.number(1), total))
            else:
                # As in XLA, what is widened at once is not rounded first; unless it was converted.
                inputs = map(unrounded if is_widening(term.node) else compute, term.inputs)
                is_conversion = term.node.kind == "convert_element_type"
                dtype = term.node.result.dtype if is_conversion else np.dtype("float32")
                place = instructions.write(code, term.node, list(inputs), dtype)
            return places.setdefault(term, place)

        pairs = [(own, key is own and own.is_reduction) for key, own in wanted.items()]
        values = tuple(
            compute(own.inputs[0]) if reduces else unrounded(own) for own, reduces in pairs
        )
        maxima = (i for i, (own, reduces) in enumerate(pairs) if reduces and not own.is_sum)
        has_too_many = len(code.operands) > MOST_OPERANDS or len(values) > MOST_RESULTS
        if has_too_many or len(code) > MOST_INSTRUCTIONS:
            raise UnfitError
        if wanted:
            link = Link(Kind.LOOP, (), (), code.integers(), values, tuple(maxima))
            self.drafts.append(Draft(link, code.operands, list(wanted)))
            self._stored.update(key for key in wanted if isinstance(key, Term))

    def inner_arrays(self) -> tuple[dict[Term, int], list[bool]]:
        """Each stored term's buffer, and which of those have the keys. Wide ones are used again."""
        last_read = {own: i for i, draft in enumerate(self.drafts) for own in draft.operands}
        places: dict[Term, int] = {}
        holders: list[Term] = []
        for i, (link, _, results) in enumerate(self.drafts):
            for term in (own for own in results if isinstance(own, Term)):
                # A loop may overwrite what it reads.
                end = i + (link.kind is Kind.LOOP)
                free = (n for n, own in enumerate(holders) if own.has_keys and last_read[own] < end)
                place = places[term] = next(free, len(holders)) if term.has_keys else len(holders)
                holders[place : place + 1] = [term]
        return places, [own.has_keys for own in holders]


def _needed_later(terms: Sequence[Term], level: int, stored: Sequence[Term]) -> list[Term]:
    """This level's functions, such as `exp`, that a later loop would compute again."""
    needed = {term for term in terms if term.level > level}
    functions = []
    for term in reversed(terms):
        if term in needed and not (term.is_reduction or term in stored):
            is_function = term.has_keys and term.node and term.node.kind in instructions.FUNCTIONS
            if is_function and term.level == level:
                functions.append(term)
            else:
                needed.update(term.inputs)
    return functions[::-1]
