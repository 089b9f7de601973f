"""The rewrites, in their order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jax_gradops._dropin.translation import has_operations
from jax_gradops._program.agreement import agree_on_methods, hide_reshapes
from jax_gradops._program.averages import fold_divisions
from jax_gradops._program.biases import fold_biases
from jax_gradops._program.bodies import Body, Place, all_bodies, closed, opened
from jax_gradops._program.flips import fold_flips
from jax_gradops._program.graph import Graph, has_plain_types
from jax_gradops._program.half_sums import widen_divisors, widen_half_sums
from jax_gradops._program.loops.choice import take_regions
from jax_gradops._program.loops.in_place import work_in_place
from jax_gradops._program.masks import select_behind_masks
from jax_gradops._program.ordering import order_gradients
from jax_gradops._program.padding import fold_padding
from jax_gradops._program.patches import copy_patches
from jax_gradops._program.products import leave_streamed_layers, take_products
from jax_gradops._program.repeats import fold_repeats
from jax_gradops._program.sharing import share_duplicates
from jax_gradops._program.takeovers import write_out_takeovers
from jax_gradops._program.transposes import cancel_transposes
from jax_gradops._program.twins import mark_twins
from jax_gradops._program.wide_layers import widen_layers


def optimise(jaxpr: Any, devices: int) -> Any:
    """For a whole CPU program. If there is nothing to gain, the result is `jaxpr` itself."""
    if not has_operations(jaxpr):
        return jaxpr
    program = opened(jaxpr, Place(is_on_one_device=devices == 1))
    bodies = list(all_bodies(program))
    plain = [body for body in bodies if has_plain_types(body.graph.equations)]
    others = list(set(bodies) - set(plain))
    # XLA could not split loops and products among devices.
    local = [body for body in plain if body.place.is_on_one_device]

    _apply(local, share_duplicates, select_behind_masks)
    twins = mark_twins(program)
    unchanged = [body.graph for body in bodies]

    _apply(bodies, widen_layers, widen_divisors)
    _apply(others, partial(fold_padding, may_reshape=False))
    _apply(others, partial(fold_divisions, twins=twins, may_reshape=False))
    _apply(plain, partial(fold_padding, may_reshape=True), copy_patches)
    _apply(local, partial(leave_streamed_layers, twins=twins))
    write_out_takeovers(plain, twins)
    _apply(plain, partial(fold_divisions, twins=twins, may_reshape=True))
    _apply(local, fold_repeats)
    take_products(bodies, local, twins)
    _apply(local, fold_flips, cancel_transposes, partial(fold_biases, twins=twins))
    agree_on_methods(bodies, twins)
    take_regions(bodies, local, twins)
    _apply(local, order_gradients, work_in_place)
    _apply(plain, partial(hide_reshapes, twins=twins))
    _apply(local, partial(widen_half_sums, may_reshape=True))
    _apply(list(set(bodies) - set(local)), partial(widen_half_sums, may_reshape=False))

    is_same = all(body.graph is graph for body, graph in zip(bodies, unchanged, strict=True))
    return jaxpr if is_same else closed(program)


def _apply(bodies: Sequence[Body], *rewrites: Callable[[Graph], Graph]) -> None:
    for body in bodies:
        for rewrite in rewrites:
            body.graph = rewrite(body.graph)
