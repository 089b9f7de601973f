"""Makes new nodes."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Primitive, Var, primitives

from jax_gradops._core.meshes import retyped
from jax_gradops._ops.loop.code import Attributes
from jax_gradops._ops.loop.primitives import fused_loop_p
from jax_gradops._program.ir.graph import Graph, Node, Value
from jax_gradops._program.ir.jaxprs import evaluate_call, kind_of, node_of


class Builder:
    """What it makes stands for the node `like`, and gets its source line, mesh and twins."""

    def __init__(self, graph: Graph, like: Node) -> None:
        self.graph, self.like = graph, like
        self.made: list[Node] = []

    def type(self, shape: Sequence[int], dtype: Any) -> Any:
        return retyped(self.like.result.type, shape=tuple(shape), dtype=dtype, weak_type=False)

    def constant(self, number: Any, dtype: Any) -> Value:
        return Value(Literal(np.dtype(dtype).type(number), self.type((), np.dtype(dtype))))

    def node(
        self, primitive: Primitive, types: Sequence[Any], /, *operands: Value, **params: Any
    ) -> Node:
        """For results of any number and types."""
        results = [Value(Var(own)) for own in types]
        node = Node(kind_of(primitive, params), [*operands], results, primitive, params)
        node.equation, node.twins = self.like.equation, self.like.twins
        self.made.append(node)
        return node

    def add(
        self, primitive: Primitive, shape: Sequence[int], /, *operands: Value, **params: Any
    ) -> Value:
        """For one result, which has the dtype and the mesh of the last operand."""
        result = retyped(operands[-1].type, shape=tuple(shape), weak_type=False)
        return self.node(primitive, [result], *operands, **params).result

    def again(
        self, node: Node, *operands: Value, shape: Any = None, dtype: Any = None, **params: Any
    ) -> Value:
        """`node` on other operands, and perhaps with another type or other parameters."""
        own = node.result.type
        own = own if dtype is None else own.update(dtype=np.dtype(dtype))
        own = own if shape is None else retyped(own, shape=tuple(shape))
        new = self.node(node.primitive, [own], *operands)
        new.params, new.equation, new.twins = {**node.params, **params}, node.equation, node.twins
        return new.result

    def loop(
        self, loop: Attributes, types: Iterable[Any], operands: Iterable[Value], **params: Any
    ) -> Node:
        """A fused loop. By default it overwrites nothing, and is divided as the batch is."""
        usual = {"in_place": (), "fused": (), "shards": self.graph.shards}
        types = tuple(types)
        return self.node(fused_loop_p, types, *operands, loop=loop, types=types, **usual | params)

    def changed(self, node: Node, operands: Iterable[Value], **params: Any) -> list[Value]:
        """Like `again`, for a loop or a chain, whose results' `types` are a parameter."""
        params = {**node.params, **params}
        new = self.node(node.primitive, params["types"], *operands, **params)
        new.equation, new.twins = node.equation, node.twins
        return new.results

    def replace(self, nodes: Iterable[Node], old: Iterable[Value], new: Iterable[Value]) -> None:
        """Outside a rule, puts what it has made in the place of `nodes`. Sort the graph next."""
        for before, after in zip(old, new, strict=True):
            before.replace_by(self.reshape(after, before.shape))
        for node in nodes:
            node.remove()
        self.graph.nodes += self.made

    def call(self, function: Callable[..., Any], operands: Sequence[Value], *static: Any) -> Value:
        """Writes out `function(*static, *operands)`, which takes JAX's arrays and gives one."""
        types = tuple(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in operands)
        return self._write_out(_traced(function, static, types), operands)[0]

    def _write_out(self, closed: Any, operands: Sequence[Value]) -> list[Value]:
        def add(equation: Any, inputs: list[Value]) -> list[Value]:
            if equation.primitive is primitives.jit_p:
                return self._write_out(equation.params["jaxpr"], inputs)
            results = [Var(self.type(own.aval.shape, own.aval.dtype)) for own in equation.outvars]
            self.made.append(node := node_of(equation, inputs, results))
            node.equation, node.twins = self.like.equation, self.like.twins
            return node.results

        return evaluate_call(closed, operands, add)

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if value.shape == (shape := tuple(shape)):
            return value
        params = {"new_sizes": shape, "dimensions": None, "sharding": None}
        return self.add(primitives.reshape_p, shape, value, **params)

    def transpose(self, value: Value, order: Iterable[int]) -> Value:
        order = tuple(map(int, order))
        shape = [value.shape[axis] for axis in order]
        if is_in_order(value.shape, order):
            return self.reshape(value, shape)
        return self.add(primitives.transpose_p, shape, value, permutation=order)

    def broadcast(self, value: Value, shape: Sequence[int], axes: Any = None) -> Value:
        """`axes` are those that the value's own become: by default, the first."""
        if value.shape == (shape := tuple(shape)):
            return value
        axes = tuple(range(value.ndim) if axes is None else axes)
        params = {"shape": shape, "broadcast_dimensions": axes, "sharding": None}
        return self.add(primitives.broadcast_in_dim_p, shape, value, **params)

    def sum(self, value: Value, axes: Iterable[int]) -> Value:
        axes = tuple(axes)
        shape = [size for axis, size in enumerate(value.shape) if axis not in axes]
        return self.add(primitives.reduce_sum_p, shape, value, axes=axes, out_sharding=None)

    def convert(self, value: Value, dtype: Any) -> Value:
        """Like `again`, and unlike the others, this keeps an explicit sharding."""
        if value.dtype == (dtype := np.dtype(dtype)):
            return value
        result = value.type.update(dtype=dtype, weak_type=False)
        params = {"new_dtype": dtype, "weak_type": False, "sharding": None}
        return self.node(primitives.convert_element_type_p, [result], value, **params).result


def is_in_order(shape: Sequence[int], order: Sequence[int]) -> bool:
    """Whether a transpose to this order of axes would move no element."""
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


@lru_cache(maxsize=4096)
def _traced(function: Callable[..., Any], static: tuple[Hashable, ...], types: Any) -> Any:
    """Without meshes, since the body of a `shard_map` is edited from outside."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(partial(function, *static))(*types)
