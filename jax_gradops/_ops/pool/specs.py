"""The specs of the max and average pools."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jax_gradops._backend.stand_ins import any_number
from jax_gradops._core.images import input_shape, output_shape, window_attributes
from jax_gradops._core.options import WindowOptions
from jax_gradops._core.spec import (
    NATIVE,
    Attributes,
    BackendSpec,
    DefaultRoute,
    Operand,
    Result,
    Role,
    Spec,
    Target,
    element,
)
from jax_gradops._ops.pool import lax_route
from jax_gradops._ops.pool.options import AvgPoolOptions
from jax_gradops._ops.pool.winners import no_winner


def _winners_dtype(options: WindowOptions, dtype: np.dtype) -> np.dtype:
    return no_winner(options.window).dtype


def _avg_attributes(options: AvgPoolOptions) -> Attributes:
    # A divisor of 0 tells the handler to count cells.
    rule = {"count_include_pad": options.count_include_pad, "divisor": float(options.divisor or 0)}
    return {**window_attributes(options), **rule}


# For the passes that are one `reduce_window` on the XLA route.
_SPECIALISED_ONLY = {
    "pool": DefaultRoute("XLA is expected to be faster for this window, layout or channel count"),
    "pool_stencil": NATIVE,
    "pool_shared_windows": NATIVE,
}


def _target(
    name: str,
    attributes: Callable[[Any], Attributes],
    on_cuda: DefaultRoute | Mapping[str, DefaultRoute] = NATIVE,
) -> Target:
    return Target(name, attributes, any_number, cpu=BackendSpec(NATIVE), cuda=BackendSpec(on_cuda))


_X = Operand("x", Role.PER_EXAMPLE, element)
_DY = Operand("dy", Role.PER_EXAMPLE, element)
_WINNERS = Operand("winners", Role.PER_EXAMPLE, _winners_dtype)
_Y = Result("y", Role.PER_EXAMPLE, element, output_shape)
_DX = Result("dx", Role.PER_EXAMPLE, element, input_shape)

MAX = Spec(
    "max_pool",
    operands=(_X,),
    results=(_Y,),
    target=_target("gradops_max_pool_v1", window_attributes, _SPECIALISED_ONLY),
    lax_route=lax_route.max_pool,
)
# The same handler, which finds the winners if it is given a result for them.
MAX_AND_WINNERS = replace(
    MAX,
    name="max_pool_winners",
    results=(_Y, Result("winners", Role.PER_EXAMPLE, _winners_dtype, output_shape)),
    target=_target("gradops_max_pool_v1", window_attributes),
    lax_route=lax_route.max_pool_winners,
)
GATHER = Spec(
    "max_pool_gather",
    operands=(_X, _WINNERS),
    results=(_Y,),
    target=_target("gradops_max_pool_gather_v1", window_attributes),
    lax_route=lax_route.max_pool_gather,
)
SCATTER = Spec(
    "max_pool_scatter",
    operands=(_DY, _WINNERS),
    results=(_DX,),
    target=_target("gradops_max_pool_scatter_v1", window_attributes),
    lax_route=lax_route.max_pool_scatter,
)
AVG = Spec(
    "avg_pool",
    operands=(_X,),
    results=(_Y,),
    target=_target("gradops_avg_pool_v1", _avg_attributes, _SPECIALISED_ONLY),
    lax_route=lax_route.avg_pool,
)
AVG_GRAD = Spec(
    "avg_pool_grad",
    operands=(_DY,),
    results=(_DX,),
    target=_target("gradops_avg_pool_grad_v1", _avg_attributes, _SPECIALISED_ONLY),
    lax_route=lax_route.avg_pool_grad,
)
