"""Writes a graph as text, a node to a line."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from jax_gradops._backend import route
from jax_gradops._core.geometry import Window
from jax_gradops._program.ir.graph import OPAQUE, Graph, Node, Value

# These only repeat the result's type, or are too long to read.
_UNSHOWN = frozenset(
    ["new_sizes", "shape", "new_dtype", "types", "loop", "branches", "chain", "replaced"]
)
_LONGEST_PARAMETER = 100


def to_text(graph: Graph) -> str:
    return "\n".join(_lines(graph, defaultdict(count().__next__), defaultdict(count().__next__)))


def _lines(graph: Graph, numbers: dict[Value, int], twins: dict[Any, int]) -> Iterator[str]:
    def name(value: Value) -> str:
        is_number = value.literal is not None and not value.ndim
        is_number &= isinstance(value.dtype, np.dtype)  # as a random key is not
        return str(np.asarray(value.literal)) if is_number else f"v{numbers[value]}"

    def typed(values: list[Value]) -> str:
        return ", ".join(f"{name(v)}: {v.dtype}[{','.join(map(str, v.shape))}]" for v in values)

    yield f"given {typed(graph.inputs)}"
    for node in graph.nodes:
        arguments = list(map(name, node.operands))
        if node.primitive in route.SPECS:
            arguments = [f"{key}={name(value)}" for key, value in node.named_operands.items()]
        notes = [f"after {name(value)}" for value in node.after]
        notes += [f"twins {twins[node.twins]}"] if node.twins else []
        notes += [OPAQUE] if node.kind == OPAQUE else []
        call = f"{node.primitive}({', '.join([*arguments, *_parameters(node)])})"
        yield f"{typed(node.results)} = {call}" + "".join(f"; {note}" for note in notes)
        if "replaced" in node.params:
            yield f"    links: {', '.join(own.primitive.name for own in node.params['replaced'])}"
        for body in node.bodies:
            yield from (f"    {line}" for line in _lines(body, numbers, twins))
    yield f"return {', '.join(map(name, graph.end.operands))}"


def _parameters(node: Node) -> Iterator[str]:
    """A kernel's are the fields of its `options`, and of the window among those."""
    params = dict(node.params)
    if options := params.pop("options", None):
        for own in dataclasses.fields(options):
            if (value := getattr(options, own.name)) != own.default:
                params[own.name] = value
    if isinstance(window := params.get("window"), Window):
        margins = {"low": window.padding_low, "high": window.padding_high}
        params |= {"window": window.shape, "stride": window.stride, **margins}
    for name, value in params.items():
        text = "" if name in _UNSHOWN or "jaxpr" in name else str(value)
        if text not in ("", "None", "False", "()"):
            yield f"{name}={text if len(text) <= _LONGEST_PARAMETER else '...'}"
