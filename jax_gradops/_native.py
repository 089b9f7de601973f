"""Loads the extension, checks that it fits this installation and registers its FFI targets."""

import os
import re
from pathlib import Path

import jax

from jax_gradops._version import __version__

_REBUILD = "Build it again with `pip install --force-reinstall --no-deps .` in the source folder."

try:
    import jax_gradops._cpu as cpu
except ImportError as error:
    raise ImportError(
        f"jax_gradops cannot load its compiled extension from {Path(__file__).parent} ({error}). "
        f"{_REBUILD} To import the package from the source folder itself, use `pip install -e .`."
    ) from error


def _runtime_ffi_version() -> tuple[int, ...] | None:
    """The FFI API version in the installed jaxlib's headers; None if they were stripped."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    if not header.is_file():
        return None
    numbers = re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header.read_text("utf-8"))
    return tuple(map(int, numbers)) or None


def _check_versions() -> None:
    if cpu.version != __version__:
        raise ImportError(
            f"jax_gradops {__version__} found an extension built for version {cpu.version}. "
            f"{_REBUILD}"
        )
    # XLA would refuse the handlers too, but only at the user's first JAX operation of any kind.
    built, runtime = tuple(cpu.ffi_api_version), _runtime_ffi_version()
    if runtime is not None and built > runtime:
        raise ImportError(
            f"jax_gradops was built against XLA's FFI API {'.'.join(map(str, built))}, newer than "
            f"the installed jaxlib's {'.'.join(map(str, runtime))}. Upgrade jax and jaxlib, or "
            f"build against older headers. {_REBUILD}"
        )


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


def _register_targets() -> None:
    for name, handler in cpu.targets().items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu")


_check_versions()
_select_isa()
_register_targets()
