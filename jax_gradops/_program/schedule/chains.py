"""Chains layers with the loops round them, where their arrays are too large for the cache.

A chain runs all of its links on one band of the images before it goes on to the next. So what only
its links read, such as a normalised activation, is never written out; and the rest is read once.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from jax_gradops._ops.chain.primitives import MOST_LINKS
from jax_gradops._ops.loop.code import PLANES, ROWS
from jax_gradops._program.codegen.box import Sizes, fit
from jax_gradops._program.ir.batches import count_shards, is_batch_first
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Graph, Node, Value
from jax_gradops._program.ir.views import before_reshapes, readers_of
from jax_gradops._program.schedule import cost
from jax_gradops._program.schedule.joins import is_part
from jax_gradops._program.schedule.loops import Loop, Loops
from jax_gradops._program.schedule.storage import is_twin_sum
from jax_gradops._program.schedule.streaming import bytes_of
from jax_gradops._program.schedule.through_views import is_part_in_place

WEIGHT_GRAD = "gradops_conv_weight_grad"
_LAYERS = ("gradops_conv_forward", "gradops_conv_input_grad", WEIGHT_GRAD)


@dataclass(eq=False)
class Draft:
    """A chain in the making. All that it takes from outside is ready before its level."""

    links: list[Node | Loop]
    level: int
    images: int
    # New nodes, by which its layers read their loops.
    reshapes: list[Node] = field(default_factory=list)

    @property
    def layers(self) -> list[Node]:
        return [link for link in self.links if isinstance(link, Node)]

    @property
    def size(self) -> int:
        """In links. A weight gradient of a half type needs two more, to widen its operands."""
        return len(self.links) + 2 * sum(map(is_half_weight_grad, self.layers))

    @property
    def made(self) -> set[Value]:
        members = (own for link in self.links if isinstance(link, Loop) for own in link.results)
        return {layer.result for layer in self.layers} | {member.result for member in members}


def images_of(layer: Node) -> list[Value]:
    """Its operands that are cut into bands."""
    return layer.operands[: 2 if layer.kind == WEIGHT_GRAD else 1]


def is_half_weight_grad(node: Node) -> bool:
    return node.kind == WEIGHT_GRAD and node.result.dtype != np.float32


def has_window(layer: Node) -> bool:
    """Whether it mixes pixels."""
    window = layer.params["options"].window
    return window.taps > 1 or any(a.stride > 1 or a.low or a.high for a in window.axes)


def find_chains(graph: Graph, loops: Loops) -> list[Draft]:
    """Gives their layers loops of their own, and takes those out of the others."""
    layers = [node for node in graph.nodes if gains_by_chain(node) and _is_divided(graph, node)]
    # A weight gradient outside would keep the arrays that a chain is there to spare.
    apart = {node for node in graph.nodes if node.kind == WEIGHT_GRAD} - set(layers)
    kept = {before_reshapes(value) for node in apart for value in node.operands}
    layers = [layer for layer in layers if before_reshapes(layer.operands[0]) not in kept]
    drafts = _pair_gradients(layers, loops)
    _add_loops_before(graph, drafts, loops)
    reading = defaultdict(list)
    for loop in (own for own in loops if own.fixed_box is None):
        for read in loop.operands:
            reading[read.source].append(loop)
    makers: dict[Value, Draft] = {}
    chains = []
    for draft in sorted(drafts, key=lambda own: own.level):
        earlier = (makers[value] for value in _reads(draft.links) if value in makers)
        chain = next((own for own in earlier if _may_go_on(own, draft, loops)), draft)
        if chain is draft:
            chains.append(draft)
        else:
            chain.links += draft.links
            chain.reshapes += draft.reshapes
        for layer in (own for own in draft.layers if own.kind != WEIGHT_GRAD):
            if after := _loop_after(chain, layer, reading[layer.result], loops):
                chain.links.append(after)
        makers |= dict.fromkeys(chain.made, chain)
    return [chain for chain in chains if len(chain.links) > 1]


def gains_by_chain(layer: Node) -> bool:
    # The order of a weight gradient's sum, and so its last bits, depend on the bands.
    if layer.kind not in _LAYERS or layer.twins:
        return False
    options, arrays = layer.params["options"], [*layer.operands, layer.result]
    if options.channels_first or options.mirrored or options.padding_mode != "constant":
        return False
    if layer.result.dtype.itemsize > 4 or any(array.shape[0] != 1 for array in arrays):
        return False
    w = arrays[-1 if layer.kind == WEIGHT_GRAD else 1]
    x, y = layer.operands[0], arrays[1 if layer.kind == WEIGHT_GRAD else -1]
    sizes = options.window.input_size, options.window.output_size
    # An array's size must tell on which side of the window it lies.
    is_plain = sizes[0] == sizes[1] or math.prod(sizes[0]) != math.prod(sizes[1])
    is_thick = min(*map(math.prod, sizes), x.shape[-1], y.shape[-1]) > 1
    multiplications = x.shape[1] * math.prod(options.window.output_size) * w.size
    gain = cost.chain_gain(max(bytes_of(x), bytes_of(y)), multiplications)
    return is_plain and is_thick and gain > 0


def _is_divided(graph: Graph, layer: Node) -> bool:
    """Whether each device has whole images of its own."""
    arrays = images_of(layer)
    lie_alike = all(is_batch_first(graph, images) for images in arrays)
    return lie_alike and arrays[0].shape[1] % count_shards(graph) == 0


def _pair_gradients(layers: list[Node], loops: Loops) -> list[Draft]:
    """A weight gradient joins the other gradient of its layer, which reads the same `dy`."""
    levels, reading = loops.storage.levels, defaultdict(list)
    drafts = [Draft([layer], levels[layer], layer.operands[0].shape[1]) for layer in layers]
    for draft in (own for own in drafts if own.layers[0].kind != WEIGHT_GRAD):
        reading[before_reshapes(draft.layers[0].operands[0])].append(draft)
    for gradient in [own for own in drafts if own.layers[0].kind == WEIGHT_GRAD]:
        (layer,) = gradient.layers
        for other in (own for value in _reads([layer]) for own in reading[value]):
            pair, level = [*other.layers, layer], min(other.level, gradient.level)
            geometries = {(own.params["options"].window, own.operands[0].shape[1]) for own in pair}
            # So neither depends on the other.
            are_ready = all(loops.storage.ready[value] < level for value in _reads(pair))
            if len(pair) == 2 and len(geometries) == 1 and are_ready:
                other.level = level
                other.links.append(layer)
                drafts.remove(gradient)
                break
    return drafts


def _add_loops_before(graph: Graph, drafts: list[Draft], loops: Loops) -> None:
    """A value that only chains read is computed in each, and never stored.

    One that others read too is computed again for a weight gradient, if it need then not be kept.
    """
    storage, draft_of = loops.storage, {layer: draft for draft in drafts for layer in draft.layers}
    by_level = sorted(loops, key=lambda loop: loop.level)
    last_read = {read.source: loop.level for loop in by_level for read in loop.reads}
    for value in dict.fromkeys(before_reshapes(v) for layer in draft_of for v in images_of(layer)):
        member = storage.members.get(value)
        if member is None or member.is_sum:
            continue
        readers = dict.fromkeys(r for r in readers_of(value) if not storage.member_for(r))
        all_uses = [(r, v) for r in readers for v in r.operands if before_reshapes(v) is value]
        uses = [(r, v) for r, v in all_uses if r in draft_of and v in images_of(r)]
        sources = [read.source for read in storage.recipes[member].reads if read.coverage is None]
        if must_store := value in last_read or uses != all_uses:
            end = min((last_read[source] for source in sources), default=0)
            late = range(last_read.get(value, 0) + 1, end + 1)
            uses = [(r, v) for r, v in uses if r.kind == WEIGHT_GRAD and draft_of[r].level in late]
        # Otherwise more arrays would be kept for the backward pass, not fewer.
        elif len(sources) > 1 and len({draft_of[reader] for reader, _ in uses}) > 1:
            continue
        boxes, trial = {draft_of[r]: box_of(v) for r, v in uses}, Loop(storage, member, 0)
        if any(box_of(v) != boxes[draft_of[r]] or not _fits(trial, box_of(v)) for r, v in uses):
            continue
        if not must_store:
            loops.drop(member)
        for draft, box in boxes.items():
            draft.links.insert(0, loop := loops.add_alone(member, draft.level, box))
            for reader, operand in (use for use in uses if draft_of[use[0]] is draft):
                build = Builder(graph, reader)
                reader.read_instead(operand, build.reshape(loop.results[0].result, operand.shape))
                draft.reshapes += build.made


def _loop_after(chain: Draft, layer: Node, readers: list[Loop], loops: Loops) -> Loop | None:
    box = box_of(layer.result)
    for loop in sorted(readers, key=lambda own: own.level)[:1]:
        is_free = loop.fixed_box is None and not any(map(is_twin_sum, loop.results))
        is_free &= chain.size < MOST_LINKS
        if is_free and _fits(loop, box) and _are_ready(chain, [loop], loops):
            loop.fixed_box = box
            return loop
    return None


def _may_go_on(chain: Draft, draft: Draft, loops: Loops) -> bool:
    """Whether a chain can take on the links of a later draft, which read what it makes."""
    has_room = chain.size + draft.size < MOST_LINKS
    if not (has_room and chain.images == draft.images and _are_ready(chain, draft.links, loops)):
        return False
    boxes = dict(_boxes(chain.links))
    if any(boxes.get(value, box) != box for value, box in _boxes(draft.links)):
        return False
    if not any(map(has_window, draft.layers)):
        return True
    # What a window reads is computed for the rows round a band too, so it must stay inside.
    links, storage = {*chain.links, *draft.links}, loops.storage
    outside = {read.source for loop in loops if loop not in links for read in loop.operands}
    readers = {r for value in chain.made for r in readers_of(value) if not storage.member_for(r)}
    is_private = readers <= links and outside.isdisjoint(chain.made)
    return is_private and not any(map(has_window, chain.layers))


def _boxes(links: Iterable[Node | Loop]) -> Iterator[tuple[Value, Sizes | None]]:
    """The arrays that these cut into bands, and how they see them."""
    for link in links:
        if isinstance(link, Node):
            arrays = images_of(link) + [link.result] * (link.kind != WEIGHT_GRAD)
            yield from ((before_reshapes(value), box_of(value)) for value in arrays)
        else:
            made = (member.result for member in link.results if not member.is_sum)
            whole = (read.source for read in link.operands if read.coverage is None)
            yield from ((value, link.fixed_box) for value in (*made, *whole))


def _reads(links: Iterable[Node | Loop]) -> list[Value]:
    values: list[Value] = []
    for link in links:
        values += link.operands if isinstance(link, Node) else (r.source for r in link.operands)
    return list(map(before_reshapes, values))


def _are_ready(chain: Draft, links: list[Node | Loop], loops: Loops) -> bool:
    """Whether all that the links read is made before the chain, or in it band by band."""
    made = chain.made | Draft(links, 0, 0).made
    uncut: list[Value] = []
    for link in links:
        if isinstance(link, Node):
            uncut += map(before_reshapes, link.operands[len(images_of(link)) :])
        else:
            uncut += (read.source for read in link.operands if read.coverage)
    outside = (value for value in _reads(links) if value not in made)
    sums = chain.made - dict(_boxes(chain.links)).keys()
    is_cut = made.isdisjoint(uncut) and sums.isdisjoint(_reads(links))
    return is_cut and all(loops.storage.ready[v] < chain.level for v in outside)


def box_of(images: Value) -> Sizes:
    return images.shape[1], math.prod(images.shape[2:-1]), images.shape[-1]


def _fits(loop: Loop, box: Sizes) -> bool:
    # In a chain, it could not read or write these where they lie.
    has_views = any(is_part_in_place(read.source) for read in loop.operands)
    has_views |= any(is_part(member.result) for member in loop.results)
    if has_views or loop.elements != math.prod(box):
        return False
    for coverage, is_sum in loop.arrays(loop.operands):
        own = fit(coverage, box, is_sum)
        # What has rows must have them for each image, and no sum is for each image.
        is_by_image = bool(own.axes & PLANES)
        is_cut = is_by_image or box[0] == 1 if own.axes & ROWS else not (is_sum and is_by_image)
        if not (own.is_exact and is_cut):
            return False
    # Bands add up their sums, in float32.
    sums = (member for member in loop.results if member.is_sum)
    return all(own.result.dtype == np.float32 and not own.is_maximum for own in sums)
