"""Decides which attentions run as product chains, and puts those into the graph."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from jax_gradops._ops.product_chain.primitives import MOST_BATCH_AXES, MOST_COLUMNS
from jax_gradops._program.attention.emit import Chain
from jax_gradops._program.attention.scores import find_scores
from jax_gradops._program.attention.terms import (
    Output,
    Terms,
    UnfitError,
    terms_in,
    with_saved_rows,
)
from jax_gradops._program.ir.graph import Freedom, Graph, Node, Value, remove_unused
from jax_gradops._program.schedule.streaming import Streaming, bytes_of, xla_may_cancel
from jax_gradops._program.twins import find_split_twins

# With fewer, XLA's own code is as fast.
LEAST_SCORES = 2**14


class _Attention(NamedTuple):
    chains: list[Chain]
    nodes: set[Node]  # that they replace


def take_attention(program: Graph) -> None:
    found = {graph: list(_attentions_in(graph)) for graph in program.with_bodies(Freedom.FULL)}
    while split := find_split_twins(
        program, {node for own in found.values() for _, nodes in own for node in nodes}
    ):
        found = {g: [a for a in own if a.nodes.isdisjoint(split)] for g, own in found.items()}
    for graph, own in found.items():
        # All are built before any result is replaced, since they read each other's.
        built = [chain.emit() for attention in own for chain in attention.chains]
        for nodes, results in built:
            graph.nodes += nodes
            for old, new in results.items():
                old.replace_by(new)
        if built:
            remove_unused(graph.nodes)
            graph.sort()


def _attentions_in(graph: Graph) -> Iterator[_Attention]:
    found: list[Terms] = []
    seen: set[Value] = set()
    for node in graph.nodes:
        is_new = node.kind == "reduce_sum" and node.result not in seen
        scores = find_scores(node) if is_new else None
        if scores and _is_worth_a_chain(scores.sizes) and seen.isdisjoint(scores.steps):
            seen.update(scores.steps)
            with suppress(UnfitError):
                found.append(Terms(scores))
    generations = _count_generations(graph, found) if found else {}
    for terms in found:
        by_generation = defaultdict(list)
        for output in terms.outputs:
            by_generation[generations[output.result.source]].append(output)
        with suppress(UnfitError):
            in_order = [by_generation[n] for n in sorted(by_generation)]
            groups = with_saved_rows(terms.scores, in_order)
            chains = [Chain(graph, terms.scores.sizes, own) for own in groups]
            nodes = {term.node for term in terms_in(terms.outputs) if term.node}
            products = {output.product for output in terms.outputs if output.product}
            if products and _gains(graph, chains, nodes):
                yield _Attention(chains, nodes | products)


def _is_worth_a_chain(sizes: tuple[int, ...]) -> bool:
    fits = len(sizes) - 2 <= MOST_BATCH_AXES and max(sizes) <= MOST_COLUMNS
    return fits and math.prod(sizes) >= LEAST_SCORES


def _count_generations(graph: Graph, found: list[Terms]) -> dict[Value, int]:
    """How many chains must run one after another to make each value.

    An attention's outputs of one generation need nothing of each other, so one chain makes them.
    """
    outputs: dict[Value, Output] = {o.result.source: o for terms in found for o in terms.outputs}
    generations: dict[Value, int] = defaultdict(int)
    for node in graph.nodes:
        for result in node.results:
            reads = node.operands
            if output := outputs.get(result):
                views = [view for term in terms_in([output]) for view in term.views]
                reads = [view.source for view in (*views, output.factor) if view]
            latest = max((generations[value] for value in reads), default=0)
            generations[result] = latest + (result in outputs)
    return generations


def _gains(graph: Graph, chains: list[Chain], nodes: set[Node]) -> bool:
    xla = graph.analysis(Streaming)
    # Its factors and products are far smaller than the scores, and most are stored anyway.
    arrays = {v for chain in chains for v in chain.loop_arrays if not xla.is_stored(v)}
    # What a chain makes cuts no stream of XLA's.
    added = sum(bytes_of(v) if v.producer in nodes else xla.added_bytes(v) for v in arrays)
    added += sum(chain.count_partial_bytes() for chain in chains)
    return added <= xla.allowance and not any(map(xla_may_cancel, nodes))
