"""The least time of a step's convolutions and matrix products, with all else counted as free."""

import math
from typing import Any

import jax

from benchmarks.limits import Limits
from benchmarks.steps.training import Task
from jax_gradops._core.jax_internals import is_in_image_resize
from jax_gradops._dropin.jaxprs import equations_in


def least_seconds(task: Task, limits: Limits) -> float:
    model = task.in_flax()
    forward = jax.make_jaxpr(lambda x: task.forward(model, model.params, model.statistics, x))
    total = 0.0
    for equation, _ in equations_in(forward(task.images)):
        is_layer = equation.primitive.name in ("conv_general_dilated", "dot_general")
        if is_layer and not is_in_image_resize(equation):
            # Forward, `dx` and `dw`; but the images need no gradient.
            x: Any = equation.invars[0].aval
            passes = 2 if x.shape == task.images.shape else 3
            total += passes * limits.seconds(*_work(equation))
    return total


def _work(equation: Any) -> tuple[float, float]:
    """The FLOPs and the bytes of one pass."""
    x, w, y = arrays = [own.aval for own in (*equation.invars, *equation.outvars)]
    params, moved = equation.params, sum(a.size * a.dtype.itemsize for a in arrays)
    if equation.primitive.name == "dot_general":
        (summed, _), (batch, _) = params["dimension_numbers"]
        # An attention's scores need never leave the cache.
        return 2 * y.size * math.prod(x.shape[axis] for axis in summed), 0 if batch else moved
    filters = w.shape[params["dimension_numbers"].rhs_spec[0]]
    return 2 * y.size * w.size / filters / math.prod(params["lhs_dilation"]), moved
