"""Padding, for the shared suites."""

from functools import partial

import jax.numpy as jnp
from jax import lax

import jax_gradops as jg
from support import reference
from support.handler_calls import PAD, PADDED, X
from support.problems import Problem, composite, st, unmoved
from support.suite import Entry, Operator


def pad(form):
    widths = form.axes((0, 0), ((2, -1), (-2, 3), (1, 1))[: form.rank], (0, 1))[1:]

    def with_batch(array):
        return [(0, 0)] * (array.ndim - len(widths)) + list(widths)

    def stock(x, value):
        # Written so that the value's gradient does not rest on that of `lax.pad`.
        config = [(*pair, 0) for pair in with_batch(x)]
        return lax.pad(x, x.dtype.type(0), config) + value * lax.pad(
            jnp.zeros_like(x), x.dtype.type(1), config
        )

    return Operator(
        lambda x, value, **route: jg.pad(x, with_batch(x), value, **route),
        stock,
        [form.image(), ()],
        ("pad", "pad_value_grad"),
        lambda dy, x, value, **route: [jg.pad_backward(dy, with_batch(dy), **route)],
    )


@composite
def pad_problems(draw):
    rank = draw(st.integers(1, 5))
    shape = draw(st.tuples(*[st.integers(1, (300, 40, 11, 6, 4)[rank - 1])] * rank))
    widths = []
    for size in shape:
        low = draw(st.integers(-3, 4))
        widths.append((low, draw(st.integers(max(-3, -size - low), 4))))

    def function(x, value, pad_width, implementation, layout=None):
        return jg.pad(x, pad_width, value, implementation=implementation)

    return Problem(
        function,
        {"pad_width": widths},
        [shape, (), tuple(n + sum(pair) for n, pair in zip(shape, widths, strict=True))],
        [unmoved] * 3,
        partial(reference.pad, widths=widths),
        ("pad", "pad_value_grad"),
        has_addend=True,
        copies=True,
    )


ENTRIES = [Entry(pad, pad_problems)]
HANDLER_CALLS = {
    "pad": ({"x": X, "value": (1,), "y": PADDED}, PAD),
    "pad_value_grad": ({"dy": PADDED, "dvalue": (1,)}, PAD),
    "pad_repeat": ({"x": X, "y": PADDED}, PAD | {"mode": 1}),
    "pad_repeat_grad": ({"dy": PADDED, "dx": X}, PAD | {"mode": 1}),
}
