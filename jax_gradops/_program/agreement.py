"""Keeps twins equal where their route alone does not: see `twins.py`."""

from collections.abc import Sequence
from dataclasses import replace

from jax import lax
from jax.extend.core import primitives

from jax_gradops._ops.conv.primitives import forward_p, input_grad_p
from jax_gradops._program.bodies import Body
from jax_gradops._program.graph import (
    Editor,
    Graph,
    JaxprEqn,
    Value,
    Var,
    is_ours,
    rewrite,
    variables,
)
from jax_gradops._program.loops.operations import is_elementwise
from jax_gradops._program.twins import Twins
from jax_gradops._program.views import before_reshapes, is_reshape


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
    summed: set[Var] = set()
    read: set[Var] = set()  # by more than a reshape
    for equation in reversed(graph.equations):
        is_sum = equation.primitive is primitives.reduce_sum_p and equation in twins
        leads_to_sum = not summed.isdisjoint(equation.outvars)
        if is_sum or (leads_to_sum and is_elementwise(equation)):
            summed.update(variables(equation.invars))
            read.update(variables(equation.invars))
        elif leads_to_sum and is_reshape(equation):
            summed.update(variables(equation.invars))

    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if read.isdisjoint(equation.outvars) or not is_reshape(equation):
            return None
        kernel = editor.producer(before_reshapes(editor, equation.invars[0]))
        if not (kernel and is_ours(kernel)):
            return None
        reshaped = editor.repeat(equation, *equation.invars)
        editor.define([hidden := Var(reshaped.aval)], lax.optimization_barrier_p, reshaped)
        return [hidden]

    return rewrite(graph, rule) if read else graph
