"""Puts the loops and chains into the graph, as nodes in place of their members."""

from collections.abc import Iterable

import numpy as np

from jax_gradops._ops.loop.code import ALL_AXES, Attributes, Code, Op
from jax_gradops._ops.loop.primitives import fused_loop_p
from jax_gradops._program.codegen import instructions
from jax_gradops._program.codegen.box import Fit, fit
from jax_gradops._program.ir.batches import shards_for
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Graph, Node, Value, remove_unused
from jax_gradops._program.schedule.chains import Draft
from jax_gradops._program.schedule.emit_chain import emit_chain
from jax_gradops._program.schedule.loops import Loop
from jax_gradops._program.schedule.regions import Member, Read
from jax_gradops._program.schedule.storage import Storage


def emit(graph: Graph, loops: Iterable[Loop], chains: list[Draft], delayed: list[Node]) -> None:
    """The nodes `delayed` may be new, and come as late as they can."""
    made = [node for chain in chains for node in chain.reshapes]
    results: dict[Value, Value] = {}
    nodes: dict[Loop | Node, Node] = {}
    for loop in loops:
        build = Builder(graph, loop.results[-1].operation)
        results.update(zip((m.result for m in loop.results), _emit(build, loop), strict=True))
        nodes[loop] = next(node for node in build.made if node.primitive is fused_loop_p)
        made += build.made
    for old, new in results.items():
        old.replace_by(new)
    moved = set(delayed)
    graph.nodes = [*(node for node in graph.nodes if node not in moved), *delayed, *made]
    remove_unused(graph.nodes)
    for chain in chains:
        links = [link if isinstance(link, Node) else nodes[link] for link in chain.links]
        emit_chain(graph, links)
    graph.sort()


class _Writer:
    """Writes a loop's instructions depth first, which needs the fewest registers."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.code = storage, Code()
        self.fused: list[str] = []
        self._places: dict[Read, int] = {}

    def compute(self, member: Member) -> int:
        order = sorted(member.inputs, key=self._length, reverse=True)
        known = {read: self._place_of(read) for read in order}
        places, node = [known[read] for read in member.inputs], member.operation
        self.fused.append(node.kind)
        if member.is_sum:
            return places[0]
        place = instructions.write(self.code, node, places, member.result.dtype)
        self._places[Read(member.result)] = place
        return place

    def _length(self, read: Read | int) -> int:
        member = None if read in self._places else self.storage.computed(read)
        return len(self.storage.recipes[member].members) if member else 0

    def _place_of(self, read: Read | int) -> int:
        if not isinstance(read, Read):
            return self.code(Op.CONSTANT, read)
        if read not in self._places:
            if member := self.storage.computed(read):
                return self.compute(member)
            self._places[read] = self.code.read(read)
        return self._places[read]


def _emit(build: Builder, loop: Loop) -> list[Value]:
    writer, box = _Writer(loop.storage), loop.box()
    places = tuple(map(writer.compute, loop.results))
    reads = writer.code.operands
    arrays = loop.arrays(reads)
    fits = [fit(coverage, box, is_sum) for coverage, is_sum in arrays]
    whole = ((loop.elements, True),)
    axes = tuple(ALL_AXES if a[0] == whole else f.axes for a, f in zip(arrays, fits, strict=True))

    operands = [
        source
        if own.is_exact
        else build.broadcast(build.reshape(source, own.in_program), own.in_loop)
        for (source, _), own in zip(reads, fits, strict=False)
    ]
    wanted = list(zip(loop.results, fits[len(reads) :], strict=True))
    types = tuple(
        member.result.type if own.is_exact else build.type(own.in_loop, np.dtype("float32"))
        for member, own in wanted
    )
    maxima = tuple(place for place, member in enumerate(loop.results) if member.is_maximum)
    attributes = Attributes(box, axes, writer.code.integers(), places, maxima)
    shards = build.graph.shards
    if loop.results[0].is_update:
        shards = shards_for(build.graph, (member.result for member in loop.region))
    made = build.loop(attributes, types, operands, fused=tuple(writer.fused), shards=shards).results
    return [_finished(build, new, *own) for new, own in zip(made, wanted, strict=True)]


def _finished(build: Builder, made: Value, member: Member, own: Fit) -> Value:
    """XLA adds up what a sum has more in the loop than in the program."""
    if own.is_exact:
        return made
    axes = tuple(axis for axis, size in enumerate(own.in_program) if size != own.in_loop[axis])
    shape = [size for axis, size in enumerate(own.in_loop) if axis not in axes]
    params = {**member.operation.params, "axes": axes}
    total = build.add(member.operation.primitive, shape, made, **params)
    return build.reshape(build.convert(total, member.result.dtype), member.result.shape)
