"""Takes explicit shardings out of the types of a program that shards nothing but its batch.

Rules cannot make up such types, and XLA finds the same shardings from those of the inputs. Nodes
that no rule understands keep their types.
"""

from functools import cache, partial
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import Literal, Var, primitives
from jax.sharding import NamedSharding, PartitionSpec

from jax_gradops._backend.shards import Shards, is_replicated
from jax_gradops._core.jax_internals import context_on_mesh
from jax_gradops._program.ir.graph import OPAQUE, RETURN, Graph, Node, Value, remove_unused
from jax_gradops._program.ir.jaxprs import BODIES


def _is_explicit(own: Any) -> bool:
    return isinstance(own, ShapedArray) and bool(own.sharding.mesh.explicit_axes)


def _shards_only_the_batch(shards: Shards, own: Any) -> bool:
    spec = own.sharding.spec
    is_plain = is_replicated(own.sharding) or shards.axis_in(own.sharding) is not None
    return is_plain and not (spec.unreduced or spec.reduced)


def _only_changes_axis_types(node: Node) -> bool:
    """JAX's `auto_axes` leaves such nodes round our operators."""
    if node.kind != OPAQUE or node.primitive.name != "reshard":
        return False
    before, after = (value.type.sharding.mesh for value in (node.operands[0], node.result))
    return before.are_all_axes_auto or after.are_all_axes_auto


def keeps_types(node: Node) -> bool:
    return node.kind in (OPAQUE, RETURN, *BODIES)


def without_explicit_axes(shards: Shards, own: Any) -> Any:
    automatic = NamedSharding(shards.mesh, PartitionSpec())
    return own.update(sharding=automatic) if _is_explicit(own) else own


def make_automatic(graph: Graph) -> bool:
    """Returns whether it has."""
    types = {value.type for node in graph.nodes for value in (*node.operands, *node.results)}
    shards, explicit = graph.shards, list(filter(_is_explicit, types))
    if not (shards and explicit and all(_shards_only_the_batch(shards, own) for own in explicit)):
        return False
    plain = partial(without_explicit_axes, shards)
    context_for = cache(lambda context: context_on_mesh(context, shards.mesh))
    nodes: list[Node] = []
    # The types that JAX gave to the values that have lost them.
    declared: dict[Value, Any] = {}
    views: dict[tuple[Value, Any], Value] = {}

    def typed(value: Value, wanted: Any, reader: Node) -> Value:
        if value.type != wanted and value.literal is not None:
            return Value(Literal(value.literal, wanted))
        if value.type != wanted and (value, wanted) not in views:
            views[value, wanted] = Value(Var(wanted))
            copy = Node(OPAQUE, [value], [views[value, wanted]], primitives.copy_p)
            copy.equation = reader.equation or nodes[-1].equation
            nodes.append(copy)
        return views.get((value, wanted), value)

    for node in (*graph.nodes, graph.end):
        if _only_changes_axis_types(node):
            node.kind, node.primitive, node.params = "copy", primitives.copy_p, {}
        keeps = keeps_types(node)
        wanted = [declared.get(v, v.type) if keeps else plain(v.type) for v in node.operands]
        node.read([typed(v, own, node) for v, own in zip(node.operands, wanted, strict=True)])
        if not keeps:
            node.equation = node.equation.replace(ctx=context_for(node.equation.ctx))
            node.params = {k: None if k.endswith("sharding") else v for k, v in node.params.items()}
            for result in node.results:
                declared[result], result.type = result.type, plain(result.type)
                result.atom = Var(result.type)
        nodes.append(node)
    remove_unused(nodes[:-1])
    graph.commit(nodes[:-1])
    return True
