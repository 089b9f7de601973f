"""All use of JAX's private API. Nothing private is touched until it is needed."""

import importlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from operator import attrgetter
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, primitives, take_current_trace
from jax.interpreters import ad, batching, mlir

from jax_gradops._core.dtypes import cast
from jax_gradops._core.switches import Switches, switches, taking_over

# From a primitive's present rule, the rule that replaces it.
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
_FIELDS: dict[type, str] = {
    Jaxpr: "constvars invars outvars effects debug_info replace",
    JaxprEqn: "effects source_info ctx replace",
    Literal: "val aval",
    Var: "aval",
}
# Those that name no operand, and so hold wherever their equation stands.
_PLAIN_EFFECTS = [
    "DebugEffect",
    "OrderedDebugEffect",
    "IOEffect",
    "OrderedIOEffect",
    "NamedAxisEffect",
]


def _replace(undo: ExitStack, table: dict[Any, Any], key: Any, wrap: Wrap) -> None:
    stock = table[key]
    table[key] = wrap(stock)
    undo.callback(table.__setitem__, key, stock)


def _replace_lowering(
    undo: ExitStack, primitive: Primitive, platform: str | None, wrap: Wrap
) -> None:
    private = importlib.import_module("jax._src.interpreters.mlir")
    table = private._platform_specific_lowerings[platform] if platform else private._lowerings
    stock = table.get(primitive) or private._lowerings[primitive]
    if primitive in table:
        undo.callback(table.__setitem__, primitive, table[primitive])
    else:
        undo.callback(table.pop, primitive, None)
    mlir.register_lowering(primitive, wrap(stock.rule), platform=platform, inline=stock.inline)


def replace_rules(
    lowerings: Iterable[tuple[Primitive, str | None, Wrap]],
    jvps: Mapping[Primitive, Wrap],
    batchers: Mapping[Primitive, Wrap],
) -> ExitStack:
    """Replaces all of the rules or none. Closing the result puts JAX's own back."""
    with ExitStack() as undo:
        try:
            # What the functions below need is looked up now, so that it cannot fail later.
            _ = taking_over.set_global, mlir.ModuleContext.__dataclass_fields__["lowering_cache"]
            _ = Jaxpr.eqns, attrgetter("primitive", "params", "invars", "outvars")(JaxprEqn)
            for primitive, platform, wrap in lowerings:
                _replace_lowering(undo, primitive, platform, wrap)
            for primitive, wrap in jvps.items():
                _replace(undo, ad.primitive_jvps, primitive, wrap)
            for primitive, wrap in batchers.items():
                _replace(undo, batching.fancy_primitive_batchers, primitive, wrap)
        except (ImportError, AttributeError, LookupError, TypeError) as error:
            raise RuntimeError(
                f"jax_gradops cannot be enabled on jax {jax.__version__}, whose private tables of "
                f"rules have changed ({error!r}). Upgrade jax_gradops, or use an older jax. The "
                "operators and jax_gradops.lax still work."
            ) from error
        return undo.pop_all()


def obstacle_to_fusion() -> str | None:
    """What has changed in JAX, of all that the pass over a program relies on."""
    private = vars(importlib.import_module("jax._src.interpreters.mlir"))
    stock = "lower_jaxpr_to_module" in private and private.get("jaxpr_subcomp")
    if not callable(stock) or list(inspect.signature(stock).parameters)[:2] != ["ctx", "jaxpr"]:
        return "its function for lowering them has moved"
    for kind, names in _FIELDS.items():
        for name in names.split():
            if not hasattr(kind, name):
                return f"{kind.__name__} has no {name}"
    return None


def replace_jaxpr_lowering(of_program: Wrap, of_equations: Wrap) -> ExitStack:
    """Wraps the function that lowers a program, and that of a module's context and a jaxpr."""
    undo = ExitStack()
    if obstacle := obstacle_to_fusion():
        _warn_of_no_fusion(obstacle)
    else:
        private = importlib.import_module("jax._src.interpreters.mlir")
        _replace(undo, vars(private), "lower_jaxpr_to_module", of_program)
        _replace(undo, vars(private), "jaxpr_subcomp", of_equations)
    return undo


@cache
def _warn_of_no_fusion(cause: str) -> None:
    warnings.warn(
        f"jax_gradops cannot rewrite programs on jax {jax.__version__} ({cause}), so it goes on as "
        "with fuse=False: convolutions and pools get its kernels, but nothing is fused. Upgrade "
        "jax_gradops, or use an older jax.",
        RuntimeWarning,
        stacklevel=1,
    )


def register_with_cpu_now(name: str, handler: Any) -> None:
    """`jax.ffi` waits until the backend starts. If this way has moved, it does nothing."""
    with suppress(ImportError, AttributeError, TypeError):
        importlib.import_module("jaxlib._jax").register_custom_call_target(name, handler, "cpu", 1)


def set_in_all_threads(on: bool, chosen: Switches) -> None:
    switches.set_global(chosen)
    taking_over.set_global(on)


def is_mapped(array: Any) -> bool:
    """Whether the innermost transformation of it is `vmap`."""
    return hasattr(array, "batch_dim")


def is_written_by_jax(jaxpr: Jaxpr) -> bool:
    """Whether it was traced from one of JAX's own functions, and at most transformed since."""
    return (jaxpr.debug_info.func_filename or "").startswith(jax.__path__[0] + os.sep)


def is_jnp_pad(name: str, jaxpr: Jaxpr) -> bool:
    """For the name and the body of a `jit`."""
    return name == "_pad" and is_written_by_jax(jaxpr)


def is_in_image_resize(equation: JaxprEqn) -> bool:
    """For one that was inlined from `jax.image.resize`, or from its gradient."""
    return "jit(_resize)" in str(equation.source_info.name_stack)


def counts_elements(random_bits: JaxprEqn) -> bool:
    """Whether Threefry's counters are the elements' places, as they are by default."""
    with random_bits.ctx.manager:
        return bool(jax.threefry_partitionable.value)


def has_plain_effects(effects: Iterable[Any]) -> bool:
    return all(type(effect).__name__ in _PLAIN_EFFECTS for effect in effects)


def is_unspecified(sharding: Any) -> bool:
    """For one of the shardings of a `jit`."""
    return type(sharding).__name__ == "UnspecifiedValue"


def is_annotated(equation: JaxprEqn) -> bool:
    """Whether the user has told XLA where or how to run it."""
    # Newer versions of JAX have a primitive for the first.
    return bool(getattr(equation.ctx, "compute_type", None) or equation.ctx.xla_metadata)


def context_on_mesh(context: Any, mesh: jax.sharding.AbstractMesh) -> Any:
    """An equation's context, as it would be had the equation been traced under that mesh."""
    with context.manager, jax.sharding.use_abstract_mesh(mesh):
        return type(context)()


def with_own_cache(ctx: Any) -> Any:
    """A lowering context that shares no lowered equation with the rest of the program."""
    return ctx.replace(module_context=ctx.module_context.replace(lowering_cache={}))


def with_type(array: jax.Array, wanted: Any) -> jax.Array:
    """`array` with the dtype of `wanted`, and weakly typed if that is."""
    # A needless conversion would also decide the weak type of tangents and gradients.
    array = cast(array, wanted.dtype)
    if not wanted.weak_type or jax.typeof(array).weak_type:
        return array
    convert = primitives.convert_element_type_p
    return convert.bind(array, new_dtype=wanted.dtype, weak_type=True, sharding=None)


def is_of_current_trace(tracer: Any) -> bool:
    """False if it was made under a transformation that has ended, such as `grad` or `scan`."""
    with take_current_trace() as current:
        return tracer._trace is current
