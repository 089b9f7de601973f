"""Runs a call once on each device of a mesh, for that device's part of the batch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jax_gradops._core.layout import Shape
from jax_gradops._core.meshes import retyped


class Shards(NamedTuple):
    """A mesh whose devices each have a part of the batch. Its axes are automatic."""

    mesh: AbstractMesh
    names: tuple[str, ...]  # of the axes that have several devices, in the batch's order

    @property
    def devices(self) -> int:
        """Those that share the work."""
        return math.prod(self.mesh.shape[name] for name in self.names)

    @property
    def undivided(self) -> "Shards":
        """For a call that each device makes on whole arrays."""
        return self._replace(names=())

    def axis_in(self, sharding: Any) -> int | None:
        """The array's axis that this sharding divides as the batch is divided."""
        return next((axis for axis, own in _divided(sharding) if own == self.names), None)


def _divided(sharding: Any) -> list[tuple[int, tuple[str, ...]]]:
    """The axes of an array that several devices share, each with the names of the mesh's axes."""
    if not isinstance(sharding, NamedSharding):
        return []
    sizes = sharding.mesh.shape
    axes = (tuple(n for n in jax.tree.leaves(own) if sizes.get(n, 1) > 1) for own in sharding.spec)
    return [(axis, names) for axis, names in enumerate(axes) if names]


def shards_of(sharding: Any) -> Shards | None:
    """If it divides one axis of an array among all of its devices."""
    for _, names in _divided(sharding):
        mesh = sharding.mesh.abstract_mesh
        if math.prod(map(mesh.shape.__getitem__, names)) == mesh.size and not mesh.manual_axes:
            return Shards(mesh.update_axis_types(dict.fromkeys(mesh.shape, AxisType.Auto)), names)
    return None


def is_replicated(sharding: Any) -> bool:
    return not _divided(sharding)


def shard_shape(shape: Shape, devices: int) -> Shape:
    """Of one of so many equal runs of an array's elements."""
    for axis, size in enumerate(shape):
        if size % devices == 0:
            return (*shape[:axis], size // devices, *shape[axis + 1 :])
        if size > 1:
            break
    return (math.prod(shape) // devices,)


def lower_on_shards(
    ctx: Any,
    operands: Sequence[Any],
    shards: Shards,
    are_divided: Sequence[bool],
    run: Callable[..., Sequence[jax.Array]],
) -> Any:
    """Lowers `run(*arrays, types=...)`, which takes one device's arrays and gives such results.

    `are_divided` is for the operands and then the results, and those are shaped by `shard_shape`.
    Other operands are given whole. Other results are float32, are added up over the devices, and
    are then rounded once.
    """
    shapes, specs = [], []
    for array, is_divided in zip([*ctx.avals_in, *ctx.avals_out], are_divided, strict=True):
        own = shard_shape(array.shape, shards.devices) if is_divided else array.shape
        shapes.append(array.shape if len(own) == array.ndim else (array.size,))
        differ = (part != whole for part, whole in zip(own, shapes[-1], strict=True))
        specs.append(PartitionSpec(*(shards.names if axis else None for axis in differ)))
    count = len(operands)

    def on_one_device(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        like = partial(retyped, jax.typeof(arrays[0]))
        types = tuple(
            like(shape=shard_shape(result.shape, shards.devices), dtype=result.dtype)
            if is_divided
            else like(shape=result.shape, dtype=np.dtype("float32"))
            for result, is_divided in zip(ctx.avals_out, are_divided[count:], strict=True)
        )
        made = zip(run(*arrays, types=types), are_divided[count:], strict=True)
        return tuple(own if is_divided else lax.psum(own, shards.names) for own, is_divided in made)

    def on_all(*arrays: jax.Array) -> list[jax.Array]:
        in_specs, out_specs = tuple(specs[:count]), tuple(specs[count:])
        mapped = jax.shard_map(
            on_one_device, mesh=shards.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        made = zip(mapped(*map(lax.reshape, arrays, shapes)), ctx.avals_out, strict=True)
        return [own.reshape(wanted.shape).astype(wanted.dtype) for own, wanted in made]

    # What a node that no rule understands makes or reads may still have an explicit type.
    plain = NamedSharding(shards.mesh, PartitionSpec())
    types = ([own.update(sharding=plain) for own in side] for side in (ctx.avals_in, ctx.avals_out))
    ctx = ctx.replace(avals_in=next(types), avals_out=next(types))
    with jax.sharding.use_abstract_mesh(shards.mesh):
        return mlir.lower_fun(on_all)(ctx, *operands)
