"""Chooses the regions that loops will run, in all of a program's bodies at once.

A region is taken or left as a whole, and so are all regions that hold twins of one another.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from jax_gradops._program.bodies import Body
from jax_gradops._program.graph import Editor, JaxprEqn
from jax_gradops._program.loops import gain, operations
from jax_gradops._program.loops.fuse import fuse_loops
from jax_gradops._program.loops.selection import Node, find_nodes
from jax_gradops._program.loops.storage import Storage
from jax_gradops._program.twins import Twins
from jax_gradops._program.views import before_reshapes, is_square, is_widening


def take_regions(bodies: Sequence[Body], local: Sequence[Body], twins: Twins) -> None:
    """In the `local` bodies."""
    drafts = {body: _draft(body, twins) for body in local}
    gains: dict[Node, float] = {}
    nodes: dict[tuple[Body, JaxprEqn], Node] = {}
    for body, (editor, storage) in drafts.items():
        gains |= gain.estimate(body.graph, storage, body.place.in_control_flow)
        gains |= {n.region: -math.inf for n in storage.nodes.values() if _may_cancel(editor, n)}
        nodes |= {(body, node.equation): node for node in storage.nodes.values()}

    linked: dict[Node, list[set[Node]]] = defaultdict(list)
    for expression, group in twins.among(bodies).items():
        rounding = [(body, equation) for body, equation in group if _rounds(equation)]
        holders = {nodes[twin].region for twin in rounding if twin in nodes}
        # A loop's order of summing depends on the sizes.
        sizes = {nodes[twin].sum_pattern for twin in rounding if twin in nodes}
        is_with_xla = expression in twins.out_of_reach or any(t not in nodes for t in rounding)
        for region in holders:
            linked[region].append(holders)
            if is_with_xla or len(sizes) > 1:
                gains[region] = -math.inf

    chosen: set[Node] = set()
    for together in _connected(list(gains), linked):
        if sum(map(gains.__getitem__, together)) > 0:
            chosen.update(together)
    for body, (editor, storage) in drafts.items():
        storage.nodes = {v: node for v, node in storage.nodes.items() if node.region in chosen}
        if storage.nodes:
            body.graph = fuse_loops(body.graph, editor, storage)


def _may_cancel(editor: Editor, node: Node) -> bool:
    """Whether some releases of XLA avoid an overflow here, as by `log(exp(x)) = x`."""
    if node.name not in ("log", "sqrt", "mul", "div"):
        return False
    makers = [editor.any_producer(before_reshapes(editor, v)) for v in node.operation.invars]
    names = ["square" if m and is_square(m) else m and m.primitive.name for m in makers]
    match node.name, *names:
        case (
            ("log", "exp" | "pow") | ("sqrt", "square") | ("mul", "exp", "exp") | ("div", _, "exp")
        ):
            return True
    return False


def _rounds(equation: JaxprEqn) -> bool:
    return equation.primitive.name in operations.ROUNDING or equation.primitive.name == "reduce_sum"


def _draft(body: Body, twins: Twins) -> tuple[Editor, Storage]:
    """As if loops ran all that they can."""
    editor = Editor(body.graph.equations)

    def is_wanted(equation: JaxprEqn) -> bool:
        elements = max(value.aval.size for value in (equation.invars[0], equation.outvars[0]))
        # A small equation may get a loop in order to keep up with a large twin.
        maker = editor.producer(equation.invars[0]) if is_widening(equation) else equation
        is_twin = maker is not None and maker in twins and _rounds(maker)
        is_empty = not (equation.invars[0].aval.size and equation.outvars[0].aval.size)
        return not is_empty and (is_twin or elements >= gain.LEAST_ELEMENTS)

    nodes = find_nodes(body.graph, editor, is_wanted)
    twin_sums = {node for node in nodes.values() if node.is_sum and node.equation in twins}
    return editor, Storage(body.graph, editor, nodes, twin_sums)


def _connected(regions: list[Node], linked: dict[Node, list[set[Node]]]) -> Iterator[list[Node]]:
    seen: set[Node] = set()
    for first in regions:
        together = [] if first in seen else [first]
        seen.add(first)
        for region in together:
            for others in linked.get(region, ()):
                together += others - seen
                seen |= others
                others.clear()
        yield together
