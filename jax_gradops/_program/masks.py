"""Turns a product with a mask into a select wherever XLA does, so NaN and inf behind it give 0.

A mask is a bool that was converted to a float. XLA's simplifier selects if it finds the conversion
right at the product. It first moves a product of two broadcasts ahead of them, and drops `* 1`. It
does not select in bfloat16, which it has widened by then. Whether it sees through a reshape, a
slice or the like depends on what is next to that, so here those always keep a mask.
"""

from collections.abc import Sequence

import numpy as np
from jax.extend.core import Literal, primitives

from jax_gradops._core.meshes import retyped
from jax_gradops._dropin.jaxprs import count_scan_operands, unwrapped
from jax_gradops._program.bodies import Body, bodies_of
from jax_gradops._program.graph import (
    Editor,
    Graph,
    JaxprEqn,
    Value,
    Var,
    rewrite,
    types_of,
    variables,
)
from jax_gradops._program.loops.operations import is_elementwise
from jax_gradops._program.views import constant_of, is_broadcast, is_reshape, long_axes, same_axes

_TYPES = (np.float32, np.float16)
# The operand that changes nothing: on the right, and for the first three also on the left.
_NEUTRAL = {"mul": 1, "add": 0, "add_any": 0, "sub": 0, "div": 1, "pow": 1}
# XLA divides by one of these, or by a broadcast, by multiplying with its reciprocal.
_INVERTED = ("sqrt", "rsqrt", "exp", "pow")
_MOVES = ("broadcast_in_dim", "transpose", "slice", "rev", "concatenate", "stack")


def select_behind_masks(graph: Graph) -> Graph:
    return rewrite(graph, _Masks().rule) if any(map(_makes_mask, graph.equations)) else graph


def _makes_mask(equation: JaxprEqn) -> bool:
    if equation.primitive is not primitives.convert_element_type_p:
        return False
    return equation.invars[0].aval.dtype == bool and equation.outvars[0].aval.dtype in _TYPES


class _Masks:
    def __init__(self) -> None:
        self._bools: dict[Var, Value] = {}  # of each mask, in its shape
        self._varying: dict[Var, set[int]] = {}  # the axes along which a broadcast is not repeated

    def rule(self, editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if equation.primitive is primitives.scan_p:
            self._pass_into_unrolled(equation)
        if len(equation.outvars) != 1 or not equation.invars:
            return None
        result = equation.outvars[0]
        self._note_varying(equation)
        if _makes_mask(equation) and constant_of(editor, result) is None:
            self._bools[result] = equation.invars[0]
        elif (bools := self._kept_by(editor, equation)) is not None:
            self._bools[result] = bools
        elif found := self._selected(editor, equation):
            selected = _select(editor, *found, like=result)
            self._varying[selected] = self._axes_of(result)
            return [selected]
        elif _is_inner_product(equation) and (found := self._masked(equation.invars)):
            terms = _select(editor, *found, like=found[1])
            return [editor.sum(terms, sorted(equation.params["dimension_numbers"][0][0]))]
        return None

    def _pass_into_unrolled(self, scan: JaxprEqn) -> None:
        """XLA sees no loop there, so its constants are masks in the body too."""
        if 0 < scan.params["unroll"] < scan.params["length"]:
            return
        for body in bodies_of(scan):
            constants, _ = count_scan_operands(scan, body.jaxpr)
            pairs = zip(scan.invars[:constants], unwrapped(body.jaxpr).invars, strict=False)
            for inner in (inner for outer, inner in pairs if self._mask(outer)):
                _remake_mask(body, inner)

    def _axes_of(self, value: Value) -> set[int]:
        known = None if isinstance(value, Literal) else self._varying.get(value)
        return set(long_axes(value.aval.shape)) if known is None else known

    def _note_varying(self, equation: JaxprEqn) -> None:
        source, result = equation.invars[0], equation.outvars[0]
        if is_elementwise(equation):
            self._varying[result] = set().union(*map(self._axes_of, equation.invars))
        elif is_broadcast(equation) or equation.primitive is primitives.transpose_p:
            params = equation.params
            places = params.get("broadcast_dimensions", np.argsort(params.get("permutation", ())))
            self._varying[result] = {int(places[axis]) for axis in self._axes_of(source)}
        elif is_reshape(equation):
            places, axes = same_axes(source.aval.shape, result.aval.shape), self._axes_of(source)
            if places is not None or not axes:
                self._varying[result] = {places[axis] for axis in axes if places}

    def _mask(self, value: Value) -> Value | None:
        return None if isinstance(value, Literal) else self._bools.get(value)

    def _kept_by(self, editor: Editor, equation: JaxprEqn) -> Value | None:
        """The bools, if the result is a mask because an operand is."""
        name, operands = equation.primitive.name, equation.invars
        if self._bools.keys().isdisjoint(variables(operands)):
            return None
        bools, result = self._mask(operands[0]), equation.outvars[0].aval
        if bools and (is_reshape(equation) or equation.params.get("y") == 1):
            return editor.reshape(bools, result.shape)
        if name in _MOVES and all(parts := list(map(self._mask, operands))):
            return editor.repeat(equation, *parts, dtype=bool)
        if bools and name == "pad" and constant_of(editor, operands[1]) == 0:
            false = Literal(np.False_, retyped(bools.aval, shape=()))
            return editor.repeat(equation, bools, false, dtype=bool)
        if name == "select_n" and (chosen := constant_of(editor, operands[0])) is not None:
            return self._mask(operands[1 + int(chosen)])
        if name not in _NEUTRAL:
            return None
        for mask, other in (operands, operands[::-1])[: 1 if name in ("sub", "div", "pow") else 2]:
            if (bools := self._mask(mask)) and constant_of(editor, other) == _NEUTRAL[name]:
                return _with_shape(editor, bools, result.shape)
        return None

    def _selected(self, editor: Editor, equation: JaxprEqn) -> tuple[Value, Value] | None:
        """The bools, and the result where they are true."""
        if equation.primitive is primitives.div_p:
            mask, divisor = equation.invars
            maker = editor.producer(divisor)
            is_inverted = maker and maker.primitive.name in _INVERTED
            if (bools := self._mask(mask)) and (
                self._axes_of(divisor) < self._axes_of(mask)
                or (is_inverted and self._axes_of(divisor) <= self._axes_of(mask))
            ):
                return bools, editor.repeat(equation, mask, divisor)
        if equation.primitive is primitives.mul_p:
            factors = equation.invars
            negations = [editor.producer(value, primitives.neg_p) for value in factors]
            if all(negations):
                factors = [negation.invars[0] for negation in negations if negation]
            return self._masked(factors)
        return None

    def _masked(self, factors: Sequence[Value]) -> tuple[Value, Value] | None:
        for mask, other in (factors, factors[::-1]):
            if (bools := self._mask(mask)) and self._axes_of(other) <= self._axes_of(mask):
                return bools, other
        return None


def _remake_mask(body: Body, given: Var) -> None:
    """Has the body convert one of its inputs to bools and back."""
    editor = Editor()
    readers = [e for e in body.graph.equations if any(value is given for value in e.invars)]
    if readers:
        editor.origin = readers[0]
        mask = editor.convert(editor.convert(given, bool), given.aval.dtype)
        changed = {e: e.replace([mask if v is given else v for v in e.invars]) for e in readers}
        equations = [changed.get(equation, equation) for equation in body.graph.equations]
        body.graph = Graph(editor.equations + equations, body.graph.outputs)


def _is_inner_product(equation: JaxprEqn) -> bool:
    """Of two arrays of one shape. XLA writes that as a product and a sum."""
    if equation.primitive is not primitives.dot_general_p:
        return False
    (summed, others), (batch, other_batch) = equation.params["dimension_numbers"]
    lhs, rhs, result = types_of([*equation.invars, *equation.outvars])
    is_alike = (lhs.shape, summed, batch) == (rhs.shape, others, other_batch)
    has_no_free_axes = [*batch] == [axis for axis in range(lhs.ndim) if axis not in summed]
    return is_alike and has_no_free_axes and lhs.dtype == rhs.dtype == result.dtype


def _select(editor: Editor, bools: Value, kept: Value, like: Value) -> Var:
    shape, scalar = like.aval.shape, retyped(like.aval, shape=())
    operands = bools, Literal(scalar.dtype.type(0), scalar), kept
    whole = (_with_shape(editor, value, shape) for value in operands)
    editor.define([selected := Var(like.aval)], primitives.select_n_p, *whole)
    return selected


def _with_shape(editor: Editor, value: Value, shape: tuple[int, ...]) -> Value:
    is_whole = value.aval.shape == shape
    return value if is_whole else editor.broadcast(value, shape, range(value.aval.ndim))
