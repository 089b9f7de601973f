"""Loads the extensions, checks that they fit this installation and registers their FFI targets."""

import importlib
import os
import re
from pathlib import Path
from types import ModuleType

import jax

from jax_gradops._core.jax_internals import register_with_cpu_now
from jax_gradops._version import __version__

_REBUILD = "Build it again with `pip install --force-reinstall --no-deps .` in the source folder."
HOW_TO_BUILD_CUDA = (
    "to build them, put the nvcc of CUDA 12 or later on PATH and run `pip install "
    "--force-reinstall --no-deps . -C cmake.define.GRADOPS_CUDA=ON` in the source folder"
)

try:
    import jax_gradops._cpu as cpu
except ImportError as error:
    raise ImportError(
        f"jax_gradops cannot load its compiled extension from {Path(__file__).parents[1]} "
        f"({error}). {_REBUILD} To import the package from the source folder itself, use "
        "`pip install -e .`."
    ) from error


def _load_cuda() -> ModuleType | None:
    """None if it was not built. One that is there but broken must not pass for that."""
    name = "jax_gradops._cuda"
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return None
        raise ImportError(
            f"jax_gradops cannot load its CUDA extension ({error}). {_REBUILD}"
        ) from error


def _runtime_ffi_version() -> tuple[int, ...] | None:
    """The FFI API version in the installed jaxlib's headers; None if they were stripped."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    if not header.is_file():
        return None
    numbers = re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header.read_text("utf-8"))
    return tuple(map(int, numbers)) or None


def _check_versions(extension: ModuleType, kind: str) -> None:
    if extension.version != __version__:
        raise ImportError(
            f"jax_gradops {__version__} found a {kind} extension built for version "
            f"{extension.version}. {_REBUILD}"
        )
    # XLA would refuse the handlers too, but only at the user's first JAX operation of any kind.
    built, runtime = tuple(extension.ffi_api_version), _runtime_ffi_version()
    if runtime is not None and built > runtime:
        raise ImportError(
            f"jax_gradops' {kind} extension was built against XLA's FFI API "
            f"{'.'.join(map(str, built))}, newer than the installed jaxlib's "
            f"{'.'.join(map(str, runtime))}. Upgrade jax and jaxlib, or build against older "
            f"headers. {_REBUILD}"
        )


def _check_that_xla_accepts(extension: ModuleType) -> None:
    """Only XLA knows the oldest FFI API that it supports. It would say so as its backend starts."""
    try:
        register_with_cpu_now(*next(iter(extension.targets().items())))
    except jax.errors.JaxRuntimeError as error:
        if "API version" not in str(error):
            raise
        raise ImportError(
            f"jax {jax.__version__} no longer loads this build of jax_gradops ({error}). Reinstall "
            "a newer jax_gradops, or go back to an older jax, or build against the installed "
            "jaxlib: in the source folder, `pip install scikit-build-core nanobind cmake` and then "
            "`pip install --force-reinstall --no-deps --no-build-isolation .`"
        ) from error


def _select_isa() -> None:
    requested = os.environ.get("JAX_GRADOPS_ISA", "")
    if not requested:
        return
    if requested.lower() not in cpu.isas():
        raise ValueError(
            f"JAX_GRADOPS_ISA={requested!r} is not an instruction set that this host can run: "
            f"use one of {', '.join(cpu.isas())}, or unset it to get the best"
        )
    cpu.set_isa(requested.lower())


def _register_targets(extension: ModuleType, platform: str) -> None:
    # jaxlib holds these back until the platform's plugin loads, if it ever does. No `traits`: XLA
    # reads them from the handlers, and the GPU plugin refuses them here.
    for name, handler in extension.targets().items():
        jax.ffi.register_ffi_target(name, handler, platform=platform)


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` with which `jax.export.export` accepts our custom calls, and no others.

    The process that runs the exported program must import `jax_gradops`.

    >>> import jax, jax.numpy as jnp, jax_gradops as jg
    >>> x = jnp.array([[1.0], [3.0]])
    >>> pool = jax.jit(lambda x: jg.max_pool(x, (2,)))
    >>> jax.export.export(pool, disabled_checks=jg.export_checks())(x).call(x).item()
    3.0
    """
    return tuple(map(jax.export.DisabledSafetyCheck.custom_call, _TARGETS))


_check_versions(cpu, "CPU")
_check_that_xla_accepts(cpu)
_select_isa()
_register_targets(cpu, "cpu")

cuda = _load_cuda()
if cuda is not None:
    _check_versions(cuda, "CUDA")
    _register_targets(cuda, "CUDA")

# A backend need not have every target.
_TARGETS = tuple(cpu.targets() | ({} if cuda is None else cuda.targets()))
for _target in _TARGETS:
    jax.ffi.register_ffi_target_as_batch_partitionable(_target)
