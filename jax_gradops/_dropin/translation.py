"""Decides whether a `lax` equation gets our kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
from jax.extend.core import JaxprEqn, primitives

from jax_gradops._backend import cuda_defaults, route
from jax_gradops._core import jax_internals
from jax_gradops._core.meshes import call_on_mesh
from jax_gradops._core.options import Options
from jax_gradops._dropin import registry, thresholds
from jax_gradops._dropin.equation import Equation, Replacement, Translation
from jax_gradops._dropin.jaxprs import Equations, equations_in, without_unused
from jax_gradops._dropin.vocabulary import is_understood

_UNKNOWN = "it has a parameter that this release of jax_gradops does not know"
_AMID = "XLA fuses it with its neighbours, which saves more memory or time than our kernel would"


@lru_cache(maxsize=4096)
def translate(takeover: registry.Takeover, equation: Equation) -> Translation | str:
    """The equation in terms of our primitives, or why it cannot be put so."""
    if not is_understood(equation.primitive, equation.params):
        return _UNKNOWN
    result = equation.result
    for array in (*equation.operands, result):
        is_complex = array.dtype == result.dtype and array.dtype.kind == "c"
        is_split = takeover.takes_complex and is_complex
        if reason := not is_split and route.dtype_obstacle(array.dtype, Options(None)):
            return reason
        if 0 in array.shape:
            return "an array is empty"
        if array.sharding.spec.unreduced or array.sharding.spec.reduced:
            return "a sharding has reduced or unreduced axes"
    translation = takeover.translate(equation)
    if isinstance(translation, str):
        return translation

    def run(*operands: jax.Array) -> jax.Array:
        array = call_on_mesh(translation.run, operands, lambda: result.sharding.spec)
        return jax_internals.with_type(array, result)

    # The jit makes an eager call one dispatch, and traces a repeated layer once.
    return translation._replace(run=jax.jit(run, inline=True))


def choose(platform: str, equation: Equation, timed: bool = True) -> Replacement | str:
    """What `enable()` runs in the equation's place on `platform`, or why it stays with XLA.

    Unless `timed`, a CPU's estimates of time do not count.
    """
    if reason := registry.DECLINED.get(equation.primitive):
        return reason
    entry = registry.ENTRIES[equation.primitive]
    if isinstance(entry, registry.Rewrite):
        if not is_understood(equation.primitive, equation.params):
            return _UNKNOWN
        if route.is_cuda(platform) and not equation.differentiated:
            return thresholds.FUSED_ON_CUDA
        return entry.rewrite(equation.params)
    translation = translate(entry, equation)
    if isinstance(translation, str):
        return translation
    if reason := translation.gathers or translation.slower:
        return reason
    if route.is_cuda(platform):
        return _reason_on_cuda(platform, equation, translation) or translation.run
    if reason := _reason_for_any(platform, _steps(translation.run, equation.operands)):
        return reason
    # The estimates are a CPU's, and say nothing of other platforms.
    if timed and platform == "cpu" and not translation.required:
        if equation.is_left_to_xla:
            return translation.with_xla or _AMID
        steps = timed_steps(translation, equation)
        if reason := thresholds.compare_cpu_times(entry, equation, steps):
            return translation.with_xla or reason
    return translation.run


def _reason_for_any(platform: str, steps: Sequence[JaxprEqn]) -> str | None:
    """Why one of our calls would take our XLA route, which is no faster than the equation."""
    choices = (route.choose(platform, call) for call in route.calls_among(steps))
    return next((choice for choice in choices if isinstance(choice, str)), None)


def _reason_on_cuda(platform: str, equation: Equation, translation: Translation) -> str | None:
    # Stock JAX refuses such a pool's gradient. Its wrong convolutions are the CPU's alone.
    if translation.required and equation.primitive is not primitives.conv_general_dilated_p:
        return None
    if equation.differentiated:
        settings = platform, route.BACKENDS[platform], cuda_defaults.trying_stencils.value
        steps = _gradient_steps(translation.run, equation.operands, *settings)
    else:
        steps = _steps(translation.run, equation.operands)
    return thresholds.compare_on_cuda(equation, steps) or _reason_for_any(platform, steps)


@lru_cache(maxsize=4096)
def _gradient_steps(
    run: Replacement, types: tuple[Any, ...], platform: str, *also_depends_on: Any
) -> list[JaxprEqn]:
    """What its gradients need. A layer's forward pass is chosen apart, as it is lowered."""

    def gradients(*operands: jax.Array) -> Any:
        y, pull_back = jax.vjp(run, *operands)
        return pull_back(jax.numpy.zeros_like(y))

    with route.expecting(platform):
        jaxpr = jax.make_jaxpr(gradients)(*_plain(types))
    return [step for step, _ in equations_in(without_unused(jaxpr))]


def timed_steps(translation: Translation, equation: Equation) -> list[JaxprEqn]:
    """Our calls, and what XLA does round them, whose time is compared with the equation's."""
    return _steps(translation.timed or translation.run, equation.operands)


# Cached since, outside `jit`, every derivative comes through here again.
@lru_cache(maxsize=4096)
def _steps(run: Replacement, types: tuple[Any, ...]) -> list[JaxprEqn]:
    return [step for step, _ in equations_of(run, types)]


def equations_of(run: Replacement, types: Sequence[Any]) -> Equations:
    return equations_in(jax.make_jaxpr(run)(*_plain(types)))


def _plain(types: Sequence[Any]) -> list[Any]:
    """Without their meshes, since `explain` looks at the body of a `shard_map` from outside."""
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in types]


def has_operations(jaxpr: Any) -> bool:
    """Whether a program has any with kernels, or any of `lax` that could get them."""
    kinds = {*registry.ENTRIES, *route.SPECS}
    return any(equation.primitive in kinds for equation, _ in equations_in(jaxpr))
