"""The primitive of a fused loop. It is only ever lowered: the pass supplies its types."""

from functools import partial
from typing import Any

import jax

from jax_gradops._backend import ffi
from jax_gradops._backend.shards import Shards, lower_on_shards, shard_shape
from jax_gradops._ops.loop.code import COLUMNS, PLANES, ROWS, Attributes
from jax_gradops._ops.loop.generated import generate

TARGET = "gradops_fused_loop_v1"


def _lower(ctx: Any, *operands: Any, loop: Attributes, shards: Shards | None, **params: Any) -> Any:
    if shards:  # `loop.walks` is one device's already.
        own = loop._replace(sizes=shard_shape(loop.sizes, shards.devices))  # type: ignore[arg-type]
        run = partial(fused_loop_p.bind, loop=own, shards=None, **params)
        return lower_on_shards(ctx, operands, shards, divided_arrays(loop, len(operands)), run)
    generate(loop, ctx.avals_in, ctx.avals_out)
    rule = jax.ffi.ffi_lowering(TARGET, operand_output_aliases=dict(params["in_place"]))
    return rule(ctx, *operands, **ffi.encode(loop.given()))


def divided_arrays(loop: Attributes, operands: int) -> list[bool]:
    """Devices divide the box along its outermost axis. For each buffer, whether it has that."""
    axis = next((axis for axis, size in enumerate(loop.sizes) if size > 1), 0)
    has_axis = [bool(own & (PLANES, ROWS, COLUMNS)[axis]) for own in loop.axes]
    count = len(has_axis) - len(loop.result_values)
    results = sorted(dict(zip(loop.buffers, has_axis[count:], strict=True)).items())
    return [*has_axis[:count], *[True] * (operands - count), *(own for _, own in results)]


# Beside `loop` and `types`, its parameters are `in_place`, pairs of an operand and the result that
# overwrites it; `fused`, the names of the primitives that it replaces; and `shards`, if its batch
# is sharded.
fused_loop_p = ffi.typed_primitive("fused_loop", _lower)
