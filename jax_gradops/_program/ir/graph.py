"""A program as a graph: nodes, which are operations, and the values that pass between them.

Each value knows its producer and its readers, and every edit keeps those current.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jax.extend.core import Literal, no_effects

from jax_gradops._backend import route
from jax_gradops._backend.shards import Shards

T = TypeVar("T")

# Kinds of node that are not primitives. A given value is an input or a constant.
GIVEN, RETURN, OPAQUE = "given", "return", "opaque"


@dataclass(eq=False, repr=False, slots=True)
class Node:
    # The primitive's name, if it is understood in full. Otherwise `OPAQUE`.
    kind: str
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    primitive: Any = None
    params: Mapping[str, Any] = field(default_factory=dict)
    effects: Any = no_effects
    # The equation of JAX's from which it has its source line, its name and its mesh.
    equation: Any = None
    # Shared by nodes that must round alike: see `twins.py`.
    twins: Any = None
    # Of a loop, branch or checkpoint. They take the place of the jaxprs among `params`.
    bodies: Sequence[Graph] = ()
    # Values that it does not read, but must wait for.
    after: Sequence[Value] = ()
    is_removed: bool = False

    def __post_init__(self) -> None:
        for value in self.operands:
            value.readers.append(self)
        for value in self.results:
            value.producer = self

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def awaited(self) -> list[Value]:
        """All that must exist before it can start."""
        return [*self.operands, *self.after]

    @property
    def named_operands(self) -> dict[str, Value]:
        """For one of our kernels, by the names in its spec. Optional ones may be missing."""
        names = (operand.name for operand in route.SPECS[self.primitive].operands)
        return dict(zip(names, self.operands, strict=False))

    def read_instead(self, old: Value, new: Value) -> None:
        place = self.operands.index(old)
        self.operands[place] = new
        old.readers.remove(self)
        new.readers.append(self)

    def read(self, operands: list[Value]) -> None:
        for old, new in zip(self.operands, operands, strict=True):
            old.readers.remove(self)
            new.readers.append(self)
        self.operands = operands

    def wait_for(self, value: Value) -> None:
        self.after = (*self.after, value)
        value.readers.append(self)

    def remove(self) -> None:
        """Removes with it whatever only it has needed."""
        pending, self.is_removed = [] if self.is_removed else [self], True
        for node in pending:
            for value in node.awaited:
                value.readers.remove(node)
                if value.producer.is_unused():
                    value.producer.is_removed = True
                    pending.append(value.producer)

    def is_unused(self) -> bool:
        is_needed = self.effects or any(value.readers for value in self.results)
        return not (is_needed or self.is_removed or self.kind == GIVEN)


_CALLER = Node(GIVEN, [])


class Value:
    __slots__ = ("atom", "dtype", "producer", "readers", "shape", "size", "type")

    def __init__(self, atom: Any) -> None:
        self.atom, self.type = atom, atom.aval  # JAX's `Var` or `Literal`, and its type
        # A token has none of these.
        self.shape: tuple[int, ...] = getattr(self.type, "shape", ())
        self.size: int = getattr(self.type, "size", 0)
        self.dtype: Any = getattr(self.type, "dtype", None)
        self.producer = _CALLER
        # Each once for every time that it needs the value.
        self.readers: list[Node] = []

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def literal(self) -> Any:
        """The scalar or array that the program holds for it, or None."""
        return self.atom.val if isinstance(self.atom, Literal) else None

    def replace_by(self, new: Value) -> None:
        if (new.shape, new.dtype) != (self.shape, self.dtype):
            raise TypeError(f"a value of type {self.type} cannot be replaced by one of {new.type}")
        for reader in self.readers:
            reader.operands = [new if value is self else value for value in reader.operands]
            reader.after = [new if value is self else value for value in reader.after]
        new.readers += self.readers
        self.readers = []


class Freedom(enum.IntEnum):
    """What rules may do in a graph. Each allows what those before it do."""

    # Some size is symbolic or some sharding explicit, so types cannot be made up.
    KEEP_SHAPES = 0
    RESHAPE = 1
    # It runs on one device, or only its batch is sharded. XLA could not divide a loop otherwise.
    FULL = 2


@dataclass(eq=False, repr=False)
class Graph:
    """A program, or a body in one."""

    jaxpr: Any  # that it was read from
    inputs: list[Value]
    # Each after those whose values it needs. Effects happen in this order.
    nodes: list[Node]
    end: Node  # which reads the outputs
    is_on_one_device: bool = False
    # If its batch is sharded: over what, and where its inputs have it. See `batches.py`.
    shards: Shards | None = None
    given_depths: dict[Value, int] = field(default_factory=dict)
    # By an output's place, the input whose buffer it gets: a donated one, or a loop's carry.
    donors: dict[int, Value] = field(default_factory=dict)
    in_control_flow: bool = False
    freedom: Freedom = Freedom.KEEP_SHAPES
    edits: int = 0
    _analyses: dict[Any, Any] = field(default_factory=dict)

    def with_bodies(self, needs: Freedom = Freedom.KEEP_SHAPES) -> Iterator[Graph]:
        """Itself, and then its bodies by that time, at every depth; if they have this freedom."""
        if self.freedom >= needs:
            yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.with_bodies(needs)

    def analysis(self, analyse: Callable[[Graph], T]) -> T:
        """`analyse(self)`, which is computed once, and again only after a pass has edited it."""
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self)
        return self._analyses[analyse]

    def memo(self, name: str) -> dict[Any, Any]:
        """A table that a rule fills as it goes. It is forgotten with the analyses."""
        return self._analyses.setdefault(name, {})

    def forget_analyses(self) -> None:
        self._analyses = {}

    def ancestors(self, roots: Iterable[Node]) -> set[Node]:
        """These nodes, those with effects, and all that they depend on."""
        found = {*roots, *(node for node in self.nodes if node.effects)}
        pending = list(found)
        while pending:
            new = {value.producer for value in pending.pop().awaited} - found
            found |= new
            pending += new
        return found

    def commit(self, nodes: Iterable[Node]) -> None:
        """Ends an edit, given the nodes that it has left, in order."""
        self.nodes = [node for node in nodes if not node.is_removed]
        self._analyses, self.edits = {}, self.edits + 1

    def sort(self) -> None:
        """Ends an edit that has upset the order. A node moves ahead only for one that needs it."""
        effects = [node for node in self.nodes if node.effects]
        earlier_effect = dict(zip(effects[1:], effects, strict=False))
        done, entered = {_CALLER: None}, set()
        pending = [node for node in reversed(self.nodes) if not node.is_removed]
        while pending:
            node = pending[-1]
            needed = [value.producer for value in node.awaited]
            needed.append(earlier_effect.get(node, _CALLER))
            missing = [other for other in needed if other not in done]
            if not missing:
                done[pending.pop()] = None
            elif node in entered:
                raise ValueError(f"the graph has a cycle through {node.primitive}")
            else:
                entered.add(node)
                pending += missing[::-1]
        self.commit(list(done)[1:])


def remove_unused(nodes: Sequence[Node]) -> None:
    for node in reversed(nodes):
        if node.is_unused():
            node.remove()
