"""Makes a layer's weight gradient wait for its input gradient.

An optimiser overwrites donated weights as soon as it has their gradient. Unless XLA can see that
the input gradient has read them by then, it first copies them all, in every step.
"""

from jax_gradops._backend import route
from jax_gradops._core.meshes import retyped
from jax_gradops._ops.conv.primitives import forward_p, input_grad_p, weight_grad_p
from jax_gradops._ops.loop.primitives import fused_loop_p
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Var, in_order, variables
from jax_gradops._program.views import before_reshapes, is_reshape


def order_gradients(graph: Graph) -> Graph:
    editor = Editor(graph.equations)
    awaited = _read_before_any_kernel(graph)
    # By the array that they multiply with weights that the caller passed in.
    layers: dict[Var, JaxprEqn] = {}
    first_readers: dict[Var, JaxprEqn] = {}
    for equation in graph.equations:
        sources = [before_reshapes(editor, value) for value in equation.invars]
        if not is_reshape(equation):
            first_readers |= {v: equation for v in variables(sources) if v not in first_readers}
        is_layer = equation.primitive in (forward_p, input_grad_p)
        if is_layer and len(variables(sources[:2])) == 2 and not editor.producer(sources[1]):
            layers[sources[0]] = equation

    def waiting(gradient: JaxprEqn) -> JaxprEqn:
        if gradient.primitive is not weight_grad_p or gradient.outvars[0] in awaited:
            return gradient
        x, dy = (before_reshapes(editor, value) for value in gradient.invars)
        # A transposed layer's input gradient is a forward pass of the first operand.
        layer = next((layers[value] for value in variables([dy, x]) if value in layers), None)
        if layer is None:
            return gradient
        results = layer.outvars
        # Reading the gradient itself would keep a loop from overwriting it.
        if (reader := first_readers.get(results[0])) and reader.primitive is fused_loop_p:
            results = reader.outvars
        smallest = min(results, key=lambda v: v.aval.size)
        # In a `shard_map`, the operands must vary along the same axes.
        own = gradient.invars[0].aval
        is_alike = smallest.aval == retyped(
            own, shape=smallest.aval.shape, dtype=smallest.aval.dtype
        )
        if any(value is x for value in results) or not is_alike:
            return gradient
        return gradient.replace([*gradient.invars, smallest])

    equations = list(map(waiting, graph.equations))
    return graph if equations == list(graph.equations) else in_order(equations, graph.outputs)


def _read_before_any_kernel(graph: Graph) -> set[Var]:
    """The values on which some kernel or effect depends. To delay those could make a cycle."""
    awaited: set[Var] = set()
    for equation in reversed(graph.equations):
        is_kernel = equation.primitive in route.SPECS or equation.primitive is fused_loop_p
        if is_kernel or equation.effects or not awaited.isdisjoint(equation.outvars):
            awaited.update(variables(equation.invars))
    return awaited
