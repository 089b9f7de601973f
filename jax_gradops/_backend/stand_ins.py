"""Numbers that stand in for the symbolic sizes of `jax.export`, since planners take only numbers.

Only speed depends on them: a handler plans again when it runs, and works with a workspace of any
size. So we replace whole sizes, such as `n - 300`, rather than solve their constraints for `n`.
A target's `stand_in` rule keeps the relations between sizes that its handler checks.
"""

import math
from typing import Any

import jax

from jax_gradops._core.geometry import SIZE_LIMIT
from jax_gradops._core.layout import Shape
from jax_gradops._core.spec import Call

# The smaller ones serve where the arrays would have too many elements.
_NUMBERS = (256, 16, 1)

Types = list[tuple[Shape, str]]


def shapes_and_dtypes(call: Call) -> tuple[Types, Types]:
    """Those of the call's operands and results, as an extension's `plan` takes them."""
    for number in _NUMBERS:
        operands, results = (
            [(_shape(call, array.shape, number), array.dtype.name) for array in arrays]
            for arrays in (call.operands, call.results)
        )
        if max(math.prod(shape) for shape, _ in operands + results) <= SIZE_LIMIT:
            break
    return operands, results


def _shape(call: Call, shape: tuple[Any, ...], number: int) -> Shape:
    return tuple(
        call.target.stand_in(call, axis, size, number) if jax.export.is_symbolic_dim(size) else size
        for axis, size in enumerate(shape)
    )


def keeping_multiples(size: Any, factor: int, number: int) -> int:
    """A number for `size` that is `factor` times the one for `size // factor`, if that is exact."""
    if factor > 1 and size % factor == 0:
        return factor * keeping_multiples(size // factor, factor, number)
    return number
