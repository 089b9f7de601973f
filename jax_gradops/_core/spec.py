"""The spec of a primitive, from which its types, batching, sharding and lowering are derived.

Every array starts with an axis P of independent problems, which `vmap` makes. An operand with
P = 1 is shared by all problems. Within a problem, an array's role says how it relates to the batch.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jax_gradops._core.options import Options

OptionsT = TypeVar("OptionsT", bound=Options)


class Role(enum.Enum):
    # (P, N, ...). Each example of such a result depends only on the same example of the operands,
    # and on those without a batch. So a result that needs a sum over the batch, as a batch norm's
    # does, takes that sum as an operand, from a primitive of its own.
    PER_EXAMPLE = enum.auto()
    # (P, ...), with no batch axis: weights, a bias, or any array that a call needs whole.
    PER_PROBLEM = enum.auto()
    # (P, ...): a result that adds up a term of each example. It must be a plain sum, not a mean or
    # a maximum, since on a mesh each device sums its own examples and those sums are added.
    BATCH_SUM = enum.auto()


# An array's dtype, from the options and the call's element type, which is its first operand's.
DtypeRule = Callable[[Any, np.dtype], np.dtype]


def element(options: Options, dtype: np.dtype) -> np.dtype:
    return dtype


def int32(options: Options, dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int32)


class LayoutFlag(NamedTuple):
    """A boolean option that gives an array another layout than the standard, channels-last one.

    The CPU's handler gets it as an attribute. For every other route the array is transposed.
    """

    name: str
    # From the array's rank, the permutation that makes it standard.
    to_standard: Callable[[int], tuple[int, ...]]


@dataclass(frozen=True)
class Operand:
    name: str
    role: Role
    dtype: DtypeRule = element
    layout: LayoutFlag | None = None
    # A call may leave it out. Such operands come last.
    optional: bool = False


@dataclass(frozen=True)
class Result:
    name: str
    role: Role
    # From the options and the operands' types, its axes after P, or after (P, N) if PER_EXAMPLE.
    # The role alone supplies N, so that a sum cannot pass for a result of each example.
    shape: Callable[..., Sequence[int]]
    dtype: DtypeRule = element
    layout: LayoutFlag | None = None


# Integers reach a handler as int64, and floats as float64.
Attributes = dict[str, bool | int | float | str | tuple[int, ...]]


def no_attributes(options: Options) -> Attributes:
    return {}


def any_number(call: Call, axis: int, size: Any, number: int) -> int:
    """The `stand_in` for a handler that needs only that equal sizes stay equal."""
    return number


@dataclass(frozen=True)
class Target:
    """How a primitive calls its handlers, on each backend whose extension has this name."""

    name: str
    attributes: Callable[[Any], Attributes] = no_attributes
    # `stand_in(call, axis, size, number)` replaces a symbolic size for the planners, by a number
    # near `number` that keeps the relations that the handler checks. See `_backend/stand_ins.py`.
    stand_in: Callable[[Call, int, Any, int], int] = any_number
    # Those that only the CPU's handler takes.
    cpu_attributes: Callable[[Any], Attributes] = no_attributes
    # Why XLA serves `implementation=None` there, even if our kernel alone is faster.
    slower_on_cuda: str | None = None
    # `cuda_adapter(launch, call, *operands)` runs in place of `launch(call, *operands)`.
    cuda_adapter: Callable[..., Sequence[jax.Array]] | None = None


@dataclass(frozen=True, eq=False)
class Spec:
    """All that the shared machinery knows about a primitive. Derivatives are defined apart."""

    name: str
    operands: tuple[Operand, ...]
    results: tuple[Result, ...]
    # None if the `lax` route serves on every platform.
    target: Target | None
    # Computes the results from the options and the operands, in the standard layout.
    lax_route: Callable[..., Any]
    # For a call that is spread over devices: a function of the operands to run in place of
    # `lax_route`, where XLA would gather the batch for that; otherwise None.
    sharded_lax_route: Callable[[Call], Callable[..., Any] | None] | None = None
    # The same for a call on CUDA, where XLA must see `lax`'s own operation to reach cuDNN. This
    # one gets the operands in the caller's layout, and gives one result.
    cuda_lax_route: Callable[[Call], Callable[..., jax.Array] | None] | None = None
    # For a primitive on arrays of any shape: whether, under given options, their axis after P can
    # be treated as a batch. If not, all are PER_PROBLEM. `vmap` never merges into such an axis.
    has_batch: Callable[[Any], bool] | None = None
    # It stands for several of our primitives, which `lax_route` binds, in the caller's layout.
    # Those run unless a backend has one kernel for the whole call.
    has_parts: bool = False

    def __post_init__(self) -> None:
        roles = {operand.role for operand in self.operands}
        if Role.BATCH_SUM in roles:
            raise ValueError(f"{self.name}: an operand cannot be a BATCH_SUM; make it PER_PROBLEM")
        for result in self.results:
            if Role.PER_EXAMPLE in roles and result.role is Role.PER_PROBLEM:
                raise ValueError(
                    f"{self.name}: {result.name} must be PER_EXAMPLE or a BATCH_SUM, since a "
                    "device sees only its own examples of the PER_EXAMPLE operands"
                )
            if Role.PER_EXAMPLE not in roles and result.role is not Role.PER_PROBLEM:
                raise ValueError(
                    f"{self.name}: {result.name} must be PER_PROBLEM, since no operand has a batch"
                )

    def role_of(self, array: Operand | Result, options: Options) -> Role:
        return array.role if self.has_batch is None or self.has_batch(options) else Role.PER_PROBLEM

    def batch_size(self, options: Options, operands: Sequence[Any]) -> Any:
        """N, which may be symbolic; None if no operand has a batch."""
        for operand, array in zip(self.operands, operands, strict=False):
            if self.role_of(operand, options) is Role.PER_EXAMPLE:
                return array.shape[1]
        return None

    def layout_flags(self, options: Options) -> dict[str, bool]:
        arrays: list[Operand | Result] = [*self.operands, *self.results]
        return {a.layout.name: getattr(options, a.layout.name) for a in arrays if a.layout}


@dataclass(frozen=True)
class Call(Generic[OptionsT]):
    """A call of a primitive, with the types of its arrays."""

    spec: Spec
    options: OptionsT
    operands: Sequence[Any]
    results: Sequence[Any]
    # How many devices XLA's partitioner may spread it over.
    devices: int = 1

    @property
    def target(self) -> Target:
        assert self.spec.target is not None, f"{self.spec.name} has no handler"
        return self.spec.target
