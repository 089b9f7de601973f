"""The one place that chooses between our kernels and XLA's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_gradops._lowering import ffi
from jax_gradops._options import Options

NATIVE_PLATFORMS = ("cpu",)
NATIVE_DTYPES = tuple(map(jnp.dtype, ("float32", "float64", "bfloat16", "float16")))

# The FFI target of each primitive that has kernels.
TARGETS: dict[Primitive, str] = {}


def _obstacle(options: Options, obstacle: str) -> str:
    if options.implementation == "native":
        raise ValueError(
            f"implementation='native' cannot be used: {obstacle}. Pass None to fall back on XLA."
        )
    return obstacle


def dtype_obstacle(dtype: np.dtype, options: Options) -> str | None:
    """The part of the choice that is known while tracing. Raises if it defeats "native"."""
    if dtype in NATIVE_DTYPES:
        return None
    return _obstacle(options, f"the kernels take {', '.join(map(str, NATIVE_DTYPES))}, not {dtype}")


def reason_for_xla(platform: str, dtype: np.dtype, options: Options) -> str | None:
    """Why a call takes the XLA route, or None if it is ours. Raises if that defeats "native"."""
    if options.implementation == "xla":
        return "implementation='xla' was asked for"
    if platform not in NATIVE_PLATFORMS:
        return _obstacle(options, f"there are no kernels for platform {platform}")
    return dtype_obstacle(dtype, options)


def register(primitive: Primitive, target: str | None, with_lax: Callable[..., Any]) -> None:
    """Lowers `primitive` to the FFI `target`, if any, or to `with_lax(options, *operands)`."""

    def lower(platform: str | None, ctx: Any, *operands: Any, options: Options) -> Any:
        if platform is None:
            platforms = ctx.platforms or ctx.module_context.platforms
            platform = ", ".join(name for name in platforms if name not in NATIVE_PLATFORMS)
        if target is None or reason_for_xla(platform, ctx.avals_in[0].dtype, options):
            rule = mlir.lower_fun(partial(with_lax, options), primitive.multiple_results)
        else:
            rule = mlir.lower_fun(partial(ffi.call, target, ctx.avals_out, options))
        return rule(ctx, *operands)

    if target is not None:
        TARGETS[primitive] = target
    for platform in (None, *NATIVE_PLATFORMS):
        mlir.register_lowering(primitive, partial(lower, platform), platform=platform)
