"""Calls a handler so that XLA's partitioner runs it on each device's share of the batch.

The partitioner shards only leading axes that every array of a call has, and the lowering does not
know how the batch is sharded. So (P, N, ...) becomes (P, D, N/D, ...) with D as large as any
sharding can be, every operand is repeated along P and D, and the handler sees P*D problems.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from jax_gradops._dtypes import widen
from jax_gradops._lowering import ffi
from jax_gradops._meshes import retyped
from jax_gradops._options import PadOptions

# Both are matched as suffixes, since the emulator has these targets under a prefix.
# Their results are sums over the batch.
_SUMS = (ffi.CONV_WEIGHT_GRAD, ffi.BIAS_GRAD, ffi.PAD_VALUE_GRAD)
# Only their first operands have a batch.
_WITH_PARAMETERS = (ffi.CONV_FORWARD, ffi.CONV_INPUT_GRAD, ffi.PAD)


def count_devices(ctx: Any) -> int:
    """How many devices the partitioner will spread the operation that is being lowered over."""
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext):
        return context.num_devices
    sizes = context.mesh.shape
    return math.prod(size for name, size in sizes.items() if name not in context.manual_axes)


def applies_to(call: ffi.Call) -> bool:
    sizes = [size for array in (*call.operands, *call.results) for size in array.shape]
    return call.devices > 1 and not any(jax.export.is_symbolic_dim(n) or n == 0 for n in sizes)


def count_shares(call: ffi.Call) -> int:
    """D: a multiple of the number of shards of the batch, whichever mesh axes they lie along."""
    options = call.options
    pads_batch = isinstance(options, PadOptions) and options.low[:1] + options.high[:1] != (0, 0)
    if pads_batch or not applies_to(call):
        return 1
    return math.gcd(call.operands[0].shape[1], call.devices)


def _in_shares(
    call: ffi.Call, operands: Sequence[jax.Array], run: Callable[..., Sequence[jax.Array]]
) -> list[jax.Array]:
    """The call's results, from `run(result types, *operands)` on arrays that start with (P, D)."""
    problems, shares = call.results[0].shape[0], count_shares(call)
    batched = 1 if call.target.endswith(_WITH_PARAMETERS) else len(operands)
    is_sum = call.target.endswith(_SUMS)
    summed = is_sum and shares > 1

    def split(shape: tuple[int, ...], has_batch: bool) -> tuple[int, ...]:
        if has_batch and shares > 1:
            return (shape[0], shares, shape[1] // shares, *shape[2:])
        return (shape[0], 1, *shape[1:])

    def spread(array: jax.Array, has_batch: bool) -> jax.Array:
        # A handler's result has the type of its operands, and a partial sum must not be rounded.
        array = (widen(array) if summed else array).reshape(split(array.shape, has_batch))
        return jnp.broadcast_to(array, (problems, shares, *array.shape[2:]))

    arrays = [spread(array, place < batched) for place, array in enumerate(operands)]
    types = [
        jax.ShapeDtypeStruct(
            (problems, shares, *split(result.shape, not is_sum)[2:]),
            arrays[0].dtype if summed else result.dtype,
        )
        for result in call.results
    ]
    return [
        part.sum(1).astype(result.dtype) if summed else part.reshape(result.shape)
        for part, result in zip(run(types, *arrays), call.results, strict=True)
    ]


def run(
    call: ffi.Call, operands: Sequence[jax.Array], workspace_bytes: int | None = None, **flags: bool
) -> Sequence[jax.Array]:
    """`ffi.run` for any number of devices."""
    if not applies_to(call):
        return ffi.run(call, operands, workspace_bytes, **flags)

    def launch(types: list[Any], *arrays: jax.Array) -> Sequence[jax.Array]:
        leading = types[0].shape[:2]
        if workspace_bytes is not None:
            each = -(-workspace_bytes // math.prod(leading))
            types = [*types, jax.ShapeDtypeStruct((*leading, each), np.uint8)]
        results = _call_p.bind(
            *arrays,
            target=call.target,
            options=call.options,
            flags=tuple(flags.items()),
            results=tuple((result.shape, result.dtype) for result in types),
        )
        return results[: len(call.results)]

    return _in_shares(call, operands, launch)


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any]) -> Any:
    """Tells Shardy that all the arrays have their first two axes in common, and no other."""
    sizes = list(results[0].shape[:2])

    def mapping(array: Any) -> Any:
        own = range(len(sizes), len(sizes) + array.ndim - 2)
        sizes.extend(array.shape[2:])
        axes = [sdy.DimMappingAttr.get([factor]) for factor in (0, 1, *own)]
        return sdy.TensorMappingAttr.get(axes)

    mappings = list(map(mapping, operands)), list(map(mapping, results))
    return sdy.OpShardingRuleAttr.get(sizes, *mappings, is_custom=True)


def _lower(ctx: Any, *operands: Any, target: str, options: Any, flags: Any, results: Any) -> Any:
    partitioning = {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": "2"}),
        "sdy.sharding_rule": _sharding_rule(ctx.avals_in, ctx.avals_out),
    }
    rule = jax.ffi.ffi_lowering(target, extra_attributes=partitioning)
    return rule(ctx, *operands, **ffi.attributes(options), **dict(flags), two_problem_axes=True)


# `ffi_call` cannot pass the partitioner's attributes.
_call_p = Primitive("partitioned_ffi_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(
    lambda first, *_, results, **params: [retyped(first, shape=s, dtype=d) for s, d in results]
)
mlir.register_lowering(_call_p, _lower)
