"""Moves the addition of a bias into the epilogue of the convolution or product before it."""

from jax.extend.core import primitives

from jax_gradops._ops.conv.primitives import forward_p, input_grad_p
from jax_gradops._program.graph import Editor, Graph, JaxprEqn, Value, rewrite
from jax_gradops._program.twins import Twins
from jax_gradops._program.views import before_broadcast, is_widening, pattern_of, sole_source


def fold_biases(graph: Graph, twins: Twins) -> Graph:
    def rule(editor: Editor, equation: JaxprEqn) -> list[Value] | None:
        if equation.primitive is not primitives.add_p:
            return None
        result = equation.outvars[0].aval
        # In a half type the epilogue rounds otherwise than the addition would.
        is_widened = any(r and is_widening(r) for r in graph.readers[equation.outvars[0]])
        if result.dtype.itemsize == 2 and (is_widened or equation in twins):
            return None
        for y, bias in (equation.invars, equation.invars[::-1]):
            layer = editor.producer(sole_source(editor, graph, y), forward_p, input_grad_p)
            if not layer or len(layer.invars) != 2 or y.aval.size != result.size:
                continue
            shape = layer.outvars[0].aval.shape
            channels = 2 if layer.params["options"].channels_first else len(shape) - 1
            source, pattern = before_broadcast(editor, bias, result.shape)
            if pattern == pattern_of((size, axis == channels) for axis, size in enumerate(shape)):
                row = editor.reshape(source, (1, shape[channels]))
                return [editor.reshape(editor.repeat(layer, *layer.invars, row), result.shape)]
        return None

    return rewrite(graph, rule)
