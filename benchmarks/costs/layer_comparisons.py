"""A layer under `enable()`, `scan` and `vmap`, and at a larger batch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax import lax

from benchmarks.case import CHANNELS_LAST, LAYOUTS, Case, Role
from benchmarks.contenders import TORCH, Contender, torch_inputs
from benchmarks.conv_cases import torch_conv
from benchmarks.costs.comparison import ENABLED, JG, Comparison, jax_program, program
from benchmarks.layers import Layer
from benchmarks.operators import USUAL_PASSES, cases_of

EXAMPLES = 32
MEMBERS = 4
BATCH_FACTOR = 10


def under_enable(layer: Layer) -> Iterator[Comparison]:
    for case in cases_of(layer, USUAL_PASSES):
        ours, stock = _functions(case).values()
        for where, wrap in (("", lambda f: f), (" in scan", partial(_in_scan, case))):
            yield Comparison(
                f"{layer.name} {case.pass_name}{where}",
                [jax_program(ENABLED, wrap(stock), *_arrays(case))],
                [jax_program(JG, wrap(ours), *_arrays(case))],
            )


def per_example(layer: Layer) -> Iterator[Comparison]:
    forward, backward = cases_of(replace(layer, batch=EXAMPLES), ["forward", "dw"])
    x, w, dy = _arrays(backward)

    def one_by_one(conv: Callable[..., Any], loss: Callable[..., Any]) -> Callable[..., Any]:
        gradient = jax.grad(lambda w, x, dy: loss(conv(x[None], w)[0], dy))
        return jax.vmap(gradient, (None, 0, 0))

    def subjects(loss: Callable[..., Any]) -> list[Contender]:
        convs = _functions(forward).items()
        return [jax_program(label, one_by_one(conv, loss), w, x, dy) for label, conv in convs]

    # A linear loss needs no forward pass, which would dilute the ratio.
    yield Comparison(
        f"{layer.name} vmap(grad), dw",
        subjects(lambda y, dy: (y * dy).sum()),
        [jax_program("batch gradient", _functions(backward)[JG], x, w, dy)],
        align=lambda each, summed: ([each[0].sum(axis=0)], summed),
        allowance=jax_program("writing", partial(lax.broadcast, sizes=[EXAMPLES]), w),
    )
    # PyTorch would run it anyway.
    yield Comparison(
        f"{layer.name} vmap(grad), forward+dw",
        subjects(lambda y, _: (y**2).sum()),
        [_torch_per_example(layer, forward, layout) for layout in LAYOUTS],
    )


def ensemble(layer: Layer) -> Iterator[Comparison]:
    for case in cases_of(layer, USUAL_PASSES):
        members = [[array * (1 + index) for array in _arrays(case)] for index in range(MEMBERS)]
        stacked = [np.stack(arrays) for arrays in zip(*members, strict=True)]
        functions = _functions(case)
        calls = [jax_program(JG, functions[JG], *arrays).call for arrays in members]
        yield Comparison(
            f"{layer.name} {case.pass_name}, {MEMBERS} members",
            [jax_program(label, jax.vmap(f), *stacked) for label, f in functions.items()],
            [program("one by one", partial(_call_each, calls))],
            align=lambda whole, each: ([a[i] for i in range(MEMBERS) for a in whole], each),
        )


def larger_batch(layer: Layer) -> Iterator[Comparison]:
    for case in cases_of(layer, USUAL_PASSES):
        function = _functions(case)[JG]
        repeated = [
            np.concatenate([array] * BATCH_FACTOR) if role is Role.ACTIVATION else array
            for role, array in case.inputs
        ]
        yield Comparison(
            f"{layer.name} {case.pass_name}, batch {BATCH_FACTOR * layer.batch}",
            [jax_program(JG, function, *repeated)],
            [jax_program(f"{BATCH_FACTOR} x batch {layer.batch}", function, *_arrays(case))],
            align=partial(_last_repeat, case),
            baseline_calls=BATCH_FACTOR,
        )


def _functions(case: Case) -> dict[str, Callable[..., Any]]:
    """The pass on our operators, and on those of `lax`."""
    return {JG: partial(case.ours, CHANNELS_LAST), ENABLED: partial(case.stock[0], CHANNELS_LAST)}


def _arrays(case: Case) -> list[np.ndarray]:
    return [array for _, array in case.inputs]


def _in_scan(case: Case, function: Callable[..., Any]) -> Callable[..., Any]:
    """The pass on each half of the batch in turn."""
    is_split = [role is Role.ACTIVATION for role, _ in case.inputs]

    def scanned(*arrays: jax.Array) -> Any:
        def body(carry: None, parts: list[Any]) -> Any:
            return carry, function(
                *(a if p is None else p for a, p in zip(arrays, parts, strict=True))
            )

        halves = [
            array.reshape(2, -1, *array.shape[1:]) if split else None
            for array, split in zip(arrays, is_split, strict=True)
        ]
        return lax.scan(body, None, halves)[1]

    return scanned


def _torch_per_example(layer: Layer, forward: Case, layout: str) -> Contender:
    x, w = torch_inputs(forward, layout)
    gradient = torch.func.grad(lambda w, x: (torch_conv(layer, x[None], w) ** 2).sum())
    gradients = torch.func.vmap(gradient, in_dims=(None, 0))
    return program(TORCH, lambda: gradients(w, x).movedim((1, 2), (-1, -2)), layout)


def _call_each(calls: list[Callable[[], Any]]) -> list[Any]:
    return [call() for call in calls]


def _last_repeat(case: Case, large: list[Any], small: list[Any]) -> tuple[list[Any], list[Any]]:
    parts = [
        whole[-len(part) :] if role is Role.ACTIVATION else whole / BATCH_FACTOR
        for role, whole, part in zip(case.output_roles, large, small, strict=True)
    ]
    return parts, small
