"""Resizing, for the shared suites. tests/ops/test_resize.py has the other methods and sizes."""

from functools import partial

import jax
import numpy as np

import jax_gradops as jg
from support.handler_calls import POOLED, X
from support.problems import composite, images, pooling, two_sizes
from support.suite import Entry, Operator


def resize(form):
    outputs = (14, 3, 6)[: form.rank]
    stock = partial(jax.image.resize, shape=form.image(outputs), method="linear")
    ours = partial(jg.resize, output_size=outputs, layout=form.layout)

    def backward(dy, x, **options):
        return [jg.resize_backward(dy, x.shape, layout=form.layout, **options)]

    return Operator(ours, stock, [form.image()], ("resize",), backward, "float32")


def triangles(inputs, outputs):
    """A row of weights for each output, from whole numbers."""
    distances = abs(
        (2 * np.arange(outputs)[:, None] + 1) * inputs - (2 * np.arange(inputs) + 1) * outputs
    )
    weights = np.maximum(2 * max(inputs, outputs) - distances, 0)
    return weights / weights.sum(1, keepdims=True)


def multiplied(x, matrices):
    """A weight of zero spreads no NaN."""
    x = np.float64(x)
    for axis, matrix in enumerate(matrices, start=1):
        x = np.moveaxis(x, axis, -1)
        x = np.stack([(x[..., row > 0] * row[row > 0]).sum(-1) for row in matrix], axis)
    return x


@composite
def resize_problems(draw):
    size, outputs = two_sizes(draw)
    matrices = list(map(triangles, size, outputs))

    def want(x, dy):
        return multiplied(x, matrices), multiplied(dy, [matrix.T for matrix in matrices])

    options = {"output_size": outputs}
    return pooling(jg.resize, options, images(draw, size), outputs, want, ("resize",))


ENTRIES = [Entry(resize, resize_problems, tolerance=2e-6)]
HANDLER_CALLS = {
    "resize": (
        {"x": X, "y": POOLED},
        {"starts": [0, 1, 3, 5], "counts": [2, 0, 1, 1], "weights": [0] * 4},
    )
}
