"""Decides whose kernels "native" means: the CPU's, or CUDA's on a GPU or in the emulator."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import re
from collections.abc import Callable
from dataclasses import dataclass

import jax
import pytest

from jax_gradops import _cpu
from jax_gradops._backend import native
from jax_gradops._backend.backends import BACKENDS, Cuda
from support.paths import ROOT

EMULATOR_FOLDER = ROOT / "build" / "emulator"
# The emulator's handlers share XLA's CPU platform with the CPU's, so they need other names.
EMULATED = "emulated_"
EMULATOR_SETTINGS = {
    "in order": {},
    # Few threads do much each, as they do on large arrays.
    "reversed": {"reversed": True, "wanted_threads": 8},
    "as if huge": {"most_grid_blocks": 3, "largest_narrow_index": 0},
}

# Part of jit's cache key, so that what was compiled for one backend is not reused for another.
_swaps = jax.make_user_context(default_value=())


def platform():
    return jax.export.default_export_platform()


def on_gpu():
    return platform() == "cuda"


@functools.cache
def emulator():
    spec = importlib.machinery.PathFinder.find_spec("_emulator", [str(EMULATOR_FOLDER)])
    if spec is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"the CUDA emulator is not in {EMULATOR_FOLDER}: `make test` builds it")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for name, handler in module.targets().items():
        jax.ffi.register_ffi_target(EMULATED + name, handler, platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(EMULATED + name)
    return module


@dataclass(frozen=True)
class AlteredCuda(Cuda):
    prefix: str
    resize: Callable  # from the workspace that a call wants to the one that it gets

    def launch_of(self, call):
        launch = super().launch_of(call)
        wanted = launch.workspace_bytes
        return launch._replace(
            target=self.prefix + launch.target,
            workspace_bytes=None if wanted is None else self.resize(wanted),
        )


@contextlib.contextmanager
def using_backend(name, backend):
    previous = BACKENDS[name]
    BACKENDS[name] = backend
    try:
        with _swaps((*_swaps.value, name, backend)):
            yield
    finally:
        BACKENDS[name] = previous


def cuda_kernels(resize=int):
    """A context in which "native" means the CUDA kernels: on the GPU, or else emulated."""
    if not on_gpu():
        return using_backend("cpu", AlteredCuda(emulator(), EMULATED, resize))
    assert native.cuda, f"there is a GPU but no CUDA kernels; {native.HOW_TO_BUILD_CUDA}"
    if resize is int:
        return contextlib.nullcontext()
    return using_backend("cuda", AlteredCuda(native.cuda, "", resize))


def cuda_has(passes):
    """An operator need not have CUDA kernels. test_release.py checks those that were released."""
    targets = (native.cuda or emulator()).targets()
    return set(passes) <= {re.sub(r"^gradops_|_v\d+$", "", target) for target in targets}


def skip_unless_cuda_has(passes):
    if not cuda_has(passes):
        pytest.skip(f"there are no CUDA kernels for {', '.join(passes)}")


def native_extension():
    return BACKENDS[platform()].extension


def registered_name(target):
    """The name under which XLA knows the present backend's handler of `target`."""
    return getattr(BACKENDS[platform()], "prefix", "") + target


def emulating():
    return registered_name("") == EMULATED


@contextlib.contextmanager
def using_isa(name):
    previous = _cpu.isa()
    _cpu.set_isa(name)
    try:
        yield
    finally:
        _cpu.set_isa(previous)


@contextlib.contextmanager
def forcing_conv_kernel(name):
    _cpu.force_conv_kernel(name)
    try:
        yield
    finally:
        _cpu.force_conv_kernel(None)


def whatever_the_vector_width(kernel):
    """Forces these three, since the number of lanes decides which of them a small layer gets."""
    is_close = kernel in ("depthwise_rows", "depthwise", "along_width")
    return forcing_conv_kernel(kernel if is_close else None)


@contextlib.contextmanager
def using_emulator_settings(**settings):
    emulator().configure(**settings)
    try:
        yield
    finally:
        emulator().configure()


def run_modes(route):
    """By name, a context for each way in which one compiled program can run on this route."""
    if route != "native" or on_gpu():
        return {platform(): contextlib.nullcontext()}
    if emulating():
        return {name: using_emulator_settings(**s) for name, s in EMULATOR_SETTINGS.items()}
    return {isa: using_isa(isa) for isa in _cpu.isas()}
