"""A call of a `lax` primitive, and its translation into ours."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Primitive

from jax_gradops._core.arguments import INDEX_LIMIT, SIZE_LIMIT
from jax_gradops._core.geometry import Window

# What runs in an equation's place: a function of its operands.
Replacement = Callable[..., jax.Array]

NOT_BY_BATCH = "XLA keeps a sharding of axes other than the batch, which the kernels would gather"


class StridesForXla(tuple[int, ...]):
    """As its `window_strides`, says that what is round an equation makes XLA the better route.

    A new parameter would upset JAX's rules. These equal no plain strides, so no cache mixes them.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StridesForXla) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))


@dataclass(frozen=True)
class Equation:
    """Hashable, since it holds the types of the arrays and not the arrays."""

    primitive: Primitive
    operands: tuple[Any, ...]
    result: Any
    items: tuple[tuple[str, Any], ...]
    # Its derivative is being taken, so that is what a replacement must beat.
    differentiated: bool = False
    # It is, or may yet be, inside a loop or a branch, where XLA compiles it differently.
    in_control_flow: bool = False

    @staticmethod
    def of(primitive: Primitive, types: Sequence[Any], params: Mapping[str, Any]) -> "Equation":
        result, _ = primitive.abstract_eval(*types, **params)
        return Equation(primitive, tuple(types), result, tuple(params.items()))

    @staticmethod
    def from_jaxpr(step: JaxprEqn, **context: bool) -> "Equation":
        operands, result = tuple(atom.aval for atom in step.invars), step.outvars[0].aval
        return Equation(step.primitive, operands, result, tuple(step.params.items()), **context)

    @cached_property
    def params(self) -> dict[str, Any]:
        return dict(self.items)

    @property
    def is_left_to_xla(self) -> bool:
        return isinstance(self.params.get("window_strides"), StridesForXla)


class Translation(NamedTuple):
    """An equation in terms of our primitives, and what decides between that and XLA."""

    run: Replacement
    # Two reasons to stay with XLA on any platform: `run` would gather shards, or is slower.
    gathers: str | None = None
    slower: str | None = None
    # Stock JAX is wrong here, or refuses, so its speed does not count.
    required: bool = False
    # What runs if XLA is faster, where the equation as it stands would be less accurate.
    with_xla: Replacement | None = None
    # What a CPU's estimate is of, if that is more than `run`.
    timed: Replacement | None = None


def beyond_limits(window: Window) -> str | None:
    numbers = ((a.size, a.extent, a.stride, a.dilation, a.low, a.high) for a in window.axes)
    if max(map(abs, chain(*numbers))) > SIZE_LIMIT or window.taps > INDEX_LIMIT:
        return "the window, its steps or its padding are beyond the kernels' limits"
    return None


def sharded_axes(array_type: Any) -> set[int]:
    """The axes that are split over an explicit mesh."""
    return {axis for axis, names in enumerate(array_type.sharding.spec) if names is not None}
