"""The primitive of a fused loop. It is only ever lowered: the pass supplies its types."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_gradops._backend import ffi
from jax_gradops._backend.shards import Shards, lower_on_shards, shard_shape
from jax_gradops._core.meshes import retyped
from jax_gradops._ops.loop.code import COLUMNS, PLANES, ROWS, Attributes
from jax_gradops._ops.loop.generated import generate

TARGET = "gradops_fused_loop_v1"

# Beside `loop`, its parameters are `in_place`, pairs of an operand and the result that overwrites
# it; `fused`, the names of the primitives that it replaces; `shards`, if its batch is sharded;
# and `types`, those of its results, since JAX lowers equations with the same operand types and
# parameters only once.
fused_loop_p = Primitive(ffi.PREFIX + "fused_loop")
fused_loop_p.multiple_results = True
fused_loop_p.def_abstract_eval(lambda *operands, types, **others: types)


def _lower(ctx: Any, *operands: Any, loop: Attributes, shards: Shards | None, **params: Any) -> Any:
    if shards:
        return _lower_on_shards(ctx, operands, loop, shards, params)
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


def _lower_on_shards(
    ctx: Any, operands: Sequence[Any], loop: Attributes, shards: Shards, params: dict[str, Any]
) -> Any:
    """`loop.walks` is one device's already."""
    are_divided = divided_arrays(loop, len(operands))
    own = loop._replace(sizes=shard_shape(loop.sizes, shards.devices))  # type: ignore[arg-type]

    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        like = partial(retyped, jax.typeof(arrays[0]))
        types = tuple(
            like(shape=shard_shape(result.shape, shards.devices), dtype=result.dtype)
            if is_divided
            else like(shape=result.shape, dtype=np.dtype("float32"))  # It is rounded only once.
            for result, is_divided in zip(ctx.avals_out, are_divided[len(arrays) :], strict=True)
        )
        return fused_loop_p.bind(*arrays, **params | {"loop": own, "shards": None, "types": types})

    return lower_on_shards(ctx, operands, shards, are_divided, run)


mlir.register_lowering(fused_loop_p, _lower, platform="cpu")
