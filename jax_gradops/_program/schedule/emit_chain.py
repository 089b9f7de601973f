"""Puts a chain into the graph, as one node in place of its links."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jax.core import ShapedArray

from jax_gradops._backend import route
from jax_gradops._backend.shards import shard_shape
from jax_gradops._core.geometry import Axis, Window
from jax_gradops._ops.chain.primitives import (
    MOST_ARRAYS,
    MOST_BANDS,
    Chain,
    Cut,
    Link,
    chain_p,
    check,
    on_one_device,
)
from jax_gradops._ops.loop.code import COLUMNS, PLANES, ROWS
from jax_gradops._program.ir.batches import count_shards
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import Graph, Node, Value
from jax_gradops._program.ir.jaxprs import to_equation
from jax_gradops._program.ir.views import before_reshapes, readers_of
from jax_gradops._program.schedule import cost
from jax_gradops._program.schedule.boxes import copying_loop
from jax_gradops._program.schedule.chains import (
    WEIGHT_GRAD,
    box_of,
    has_window,
    images_of,
    is_half_weight_grad,
)
from jax_gradops._program.schedule.streaming import bytes_of

# An array as a link sees it.
_View = tuple[Value, tuple[int, ...], Cut]
# Enough tasks for many cores, unless their sums would take more than this many bytes.
_MOST_SLICES, _LEAST_SLICES, _SLICES_BYTES = 128, 32, 2**21
# Bands shrink to give many cores this many. With more, two cores would lose 4% to the overlaps.
_ENOUGH_BANDS = 32
# A band has this many times the rows that a window makes it compute again.
_ROWS_FOR_EACH_OVERLAP = 5


class _Views:
    """Gives each array one shape, which all of a chain's links take it in."""

    def __init__(self, layers: Sequence[Node], devices: int) -> None:
        # Without a layer, each device's rows count as one image.
        self.images, self.devices = layers[0].operands[0].shape[1] if layers else devices, devices
        windows = (layer.params["options"].window for layer in layers if has_window(layer))
        self.window = next(windows, None)

    def spatial(self, pixels: int) -> tuple[int, ...]:
        """Of one image."""
        sizes = (self.window.input_size, self.window.output_size) if self.window else ()
        return next((own for own in sizes if math.prod(own) == pixels), (pixels,))

    def by_row(self, value: Value, channels: int) -> _View:
        spatial = self.spatial(value.size // self.images // channels)
        return before_reshapes(value), (1, self.images, *spatial, channels), Cut.BY_ROW

    def of_loop(self, loop: Node) -> tuple[Link, list[_View]]:
        attributes, views = loop.params["loop"], []
        for value, axes in zip([*loop.operands, *loop.results], attributes.axes, strict=True):
            channels = attributes.sizes[2] if axes & COLUMNS else 1
            if axes & ROWS:
                views.append(self.by_row(value, channels))
            elif axes & PLANES:
                views.append((before_reshapes(value), (1, self.images, channels), Cut.BY_IMAGE))
            else:
                views.append((before_reshapes(value), (channels,), Cut.WHOLE))
        sizes = shard_shape(attributes.sizes, self.devices)
        return Link(None, attributes._replace(sizes=sizes), (), ()), views

    def of_layer(self, layer: Node) -> tuple[Link, list[_View]]:
        options, arrays = layer.params["options"], [*layer.operands, layer.result]
        cut = images_of(layer) + [layer.result] * (layer.kind != WEIGHT_GRAD)
        views = [
            self.by_row(v, v.shape[-1]) if v in cut else (before_reshapes(v), v.shape, Cut.WHOLE)
            for v in arrays
        ]
        if not has_window(layer):
            spatial, place = views[0][1][2:-1], -1 if layer.kind == WEIGHT_GRAD else 1
            options = replace(options, window=Window(tuple(Axis(n, 1, 1, 1) for n in spatial)))
            (w, shape, _), taps = views[place], (1,) * len(spatial)
            shape = (*shape[:3], *taps) if options.filters_first else (1, *taps, *shape[-2:])
            views[place] = w, shape, Cut.WHOLE
        return Link(route.SPECS[layer.primitive], options, (), ()), views

    def count_bands(self, views: Sequence[_View]) -> int:
        """On each device."""
        by_row = [(bytes_of(value), shape[2]) for value, shape, cut in views if cut is Cut.BY_ROW]
        images, largest = self.images // self.devices, max(by_row)[0] / self.devices
        in_cache = math.ceil(largest / cost.BAND_BYTES)
        wanted = min(max(in_cache, min(_ENOUGH_BANDS, 4 * (in_cache - 1))), MOST_BANDS)
        if wanted <= images:
            return wanted
        overlap = self.window.axes[0].extent - self.window.axes[0].stride if self.window else 0
        tallest = max(rows for _, rows in by_row) // max(_ROWS_FOR_EACH_OVERLAP * overlap, 1)
        most = min(tallest, MOST_BANDS // images, *(rows for _, rows in by_row))
        # A power of two shares out evenly among the usual numbers of cores.
        parts = min(2 ** round(math.log2(wanted / images)), max(most, 1))
        return images * 2 ** (parts.bit_length() - 1)


def _widened(build: Builder, images: Value) -> Value:
    float32 = np.dtype("float32")
    return copying_loop(build, images, box_of(images), float32, "convert_element_type").result


def _with_wide_sums(graph: Graph, node: Node) -> list[Node]:
    """The links for a node. Bands add up a weight gradient in float32, and it is rounded once."""
    if not is_half_weight_grad(node):
        return [node]
    build = Builder(graph, node)
    wide = build.again(node, *(_widened(build, own) for own in node.operands), dtype=np.float32)
    links = list(build.made)
    build.replace([node], node.results, [build.convert(wide, node.result.dtype)])
    return links


def emit_chain(graph: Graph, given_nodes: Sequence[Node]) -> None:
    """`given_nodes` are the links, in their order. Sort the graph next."""
    nodes = [link for node in given_nodes for link in _with_wide_sums(graph, node)]
    layers = [node for node in nodes if node.primitive in route.SPECS]
    shapes = _Views(layers, devices := count_shards(graph))
    links = [shapes.of_layer(node) if node in layers else shapes.of_loop(node) for node in nodes]
    views = list(dict.fromkeys(view for _, own in links for view in own))
    operands = [view for view in views if view[0].producer not in nodes]
    made = [view for view in views if view[0].producer in nodes]
    results = [view for view in made if not set(readers_of(view[0])) <= set(nodes)]
    inner = [view for view in made if view not in results]
    if len(views) > MOST_ARRAYS:
        return
    places = {view: place for place, view in enumerate([*operands, *results, *inner])}

    def placed(node: Node, link: Link, own: list[_View]) -> Link:
        numbers, count = tuple(map(places.__getitem__, own)), len(node.operands)
        return link._replace(operands=numbers[:count], results=numbers[count:])

    bands = shapes.count_bands(views)
    sums = sum(bytes_of(value) for value, _, cut in results if cut is Cut.WHOLE)
    chain = Chain(
        links=tuple(placed(node, *own) for node, own in zip(nodes, links, strict=True)),
        cuts=tuple(cut for *_, cut in places),
        inner_types=tuple(
            ShapedArray(shard_shape(shape, devices), v.dtype) for v, shape, _ in inner
        ),
        bands=bands,
        slices=min(bands, _MOST_SLICES, max(_LEAST_SLICES, _SLICES_BYTES // max(sums, 1))),
    )
    build = Builder(graph, (layers or nodes)[0])
    types = tuple(build.type(shape, value.dtype) for value, shape, _ in results)
    given = [build.reshape(value, shape) for value, shape, _ in operands]
    parts = on_one_device(chain, [*given, *types], devices)
    check(chain, parts[: len(given)], parts[len(given) :])
    params = {"chain": chain, "types": types, "replaced": tuple(map(to_equation, nodes))}
    new = build.node(chain_p, types, *given, shards=graph.shards, in_place=(), **params).results
    build.replace(nodes, (old for old, *_ in results), new)
