"""Finds the nodes that a loop could run, and joins those that share whole arrays into regions."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from jax_gradops._dropin.vocabulary import MOVES
from jax_gradops._program.codegen import instructions
from jax_gradops._program.ir import views
from jax_gradops._program.ir.batches import count_shards, depths_in
from jax_gradops._program.ir.graph import GIVEN, Graph, Node, Value
from jax_gradops._program.ir.views import Coverage

# With fewer elements, a call costs more than XLA's own code.
LEAST_ELEMENTS = 2**13


class Read(NamedTuple):
    """An array that a loop reads or computes, from before any reshape or broadcast."""

    source: Value
    # None if it is *whole*: if it has all of the loop's elements.
    coverage: Coverage | None = None


@dataclass(eq=False, repr=False)
class Member:
    """A value that a loop could compute."""

    result: Value
    # Its producer. But a bfloat16 result that is widened at once is not rounded first, as in XLA:
    # so for the widened value, this is the producer of the narrow one.
    operation: Node
    # For each of the operation's operands: a `Read`, or the bits of a constant.
    inputs: list[Read | int]
    elements: int
    # None unless it is a sum. To the scheduler, a maximum along axes is one too.
    coverage: Coverage | None = None
    # The members of a region share this list of them.
    region: list["Member"] = field(default_factory=list)
    is_update: bool = False

    def __post_init__(self) -> None:
        self.is_sum = self.coverage is not None
        self.is_maximum = self.operation.kind == "reduce_max"
        self.reads = [read for read in self.inputs if isinstance(read, Read)]
        self.whole_reads = [read.source for read in self.reads if read.coverage is None]


def rounds(node: Node) -> bool:
    """Whether its last bits may differ between XLA and a loop."""
    return node.primitive.name in instructions.ROUNDING or node.primitive.name == "reduce_sum"


def find_members(graph: Graph) -> dict[Value, Member]:
    """By their results, in the graph's order."""
    members = _members_if(graph, lambda member: True)
    if not graph.shards:
        return members
    # Each device takes all of an optimiser's step, unless its state is sharded.
    depths = graph.analysis(depths_in)
    sharded = {m.region[0] for m in members.values() if depths.keys() & {m.result, *m.whole_reads}}
    whole = {v: m for v, m in members.items() if m.is_update and m.region[0] not in sharded}
    allowed = _members_if(graph, partial(_can_be_divided, graph)) | whole
    return {value: allowed[value] for value in members if value in allowed}


def _members_if(graph: Graph, is_allowed: Callable[[Member], bool]) -> dict[Value, Member]:
    members: dict[Value, Member] = {}
    for node in graph.nodes:
        is_possible = instructions.is_reduction(node) or instructions.is_elementwise(node)
        member = _member_for(node, members) if is_possible and _is_large_enough(node) else None
        if member and is_allowed(member):
            members[node.result] = member
    _join_regions(list(members.values()))
    _mark_updates(graph, members)
    return members


def _mark_updates(graph: Graph, members: dict[Value, Member]) -> None:
    """The members of regions like an optimiser's, which make several outputs from inputs."""
    outputs = set(map(views.before_aliases, graph.end.operands))
    for region in {id(member.region): member.region for member in members.values()}.values():
        reads = [read for member in region for read in member.reads]
        whole = (views.before_aliases(read.source) for read in reads if not read.coverage)
        coverages = [own.coverage for own in reads] + [own.coverage for own in region]
        if (
            sum(not member.is_sum and member.result in outputs for member in region) > 1
            and any(value.producer.kind == GIVEN for value in whole)
            and all(len(coverage or ()) <= 1 for coverage in coverages)
        ):
            for member in region:
                member.is_update = True


def _is_large_enough(node: Node) -> bool:
    # A small node may get a loop in order to keep up with a large twin.
    maker = node.operands[0].producer if views.is_widening(node) else node
    sizes = node.operands[0].size, node.result.size
    return all(sizes) and (max(sizes) >= LEAST_ELEMENTS or bool(maker.twins and rounds(maker)))


def _can_be_divided(graph: Graph, member: Member) -> bool:
    """Among the devices, along the outermost axis of any box, and with no data moved."""
    node, depths = member.result.producer, graph.analysis(depths_in)
    coverages = filter(None, [member.coverage, *(read.coverage for read in member.reads)])
    sizes = [member.elements, *(coverage[0][0] for coverage in coverages)]
    whole = node.operands[0] if member.is_sum else member.result
    lie_alike = depths.get(whole) == 1 and all(depths.get(v, 1) == 1 for v in member.whole_reads)
    # The devices' results could only be added.
    spans_devices = member.is_maximum and member.coverage and not member.coverage[0][1]
    is_even = all(size % count_shards(graph) == 0 for size in sizes)
    return lie_alike and is_even and not spans_devices


def _member_for(node: Node, members: dict[Value, Member]) -> Member | None:
    first, result = node.operands[0], node.result
    if instructions.is_reduction(node):
        terms = [_input(first, first.shape)]
        member = Member(result, node, terms, first.size, views.coverage_of_sum(node))
        return member if member.whole_reads else None
    if views.is_widening(node):
        maker, narrow = first.producer, members.get(first)
        if narrow and maker.kind in instructions.ROUNDING:
            return Member(result, maker, narrow.inputs, narrow.elements)
        is_moved = maker.kind in (GIVEN, *MOVES) or views.is_reshape(maker)
        # Otherwise only XLA has the bits from before the rounding.
        if not (narrow or is_moved or views.is_kernel(maker) or maker.bodies):
            return None
    return Member(result, node, [_input(v, result.shape) for v in node.operands], result.size)


def _input(value: Value, shape: tuple[int, ...]) -> Read | int:
    if (constant := views.constant_of(value)) is not None:
        return instructions.bits_of(constant)
    return Read(*views.before_broadcast(value, shape))


def _join_regions(members: list[Member]) -> None:
    def whole_arrays(member: Member) -> list[Value]:
        made = [] if member.is_sum else [member.result, member.operation.result]
        return member.whole_reads + made

    touching = defaultdict(list)
    for member in members:
        for value in whole_arrays(member):
            touching[value].append(member)
    for first in members:
        region: list[Member] = []
        pending = [first]
        for member in pending:
            if not member.region:
                member.region = region
                region.append(member)
                pending += (other for v in whole_arrays(member) for other in touching.pop(v, ()))
