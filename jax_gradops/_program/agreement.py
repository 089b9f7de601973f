"""Keeps twins equal where their route alone does not: see `twins.py`."""

from collections.abc import Sequence
from dataclasses import replace

from jax import lax
from jax.extend.core import primitives

from jax_gradops._ops.conv.primitives import forward_p, input_grad_p
from jax_gradops._program.bodies import Body
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, Var, is_ours, rewrite
from jax_gradops._program.twins import Twins
from jax_gradops._program.views import before_reshapes


def agree_on_methods(bodies: Sequence[Body], twins: Twins) -> None:
    """Twin layers that differ, as in the size of their batch, get the direct method.

    The last bits of Winograd's depend on the shapes.
    """
    direct = set()
    for group in twins.among(bodies).values():
        layers = [e for _, e in group if e.primitive in (forward_p, input_grad_p)]
        if len({(e.params["options"], e.invars[0].aval.shape) for e in layers}) > 1:
            direct.update(layers)

    def changed(layer: JaxprEqn) -> JaxprEqn:
        options = replace(layer.params["options"], precision=lax.Precision.HIGHEST)
        return layer.replace(params=layer.params | {"options": options})

    for body in bodies if direct else ():
        equations = [changed(e) if e in direct else e for e in body.graph.equations]
        body.graph = Graph(equations, body.graph.outputs)


def hide_reshapes(graph: Graph, twins: Twins) -> Graph:
    """Hides our results' shapes from XLA's twin sums, whose order they would change."""

    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if equation.primitive is not primitives.reduce_sum_p or equation not in twins:
            return None
        (terms,) = equation.invars
        kernel = editor.producer(source := before_reshapes(editor, terms))
        if source is terms or not (kernel and is_ours(kernel)):
            return None
        editor.define([hidden := Var(terms.aval)], lax.optimization_barrier_p, terms)
        return [editor.repeat(equation, hidden)]

    return rewrite(graph, rule)
