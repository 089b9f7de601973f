"""The `lax` primitives that `enable()` takes over. Each family's `takeover.py` adds its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive

from jax_gradops._dropin.costs import Work
from jax_gradops._dropin.equation import Equation, Replacement, Translation

# The result and its tangent, from the `lax` primitive, its replacement, the operands, the tangents
# that are not zero by their operands' places, and the primitive's parameters.
Jvp = Callable[
    [Primitive, Replacement, Sequence[Any], dict[int, jax.Array], Mapping[str, Any]], Any
]


class Takeover(NamedTuple):
    """Replaces a `lax` primitive by ours."""

    # An equation in terms of our primitives, or why it cannot be put so.
    translate: Callable[[Equation], Translation | str]
    # What XLA's CPU backend would do for the equation.
    xla_work: Callable[[Equation], Work]
    # None leaves the derivative to JAX's rule, whose operations are taken over as they lower.
    jvp: Jvp | None
    # Whether to step in before JAX's batching rule, when every operand is mapped.
    under_vmap: bool
    # Whether complex operands reach the kernels, as their real parts.
    takes_complex: bool = False


class Rewrite(NamedTuple):
    """Replaces a `lax` primitive by other `lax` operations, which are then taken over in turn."""

    # From the primitive's parameters, the replacement or why there is none.
    rewrite: Callable[[Mapping[str, Any]], Replacement | str]
    jvp: Jvp | None


ENTRIES: dict[Primitive, Takeover | Rewrite] = {}
# Relatives of those that always stay with XLA, and the reason that `explain` gives.
DECLINED: dict[Primitive, str] = {}


def register(primitive: Primitive, entry: Takeover | Rewrite) -> None:
    if primitive in ENTRIES:
        raise ValueError(f"{primitive.name} is taken over already")
    ENTRIES[primitive] = entry
