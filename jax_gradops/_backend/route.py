"""The one place that chooses between our kernels and XLA's."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from jax_gradops._backend import backends, partition, transposes
from jax_gradops._backend.backends import BACKENDS, Backend
from jax_gradops._backend.native import HOW_TO_BUILD_CUDA
from jax_gradops._core.options import Options
from jax_gradops._core.spec import Call, Spec

NATIVE_DTYPES = tuple(map(jnp.dtype, ("float32", "float64", "bfloat16", "float16")))

_CUDNN_PLATFORM = "cuda"
_NOT_BUILT = f"this build of jax_gradops has no CUDA kernels; {HOW_TO_BUILD_CUDA}"

# The spec of each primitive that has an FFI target. `register` fills it.
SPECS: dict[Primitive, Spec] = {}
# Instead, those of the primitives that have parts.
WITH_PARTS: dict[Primitive, Spec] = {}
# For options that only the CPU's kernels take: from them, a function of other primitives that every
# other route runs instead; or None.
COMPOSITES: dict[Spec, Callable[[Any], Callable[..., jax.Array] | None]] = {}

# Sets the platform that tracing expects, in place of JAX's default one.
expecting = jax.make_user_context(default_value=None)


def expected_platform() -> str:
    """Only speed may depend on this guess, made while tracing: our primitives lower for all."""
    # Unlike jax.default_backend(), this tells cuda from rocm.
    return expecting.value or jax.export.default_export_platform()


def is_cuda(platform: str) -> bool:
    """The tests' emulator gives the CPU platform CUDA's backend."""
    return platform == "cuda" or isinstance(BACKENDS.get(platform), backends.Cuda)


def _unless_native(options: Options, obstacle: str) -> str:
    if options.implementation == "native":
        raise ValueError(
            f"implementation='native' cannot be used: {obstacle}. Pass None to fall back on XLA."
        )
    return obstacle


def dtype_obstacle(dtype: np.dtype, options: Options) -> str | None:
    """Why no kernel takes `dtype`, or None. With implementation="native", it raises instead."""
    if dtype in NATIVE_DTYPES:
        return None
    names = ", ".join(map(str, NATIVE_DTYPES))
    return _unless_native(options, f"the kernels take {names}, not {dtype}")


def choose(platform: str, call: Call) -> Backend | str:
    """The backend that serves a call, or why XLA does. With "native", it raises instead."""
    options = call.options
    if options.implementation == "xla":
        return "implementation='xla' was asked for"
    if platform not in BACKENDS:
        return _unless_native(options, f"there are no kernels for platform {platform}")
    if reason := dtype_obstacle(call.operands[0].dtype, options):
        return reason
    backend = BACKENDS[platform]
    if backend is None:
        reason = _unless_native(options, _NOT_BUILT)
        # Under `enable()`, no lowering of ours follows that could say so.
        if backends.local_gpus():
            _warn_once(reason)
        return reason
    if call.target.name not in backend.targets:
        return _unless_native(options, f"there is no {backend.name} kernel for {call.spec.name}")
    if options.implementation != "native" and (reason := backend.reason_to_decline(call)):
        return reason
    if obstacle := backend.obstacle():
        _warn_once(_unless_native(options, obstacle))
        return obstacle
    return backend


def takes_whole(platform: str, call: Call) -> bool:
    """For a call that has parts: whether it gets one kernel for them all."""
    backend, target = BACKENDS.get(platform), call.spec.target
    if backend is None or target is None or target.name not in backend.targets:
        return False
    return choose(platform, call) is backend and backend.plan(call).kernel != "separate"


def call_of(equation: JaxprEqn) -> Call:
    """For an equation of a primitive in `SPECS` or `WITH_PARTS`."""
    operands, results = ([v.aval for v in side] for side in (equation.invars, equation.outvars))
    spec = SPECS.get(equation.primitive) or WITH_PARTS[equation.primitive]
    return Call(spec, equation.params["options"], operands, results)


def call_for(primitive: Primitive, options: Options, *operands: Any) -> Call:
    """The call that binding the primitive on operands of these types would make."""
    results = jax.tree.leaves(primitive.abstract_eval(*operands, options=options)[0])
    return Call(SPECS.get(primitive) or WITH_PARTS[primitive], options, operands, results)


def calls_among(equations: Sequence[JaxprEqn]) -> list[Call]:
    """Those with an FFI target."""
    ours = (own for own in equations if own.primitive in SPECS or own.primitive in WITH_PARTS)
    return [call for call in map(call_of, ours) if call.spec.target]


def register(primitive: Primitive, spec: Spec) -> None:
    """Gives `primitive` its lowerings, on every platform."""
    if spec.has_parts:
        WITH_PARTS[primitive] = spec
    elif spec.target is not None:
        SPECS[primitive] = spec
    for platform in (None, *BACKENDS):
        mlir.register_lowering(primitive, partial(_lower, spec, platform), platform=platform)


def _lower(spec: Spec, platform: str | None, ctx: Any, *operands: Any, options: Options) -> Any:
    if platform is None:
        platforms = ctx.platforms or ctx.module_context.platforms
        platform = ", ".join(name for name in platforms if name not in BACKENDS)
    # A weak type means nothing to XLA, but would change how the routes below promote.
    ctx = ctx.replace(avals_in=_strong(ctx.avals_in), avals_out=_strong(ctx.avals_out))
    devices = partition.devices_of(ctx.module_context)
    call = Call(spec, options, ctx.avals_in, ctx.avals_out, devices)
    if spec.has_parts and not takes_whole(platform, call):
        parts = partial(spec.lax_route, options)
        return mlir.lower_fun(lambda *arrays: jax.tree.leaves(parts(*arrays)))(ctx, *operands)
    choice = None if spec.target is None else choose(platform, call)
    composite = COMPOSITES[spec](options) if spec in COMPOSITES else None
    if composite and not isinstance(choice, backends.Cpu):
        return mlir.lower_fun(composite, multiple_results=False)(ctx, *operands)
    if isinstance(choice, Backend):
        return mlir.lower_fun(partial(choice.run, call))(ctx, *operands)
    if choice == _NOT_BUILT:
        _warn_once(_NOT_BUILT)
    if platform == _CUDNN_PLATFORM and spec.cuda_lax_route and (run := spec.cuda_lax_route(call)):
        return mlir.lower_fun(run, multiple_results=False)(ctx, *operands)
    standard = transposes.to_standard_layout(call)
    return mlir.lower_fun(partial(standard.run, _run_lax))(ctx, *operands)


def _run_lax(call: Call, *operands: jax.Array) -> list[jax.Array]:
    spec, sharded = call.spec, None
    if spec.sharded_lax_route and partition.applies_to(call):
        sharded = spec.sharded_lax_route(call)
    run = sharded or partial(spec.lax_route, call.options)
    results = jax.tree.leaves(run(*operands))
    for declared, wanted, array in zip(spec.results, call.results, results, strict=True):
        # Ranks are compared, since symbolic sizes can be equal without JAX knowing it.
        if array.ndim != wanted.ndim:
            raise TypeError(
                f"{spec.name}: the spec gives {declared.name}, a {declared.role.name} result, "
                f"shape {wanted.shape}, but its lax route gives {array.shape}"
            )
    return results


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Taking the XLA route on the GPU: {reason}.", RuntimeWarning, stacklevel=1)


def _strong(types: Sequence[Any]) -> list[Any]:
    return [array.update(weak_type=False) for array in types]
