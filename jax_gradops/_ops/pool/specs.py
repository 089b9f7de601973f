"""The specs of the max and average pools."""

from dataclasses import replace

import numpy as np

from jax_gradops._core.images import input_shape, output_shape, window_attributes
from jax_gradops._core.options import WindowOptions
from jax_gradops._core.spec import Attributes, Call, Operand, Result, Role, Spec, Target
from jax_gradops._ops.pool import lax_route
from jax_gradops._ops.pool.options import AvgPoolOptions
from jax_gradops._ops.pool.winners import no_winner


def _winners_dtype(options: WindowOptions, dtype: np.dtype) -> np.dtype:
    return no_winner(options.window).dtype


def _avg_attributes(options: AvgPoolOptions) -> Attributes:
    # A divisor of 0 tells the handler to count cells.
    rule = {"count_include_pad": options.count_include_pad, "divisor": float(options.divisor or 0)}
    return {**window_attributes(options), **rule}


def _if_general(call: Call, kernel: str) -> str | None:
    """For the passes that are one `reduce_window` on the XLA route."""
    if kernel in ("pool_stencil", "pool_shared_windows"):
        return None
    return "XLA is expected to be faster for this window, layout or channel count"


_X = Operand("x", Role.PER_EXAMPLE)
_DY = Operand("dy", Role.PER_EXAMPLE)
_WINNERS = Operand("winners", Role.PER_EXAMPLE, _winners_dtype)
_Y = Result("y", Role.PER_EXAMPLE, output_shape)
_DX = Result("dx", Role.PER_EXAMPLE, input_shape)

MAX = Spec(
    "max_pool",
    operands=(_X,),
    results=(_Y,),
    target=Target("gradops_max_pool_v1", window_attributes, slower_on_cuda=_if_general),
    lax_route=lax_route.max_pool,
)
# The same handler, which finds the winners if it is given a result for them.
MAX_AND_WINNERS = replace(
    MAX,
    name="max_pool_winners",
    results=(_Y, Result("winners", Role.PER_EXAMPLE, output_shape, _winners_dtype)),
    target=Target("gradops_max_pool_v1", window_attributes),
    lax_route=lax_route.max_pool_winners,
)
GATHER = Spec(
    "max_pool_gather",
    operands=(_X, _WINNERS),
    results=(_Y,),
    target=Target("gradops_max_pool_gather_v1", window_attributes),
    lax_route=lax_route.max_pool_gather,
)
SCATTER = Spec(
    "max_pool_scatter",
    operands=(_DY, _WINNERS),
    results=(_DX,),
    target=Target("gradops_max_pool_scatter_v1", window_attributes),
    lax_route=lax_route.max_pool_scatter,
)
AVG = Spec(
    "avg_pool",
    operands=(_X,),
    results=(_Y,),
    target=Target("gradops_avg_pool_v1", _avg_attributes, slower_on_cuda=_if_general),
    lax_route=lax_route.avg_pool,
)
AVG_GRAD = Spec(
    "avg_pool_grad",
    operands=(_DY,),
    results=(_DX,),
    target=Target("gradops_avg_pool_grad_v1", _avg_attributes, slower_on_cuda=_if_general),
    lax_route=lax_route.avg_pool_grad,
)
