"""Derives a primitive from its spec: result types, eager calls, batching and lowering."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching

from jax_gradops._backend import route
from jax_gradops._backend.ffi import PREFIX
from jax_gradops._core.geometry import check_elements
from jax_gradops._core.meshes import retyped
from jax_gradops._core.options import Options
from jax_gradops._core.spec import Result, Role, Spec
from jax_gradops._primitives.problems import count_problems
from jax_gradops._primitives.vmap import batch


def define(spec: Spec) -> Primitive:
    """A primitive with every rule but those for derivatives. Its one parameter is `options`.

    It returns a list of arrays if the spec has several results, and otherwise the one array.
    """
    primitive = Primitive(PREFIX + spec.name)
    primitive.multiple_results = len(spec.results) > 1
    primitive.def_abstract_eval(partial(_result_types, spec))
    primitive.def_impl(partial(_run_eagerly, primitive))
    batching.fancy_primitive_batchers[primitive] = partial(batch, primitive, spec)
    route.register(primitive, spec)
    return primitive


def as_function(primitive: Primitive) -> Callable[..., Any]:
    """A function of the options and the operands that binds it."""
    return lambda options, *operands: primitive.bind(*operands, options=options)


def _check_operands(spec: Spec, operands: Sequence[Any], options: Options) -> None:
    required = sum(not operand.optional for operand in spec.operands)
    if not required <= len(operands) <= len(spec.operands):
        names = ", ".join(operand.name for operand in spec.operands)
        raise TypeError(f"{spec.name} takes the operands {names}; got {len(operands)}")
    for declared, array in zip(spec.operands, operands, strict=False):
        if array.dtype != (wanted := declared.dtype(options, operands[0].dtype)):
            raise TypeError(f"{spec.name}: {declared.name} must be {wanted}; got {array.dtype}")


def _result_types(spec: Spec, *operands: Any, options: Options) -> Any:
    _check_operands(spec, operands, options)
    element = operands[0].dtype
    # Refuses "native" now, so that the error points at the caller's line.
    route.dtype_obstacle(element, options)
    problems = count_problems(operand.shape for operand in operands)
    # The rule of `lax`'s primitives, so that ours give the same types in their place.
    weak_type = all(operand.weak_type for operand in operands)

    def result_type(result: Result) -> Any:
        per_example = spec.role_of(result, options) is Role.PER_EXAMPLE
        examples = [spec.batch_size(options, operands)] if per_example else []
        shape = (problems, *examples, *result.shape(options, *operands))
        check_elements(f"the result of {spec.name}", shape)
        dtype = result.dtype(options, element)
        return retyped(operands[0], shape=shape, dtype=dtype, weak_type=weak_type)

    types = tuple(map(result_type, spec.results))
    return types if len(types) > 1 else types[0]


@partial(jax.jit, static_argnums=(0, 1))
def _compiled(primitive: Primitive, options: Options, *operands: jax.Array) -> Any:
    return primitive.bind(*operands, options=options)


def _run_eagerly(primitive: Primitive, *operands: jax.Array, options: Options) -> Any:
    # Each of these modes makes jit run its function eagerly, which would come back here for ever.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _compiled(primitive, options, *operands)
