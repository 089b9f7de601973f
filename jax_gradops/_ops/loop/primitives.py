"""The primitive of a fused loop. It is only ever lowered: the pass supplies its types."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_gradops._backend import ffi
from jax_gradops._ops.loop.code import Attributes
from jax_gradops._ops.loop.generated import generate

TARGET = "gradops_fused_loop_v1"

# Beside `loop`, its parameters are `in_place`, pairs of an operand and the result that overwrites
# it; `fused`, the names of the primitives that it replaces; and `types`, those of its results,
# since JAX lowers equations with the same operand types and parameters only once.
fused_loop_p = Primitive(ffi.PREFIX + "fused_loop")
fused_loop_p.multiple_results = True
fused_loop_p.def_abstract_eval(lambda *operands, types, **others: types)


def _lower(
    ctx: Any, *operands: Any, loop: Attributes, in_place: tuple[tuple[int, int], ...], **others: Any
) -> Any:
    generate(loop, ctx.avals_in, ctx.avals_out)
    rule = jax.ffi.ffi_lowering(TARGET, operand_output_aliases=dict(in_place))
    return rule(ctx, *operands, **ffi.encode(loop._asdict()))


mlir.register_lowering(fused_loop_p, _lower, platform="cpu")
