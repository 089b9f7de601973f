"""Orders our kernels so that XLA need copy no buffer, and lets loops overwrite their operands."""

from collections import defaultdict
from collections.abc import Sequence

from jax_gradops._core.meshes import retyped
from jax_gradops._ops.loop.code import ALL_AXES
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import GIVEN, OPAQUE, Graph, Node, Value
from jax_gradops._program.ir.patterns import Op, rewrite, rule
from jax_gradops._program.ir.views import before_aliases, before_reshapes, is_kernel, readers_of

_LOOP, _LAYERS = "gradops_fused_loop", ("gradops_conv_forward", "gradops_conv_input_grad")
_CHAIN = "gradops_chain"
# How many nodes are searched for an operand's other readers. It keeps the pass linear.
_MOST_SEARCHED = 400


def pair_donors(program: Graph, donated: Sequence[bool]) -> None:
    """As JAX does: each output takes the first donated input of its type that is left."""
    left: dict[object, list[Value]] = defaultdict(list)
    for value, is_donated in zip(program.inputs[::-1], donated[::-1], strict=False):
        left[value.shape, value.dtype] += [value] * is_donated
    for place, output in enumerate(program.end.operands):
        if alike := left[output.shape, output.dtype]:
            program.donors[place] = alike.pop()


def order_weight_gradients(graph: Graph) -> None:
    """Makes a layer's weight gradient wait for its input gradient.

    An optimiser overwrites donated weights as soon as it has their gradient. Unless XLA can see
    that the input gradient has read them by then, it first copies them all, in every step.
    """
    places = graph.analysis(_places)
    # The layers whose weights may have been donated, each under the array that it reads.
    layers: dict[Value, Node] = {}
    for layer in (node for node in graph.nodes if node.kind in _LAYERS):
        w = before_reshapes(layer.named_operands["w"])
        if w.producer.kind in (GIVEN, OPAQUE) and w.literal is None:
            layers[before_reshapes(layer.operands[0])] = layer

    waits = {}
    for gradient in (n for n in graph.nodes if n.kind == "gradops_conv_weight_grad"):
        x, dy = map(before_reshapes, gradient.operands)
        # A transposed layer's input gradient is a forward pass of the first operand.
        if not (awaited := layers.get(dy) or layers.get(x)):
            continue
        # Waiting for the result itself would keep a loop from overwriting it.
        reader = min(readers_of(awaited.result), key=places.__getitem__)
        results = (reader if _is_plain_loop(reader) else awaited).results
        smallest = min(results, key=lambda value: value.size)
        # In a `shard_map`, the operands must vary along the same axes.
        alike = retyped(gradient.operands[0].type, shape=smallest.shape, dtype=smallest.dtype)
        if x not in results and smallest.type == alike:
            waits[gradient] = smallest
    # To delay what is itself awaited could make a cycle.
    urgent = graph.ancestors(value.producer for value in waits.values())
    for gradient in (own for own in waits if own not in urgent):
        gradient.wait_for(waits[gradient])
    if waits:
        graph.sort()


def work_in_place(graph: Graph) -> None:
    """A loop overwrites an operand that nothing reads afterwards, and which is still in cache."""
    chosen = {loop: _overwrites(graph, loop) for loop in graph.nodes if _is_plain_loop(loop)}
    chosen |= {n: _chain_overwrites(graph, n) for n in graph.nodes if n.kind == _CHAIN}

    @rule(Op(_LOOP, where=chosen.get))
    def overwrite(build: Builder, loop: Node) -> list[Value]:
        # XLA would copy an operand that is a reshape of one of several results.
        operands = list(map(before_reshapes, loop.operands))
        # It wants the two to have one shape.
        shapes = {result: operands[operand].shape for operand, result in chosen[loop]}
        types = tuple(
            retyped(value.type, shape=shapes.get(place, value.shape))
            for place, value in enumerate(loop.results)
        )
        return build.changed(loop, operands, in_place=chosen[loop], types=types)

    @rule(Op(_CHAIN, where=chosen.get))
    def overwrite_in_chain(build: Builder, chain: Node) -> list[Value]:
        return build.changed(chain, chain.operands, in_place=chosen[chain])

    rewrite(graph, [overwrite, overwrite_in_chain])


def _is_plain_loop(node: Node) -> bool:
    """One that writes parts of a concatenation has its buffer already, and hands it on."""
    return node.kind == _LOOP and not node.params["loop"].parts


def _chain_overwrites(graph: Graph, chain: Node) -> tuple[tuple[int, int], ...]:
    """Loops alone stay in their band, so each may overwrite what no later one reads."""
    links, operands = chain.params["chain"].links, chain.operands
    if any(link.spec for link in links):
        return ()
    last_reads = {place: i for i, link in enumerate(links) for place in link.operands}
    largest = max(operands, key=lambda value: value.size)
    # They are reshaped for the chain. So XLA would copy one of several results, or a shared one.
    unneeded = [
        place
        for place, source in enumerate(map(before_reshapes, operands))
        if source.size == largest.size and is_kernel(source.producer)
        if len(source.producer.results) == 1 and readers_of(source) == [chain]
    ]
    pairs = []
    for place, result in enumerate(chain.results):
        writer = next(i for i, link in enumerate(links) if len(operands) + place in link.results)
        alike = (i for i in unneeded if operands[i].type == result.type and last_reads[i] <= writer)
        if (found := next(alike, None)) is not None:
            pairs.append((found, place))
            unneeded.remove(found)
    return tuple(pairs)


def _overwrites(graph: Graph, loop: Node) -> tuple[tuple[int, int], ...]:
    """The places of an operand and of the result that takes its buffer."""
    axes, pieces = loop.params["loop"].axes, loop.params["loop"].pieces
    count, donors = len(axes) - len(loop.results), graph.analysis(donors_by_value)
    sources = list(map(before_aliases, loop.operands))
    whole = [i for i in range(count) if axes[i] == ALL_AXES and not (pieces and pieces[i])]
    unneeded = [place for place in whole if _is_last_reader(graph, loop, loop.operands[place])]
    pairs = []
    for place, result in enumerate(loop.results):
        # XLA would copy an output that lay anywhere but in its donor.
        if result in donors:
            alike = [i for i in whole if sources[i] is donors[result]]
            alike *= sources.count(donors[result]) == 1
        else:
            alike = [i for i in unneeded if loop.operands[i].dtype == result.dtype]
        if alike and axes[count + place] == ALL_AXES:
            pairs.append((alike[0], place))
            unneeded = [i for i in unneeded if i != alike[0]]
    return tuple(pairs)


def donors_by_value(graph: Graph) -> dict[Value, Value]:
    return {before_aliases(graph.end.operands[i]): donor for i, donor in graph.donors.items()}


def _is_last_reader(graph: Graph, loop: Node, value: Value) -> bool:
    """Unless the loop depends on all the other readers, XLA would copy the operand first."""
    source, places = before_reshapes(value), graph.analysis(_places)
    readers = readers_of(source) if is_kernel(source.producer) else []
    if readers.count(loop) != 1 or len(readers) > _MOST_SEARCHED:
        return False
    first, missing, seen = min(map(places.__getitem__, readers)), set(readers) - {loop}, {loop}
    pending = [loop]
    for node in pending:
        if not missing or len(seen) > _MOST_SEARCHED:
            break
        for earlier in (own.producer for own in node.awaited):
            if earlier not in seen and places.get(earlier, -1) >= first:
                seen.add(earlier)
                missing.discard(earlier)
                pending.append(earlier)
    return not missing


def _places(graph: Graph) -> dict[Node, int]:
    return {node: place for place, node in enumerate([*graph.nodes, graph.end])}
