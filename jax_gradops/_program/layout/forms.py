"""Writes one node anew, for images whose channels have moved behind their pixels."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jax.core import ShapedArray

from jax_gradops._backend import route
from jax_gradops._core.images import CHANNELS_FIRST
from jax_gradops._core.spec import Call
from jax_gradops._program.codegen.instructions import is_elementwise, is_reduction
from jax_gradops._program.ir.builder import Builder, is_in_order
from jax_gradops._program.ir.graph import Node, Value
from jax_gradops._program.ir.views import is_broadcast, is_reshape

# These take the channels of a channels-first image as part of their batch.
_BY_CHANNEL = ("gradops_max_pool", "gradops_avg_pool", "gradops_resize")
# Each parameter of a move that has an entry for every axis, or that names axes.
_FOR_EACH_AXIS = ("start_indices", "limit_indices", "strides", "padding_config")
_AXIS = {"concatenate": "dimension", "split": "axis"}
_MOVES = (*_AXIS, "slice", "pad", "rev")


class Channels(NamedTuple):
    """In an array of any shape, the elements lie by example, then by channel, then by pixel."""

    examples: int
    number: int

    def is_moved_in(self, value: Value) -> bool:
        return 1 < self.number < value.size // self.examples


# Gives an image with its channels last, in any shape.
Moved = Callable[[Value], Value]


class Form(NamedTuple):
    """A node in the other layout."""

    # Those of its operands and results whose channels move.
    images: dict[Value, Channels]
    # Gives its results, in any shape.
    write: Callable[[Builder, Moved], Sequence[Value]]
    # Other arrays, which it has to transpose.
    copied: Sequence[Value] = ()
    # If it is one of our kernels.
    call: Call | None = None


class _Axes(NamedTuple):
    """A shape's axes, split where the channels start and end."""

    sizes: list[int]
    owners: list[int]  # the axis that each is a part of
    first: int  # of the channels
    end: int

    @property
    def order(self) -> list[int]:
        return [*range(self.first), *range(self.end, len(self.sizes)), *range(self.first, self.end)]

    def only(self, kept: Iterable[int]) -> "_Axes":
        """For an array that is broadcast along the other axes."""
        kept = set(kept)
        pairs = zip(self.sizes, self.owners, strict=True)
        return self._replace(sizes=[size if axis in kept else 1 for size, axis in pairs])

    @property
    def channels(self) -> Channels:
        examples, channels = self.sizes[: self.first], self.sizes[self.first : self.end]
        return Channels(math.prod(examples), math.prod(channels))

    @property
    def moved_shape(self) -> list[int]:
        return [self.sizes[axis] for axis in self.order]

    def move(self, build: Builder, value: Value) -> Value:
        return build.transpose(build.reshape(value, self.sizes), self.order)

    def move_back(self, build: Builder, value: Value) -> Value:
        return build.transpose(build.reshape(value, self.moved_shape), np.argsort(self.order))


def _axes_of(shape: Sequence[int], channels: Channels) -> _Axes | None:
    start, end = channels.examples, channels.examples * channels.number
    sizes, owners, outside = [], [], 1
    for axis, size in enumerate(shape):
        edges = [outside, *sorted({e for e in (start, end) if outside < e < outside * size})]
        for low, high in pairwise([*edges, outside * size]):
            if not low or high % low:
                return None
            sizes.append(high // low)
            owners.append(axis)
        outside *= size
    reach = np.cumprod(sizes, dtype=object).tolist()
    if end not in reach:
        return None
    return _Axes(sizes, owners, sum(own <= start for own in reach), reach.index(end) + 1)


def _whole_axes(value: Value, channels: Channels) -> _Axes:
    """Its own axes where they allow it, so that its transposes merge with the program's."""
    pixels = value.size // math.prod(channels)
    return _axes_of(value.shape, channels) or _Axes([*channels, pixels], [0, 1, 2], 1, 2)


def move(build: Builder, value: Value, channels: Channels) -> Value:
    return _whole_axes(value, channels).move(build, value) if channels.is_moved_in(value) else value


def move_back(build: Builder, moved: Value, like: Value, channels: Channels) -> Value:
    if channels.is_moved_in(like):
        moved = _whole_axes(like, channels).move_back(build, moved)
    return build.reshape(moved, like.shape)


def moves_channels(node: Node, image: Value, channels: Channels) -> bool:
    """Whether it is a transpose to or from the image with its channels last, and so cancels."""
    axes = _axes_of(image.shape, channels)
    if node.kind != "transpose" or not axes or len(axes.sizes) != image.ndim:
        return False
    order = node.params["permutation"]
    last = np.argsort(order) if image is node.result else order
    return is_in_order(axes.moved_shape, [axes.order.index(axis) for axis in last])


def form_of(node: Node, image: Value, channels: Channels) -> Form | None:
    """Given one of its images. None if the node has to see that as it is."""
    if is_reshape(node):
        images = dict.fromkeys([node.operands[0], node.result], channels)
        return Form(images, lambda build, moved: [moved(node.operands[0])])
    if node.kind.startswith(_BY_CHANNEL):
        form = _of_pool(node, channels)
    elif is_elementwise(node) or is_broadcast(node) or is_reduction(node):
        form = _of_arithmetic(node, channels)
    elif node.kind in _MOVES:
        form = _of_move(node, image, channels)
    else:
        form = form_of_layer(node)
    return form if form and form.images.get(image) == channels else None


def form_of_layer(node: Node) -> Form | None:
    """None unless it is one of our kernels, on channels-first arrays."""
    spec = route.SPECS.get(node.primitive)
    if not spec or not spec.layout_flags(node.params["options"]).get(CHANNELS_FIRST.name):
        return None
    layouts = [own.layout for own in spec.operands[: len(node.operands)]] + [spec.results[0].layout]
    arrays = list(zip(layouts, [*node.operands, node.result], strict=True))
    images = [value for layout, value in arrays if layout is CHANNELS_FIRST]
    shapes = {v: [v.shape[axis] for axis in CHANNELS_FIRST.to_standard(v.ndim)] for v in images}
    # The same value may be its weights too.
    if len(images) < sum(value in shapes for _, value in arrays) or not all(v.size for v in images):
        return None
    channels = {v: Channels(math.prod(v.shape[:2]), v.shape[2]) for v in images}
    options = replace(node.params["options"], channels_first=False)
    return _of_kernel(node, channels, shapes, options)


def _of_kernel(
    node: Node, images: dict[Value, Channels], shapes: dict[Value, list[int]], options: Any
) -> Form:
    types = (ShapedArray(shapes.get(v, v.shape), v.dtype) for v in node.operands)
    call = route.call_for(node.primitive, options, *types)
    return Form(images, partial(_again, node, shapes, {"options": options}), call=call)


def _again(
    node: Node, shapes: dict[Value, list[int]], params: dict[str, Any], build: Builder, moved: Moved
) -> list[Value]:
    operands = (build.reshape(moved(v), shapes[v]) if v in shapes else v for v in node.operands)
    types = [build.type(shapes.get(v, v.shape), v.dtype) for v in node.results]
    return build.node(node.primitive, types, *operands, **{**node.params, **params}).results


def _of_pool(node: Node, channels: Channels) -> Form | None:
    arrays, (problems, batch, *_) = [*node.operands, *node.results], node.result.shape
    if any(value.shape[0] != problems or not value.size for value in arrays):
        return None
    if channels.examples % problems or problems * batch % math.prod(channels):
        return None
    count = channels.number
    shapes = {v: [problems, batch // count, *v.shape[2:-1], v.shape[-1] * count] for v in arrays}
    return _of_kernel(node, dict.fromkeys(arrays, channels), shapes, node.params["options"])


def _of_move(node: Node, image: Value, channels: Channels) -> Form | None:
    axes = _axes_of(image.shape, channels)
    arrays = [value for value in (*node.operands, *node.results) if value.ndim]
    if not axes or len(axes.sizes) != image.ndim or not all(value.size for value in arrays):
        return None
    own, order = {v: axes._replace(sizes=list(v.shape)) for v in arrays}, axes.order
    given = {name: value for name, value in node.params.items() if value is not None}
    params: dict[str, Any] = {
        name: tuple(given[name][axis] for axis in order) for name in _FOR_EACH_AXIS if name in given
    }
    if name := _AXIS.get(node.kind, ""):
        params[name] = order.index(given[name])
    if node.kind == "rev":
        params["dimensions"] = tuple(sorted(map(order.index, given["dimensions"])))
    shapes = {value: own[value].moved_shape for value in arrays}
    return Form({v: own[v].channels for v in arrays}, partial(_again, node, shapes, params))


def _of_arithmetic(node: Node, channels: Channels) -> Form | None:
    """All of its arrays have some of the axes of the largest."""
    is_sum, first = is_reduction(node), node.operands[0]
    largest = first if is_sum else node.result
    if not largest.size or not (axes := _axes_of(largest.shape, channels)):
        return None
    own = {largest: axes}
    if is_sum:
        own[node.result] = axes.only(set(range(first.ndim)).difference(node.params["axes"]))
    else:
        for value in (value for value in node.operands if value.ndim):
            places = node.params.get("broadcast_dimensions", range(value.ndim))
            own[value] = axes.only(a for a, n in zip(places, value.shape, strict=True) if n > 1)
    real = [value for value in own if own[value].channels.is_moved_in(value)]
    images = {value: channels for value in real if own[value].channels == channels}

    def write(build: Builder, moved: Moved) -> list[Value]:
        def operand(value: Value) -> Value:
            if value in images:
                return build.reshape(moved(value), own[value].moved_shape)
            return own[value].move(build, value) if value in own else value

        operands, shape = list(map(operand, node.operands)), own[node.result].moved_shape
        if node.kind == "broadcast_in_dim":
            return [build.broadcast(operands[0], shape)]
        if not is_sum:
            return [build.again(node, *operands, shape=shape)]
        summed = [i for i, a in enumerate(axes.order) if axes.owners[a] in node.params["axes"]]
        shape = [size for axis, size in enumerate(shape) if axis not in summed]
        total = build.again(node, *operands, shape=shape, axes=tuple(summed))
        return [total if node.result in images else own[node.result].move_back(build, total)]

    return Form(images, write, [value for value in real if value not in images])
