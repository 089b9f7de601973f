"""Finds the groups of nodes that pass channels-first images, and moves the channels of some."""

from dataclasses import dataclass, field
from functools import cached_property

from jax_gradops._backend import route
from jax_gradops._backend.backends import CPU
from jax_gradops._core.spec import Call
from jax_gradops._dropin import costs
from jax_gradops._dropin.thresholds import THREADS
from jax_gradops._dropin.vocabulary import MOVES
from jax_gradops._program.codegen.instructions import is_elementwise
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Freedom, Graph, Node, Value, remove_unused
from jax_gradops._program.ir.jaxprs import to_equation
from jax_gradops._program.ir.patterns import rewrite
from jax_gradops._program.ir.views import is_kernel
from jax_gradops._program.layout.forms import (
    Channels,
    Form,
    form_of,
    form_of_layer,
    move,
    move_back,
    moves_channels,
)
from jax_gradops._program.rewrites import transposes
from jax_gradops._program.schedule.streaming import Streaming, bytes_of

# The kernels must gain this many times what the copies cost at best. Small ones cost far more.
_MARGIN = 4
# Beyond this many times its kernels' largest image, a group is no part of a network.
_MOST_GROWTH = 8


@dataclass(eq=False)
class Group:
    forms: dict[Node, Form] = field(default_factory=dict)
    images: dict[Value, Channels] = field(default_factory=dict)

    @cached_property
    def copies(self) -> list[Value]:
        """What XLA would have to transpose, other than where that undoes a transpose."""
        edges = []
        for image, channels in self.images.items():
            users = (image.producer, *image.readers)
            outside = (n for n in users if n not in self.forms or image not in self.forms[n].images)
            cancel = (moves_channels(node, image, channels) for node in outside)
            if channels.is_moved_in(image) and not all(cancel):
                edges.append(image)
        return edges + [value for form in self.forms.values() for value in form.copied]


def move_channels_last(program: Graph) -> None:
    for graph in list(program.with_bodies(Freedom.FULL)):
        groups = [group for group in _find_groups(graph) if _may_move(graph, group)]
        chosen, spent = Group(), 0
        for group in (group for group in groups if gain_of(group) > 0):
            added = sum(map(bytes_of, group.copies))
            if spent + added <= graph.analysis(Streaming).allowance:
                chosen.forms |= group.forms
                chosen.images |= group.images
                spent += added
        if chosen.forms:
            _move(graph, chosen)
            rewrite(graph, transposes.RULES)


def _find_groups(graph: Graph) -> list[Group]:
    """No two share a node, and an image that several have is alike in all."""
    taken, groups = Group(), []

    def fits(form: Form | None) -> bool:
        return bool(form and all(taken.images.get(v, c) == c for v, c in form.images.items()))

    for layer in graph.nodes:
        if layer in taken.forms or not fits(first := form_of_layer(layer)):
            continue
        group, pending = Group(), [(layer, first)]
        for node, form in pending:
            if not form or node in taken.forms or not fits(form):
                continue
            new = {v: own for v, own in form.images.items() if v not in group.images}
            for own in (group, taken):
                own.forms[node] = form
                own.images |= new
            pending += (
                (other, form_of(other, image, channels))
                for image, channels in new.items()
                if channels.is_moved_in(image)
                for other in (image.producer, *image.readers)
                if other not in taken.forms
            )
        groups.append(group)
    return groups


def _may_move(graph: Graph, group: Group) -> bool:
    sizes = {image.size for image in group.images}
    largest = max(v.size for n, form in group.forms.items() if is_kernel(n) for v in form.images)
    is_network = max(sizes) <= _MOST_GROWTH * largest
    return is_network and sizes.isdisjoint(graph.analysis(_sizes_in_twin_sums))


def _sizes_in_twin_sums(graph: Graph) -> set[int]:
    """A layout decides the order of sums, in layers and pools too, and twins must keep theirs."""
    twins = (node for node in graph.nodes if node.twins)
    summing = (node for node in twins if not (is_elementwise(node) or node.kind in MOVES))
    return {value.size for node in summing for value in (*node.operands, *node.results)}


def gain_of(group: Group) -> float:
    """In nanoseconds, by the handlers' own estimates."""
    gain = 0.0
    for node, form in group.forms.items():
        if form.call:
            gain += _time(route.call_of(to_equation(node))) - _time(form.call)
    copied = sum(value.size for value in group.copies)
    return gain - _MARGIN * costs.xla_time({"transposes": copied}, THREADS)


def _time(call: Call) -> float:
    return CPU.plan(call, THREADS).nanoseconds


def _move(graph: Graph, group: Group) -> None:
    moved: dict[Value, Value] = {}
    builders = {node: Builder(graph, node) for node in graph.nodes if node in group.forms}
    others: dict[Value, Value] = {}
    for node, build in builders.items():

        def moved_image(image: Value, build: Builder = build) -> Value:
            if image not in moved:
                moved[image] = move(build, image, group.images[image])
            return moved[image]

        form = group.forms[node]
        for old, new in zip(node.results, form.write(build, moved_image), strict=True):
            (moved if old in form.images else others)[old] = new
    for node, build in reversed(builders.items()):
        for old in (value for value in node.results if value.readers):
            if old in others:
                old.replace_by(build.reshape(others[old], old.shape))
            else:
                old.replace_by(move_back(build, moved[old], old, group.images[old]))
        node.remove()
    nodes = [
        new for node in graph.nodes for new in (builders[node].made if node in builders else [node])
    ]
    remove_unused(nodes)
    graph.commit(nodes)
