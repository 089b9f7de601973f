"""Keeps sharded types away from the primitives, which see only automatic and manual mesh axes."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from math import prod
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_gradops._core.dtypes import widen


def vary_together(*arrays: Any) -> list[Any]:
    """In `shard_map`, makes each array vary over every mesh axis that one does. None stays None."""

    def varying(array: Any) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(arrays)))

    def cast(array: Any) -> Any:
        missing = axes - varying(array)
        if not missing:
            return array
        # A set's order could differ between processes, and so could their programs.
        ordered = tuple(name for name in _mesh_of(arrays).axis_names if name in missing)
        # Widened because the transpose of this is a sum.
        return lax.pcast(widen(array), ordered, to="varying").astype(array.dtype)

    return jax.tree.map(cast, list(arrays))


def retyped(array_type: Any, **changes: Any) -> Any:
    """The type of a primitive's result, of any rank, with an operand's mesh and varying axes."""
    return array_type.update(sharding=array_type.sharding.update(spec=PartitionSpec()), **changes)


def _mesh_of(arrays: Sequence[Any]) -> AbstractMesh:
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays)]
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in (current, *meshes) if not mesh.empty), current)


def may_be_sharded(arrays: Sequence[Any]) -> bool:
    """Whether a primitive's operands are known to lie on a mesh that XLA will partition over."""
    mesh = _mesh_of(arrays)
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def call_on_mesh(
    function: Callable[..., Any], arrays: Sequence[Any], result_specs: Callable[[], Any]
) -> Any:
    """`function(*arrays)`, where `function` binds our primitives and the arrays have any types.

    On an explicit mesh it is left to XLA's partitioner, and `result_specs()` gives the
    `PartitionSpec` of each result.
    """
    mesh, arrays = _mesh_of(arrays), vary_together(*arrays)
    if not mesh.explicit_axes:
        return function(*arrays)
    shardings = jax.tree.map(partial(NamedSharding, mesh), result_specs())
    if mesh.manual_axes:
        # JAX cannot differentiate a `shard_map` that has residuals from inside `auto_axes`.
        whole = jax.sharding.reshard(arrays, NamedSharding(mesh, PartitionSpec()))
        return jax.sharding.reshard(function(*whole), shardings)
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    return automatic(*arrays)


def _spec_like(array: Any, result: Any) -> PartitionSpec:
    """That of `array`, on the axes of `result` that its shards divide."""
    if array is None:
        return PartitionSpec()
    sharding = jax.typeof(array).sharding

    def divides(names: Any, size: int) -> bool:
        names = jax.tree.leaves(names)
        return size % prod(sharding.mesh.shape[name] for name in names) == 0

    pairs = zip(sharding.spec, result.shape, strict=True)
    return PartitionSpec(*(names if divides(names, size) else None for names, size in pairs))


def operator_body(
    static: int, sharded_like: int | tuple[int | None, ...] = 0
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates the part of an operator that binds primitives.

    Args:
        static: How many arguments come before the arrays.
        sharded_like: The array whose explicit sharding the results take, or one for each result.
            None replicates it.
    """

    def decorate(body: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(body)
        def run(*arguments: Any) -> Any:
            function, arrays = partial(body, *arguments[:static]), arguments[static:]

            def specs_like(place: int | None, results: Any) -> Any:
                array = None if place is None else arrays[place]
                return jax.tree.map(partial(_spec_like, array), results)

            def result_specs() -> Any:
                plain = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arrays)
                results = jax.eval_shape(function, *plain)
                return jax.tree.map(specs_like, sharded_like, results, is_leaf=lambda p: p is None)

            return call_on_mesh(function, arrays, result_specs)

        # The jit makes an eager call one dispatch, and traces equal layers once.
        return jax.jit(run, static_argnums=range(static), inline=True)

    return decorate
