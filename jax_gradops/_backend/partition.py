"""Calls a handler so that XLA's partitioner runs it on each device's shard of the batch.

The partitioner splits only leading axes that every array of a call has, and the lowering does not
know how the batch is sharded. So (P, N, ...) becomes (P, D, N/D, ...) with D as large as any
sharding can be, every operand is broadcast along P and D, and the handler sees P*D problems. It
then gives D partial sums for each sum over the batch, which we add up.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from jax_gradops._backend import ffi
from jax_gradops._core.dtypes import accumulator_dtype, cast
from jax_gradops._core.layout import Shape
from jax_gradops._core.spec import Call, Operand, Result, Role


def devices_of(module: Any) -> int:
    """How many devices the partitioner will spread the operations of a module's context over."""
    context = module.axis_context
    if not isinstance(context, mlir.SPMDAxisContext):
        return context.num_devices
    sizes = context.mesh.shape
    return math.prod(size for name, size in sizes.items() if name not in context.manual_axes)


def applies_to(call: Call) -> bool:
    sizes = [size for array in (*call.operands, *call.results) for size in array.shape]
    return call.devices > 1 and not any(jax.export.is_symbolic_dim(n) or n == 0 for n in sizes)


def _rounds_sums(call: Call, element: np.dtype) -> bool:
    """Whether, with this element type, the handler would round a partial sum to a half type."""
    sums = (result for result in call.spec.results if result.role is Role.BATCH_SUM)
    dtypes = (result.dtype(call.options, element) for result in sums)
    return any(dtype != accumulator_dtype(dtype) for dtype in dtypes)


def count_shards(call: Call) -> int:
    """D: a multiple of the number of shards of the batch, whichever mesh axes they lie along."""
    batch = call.spec.batch_size(call.options, call.operands)
    if batch is None or not applies_to(call):
        return 1
    # A sum that is in a half type whatever the operands are must be taken in one piece.
    if _rounds_sums(call, accumulator_dtype(call.operands[0].dtype)):
        return 1
    return math.gcd(batch, call.devices)


def run(
    launch: ffi.Launch, call: Call, *operands: jax.Array, wide_sums: bool = False
) -> Sequence[jax.Array]:
    """`ffi.run` for any number of devices.

    Shards' sums must not be rounded before they are added. A handler that takes the attribute
    `wide_sums` sees to that; any other is given float32 operands.
    """
    if not applies_to(call):
        return ffi.run(launch, call.results, *operands)
    spec, options = call.spec, call.options
    problems, shards = call.results[0].shape[0], count_shards(call)
    element = operand_element = call.operands[0].dtype
    if shards > 1 and _rounds_sums(call, element):
        element = accumulator_dtype(element)
        if wide_sums:
            launch = launch._replace(attributes=(*launch.attributes, ("wide_sums", True)))
        else:
            operand_element = element

    def shard_shape(declared: Operand | Result, shape: Shape) -> Shape:
        """The axes after (P, D)."""
        if declared.role is Role.PER_EXAMPLE and shards > 1:
            return (shape[1] // shards, *shape[2:])
        return shape[1:]

    def split(declared: Operand, array: jax.Array) -> jax.Array:
        shape = shard_shape(declared, array.shape)
        array = cast(array, declared.dtype(options, operand_element))
        pieces = shards if declared.role is Role.PER_EXAMPLE else 1
        array = array.reshape(array.shape[0], pieces, *shape)
        return jnp.broadcast_to(array, (problems, shards, *shape))

    def join(declared: Result, array: jax.Array, wanted: Any) -> jax.Array:
        is_partial = declared.role is Role.BATCH_SUM and shards > 1
        return cast(array.sum(1) if is_partial else array.reshape(wanted.shape), wanted.dtype)

    def dtype(declared: Result) -> np.dtype:
        return declared.dtype(
            options, element if declared.role is Role.BATCH_SUM else operand_element
        )

    types = [
        ((problems, shards, *shard_shape(declared, result.shape)), dtype(declared))
        for declared, result in zip(spec.results, call.results, strict=True)
    ]
    if launch.workspace_bytes is not None:
        each = -(-launch.workspace_bytes // (problems * shards))
        types.append(((problems, shards, each), np.dtype(np.uint8)))
    arrays = ffi.bind(_lower, launch, types, *map(split, spec.operands, operands))
    return list(map(join, spec.results, arrays, call.results))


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


def _lower(ctx: Any, *operands: Any, launch: ffi.Launch, types: Any) -> Any:
    partitioning = {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": "2"}),
        "sdy.sharding_rule": _sharding_rule(ctx.avals_in, ctx.avals_out),
    }
    rule = jax.ffi.ffi_lowering(launch.target, extra_attributes=partitioning)
    return rule(ctx, *operands, **ffi.encode(dict(launch.attributes)), two_problem_axes=True)
