"""Describes the installation and the machine."""

import contextlib
import os
import platform
import re
import subprocess
from pathlib import Path

import jax
import jaxlib
import numpy as np

from jax_gradops._backend.backends import Cuda
from jax_gradops._backend.native import HOW_TO_BUILD_CUDA, cpu, cuda
from jax_gradops._backend.thread_pool import count_cores
from jax_gradops._version import __version__

# Those that change what runs. Others may hold addresses or secrets, and reports are made public.
_SETTINGS = ("JAX_GRADOPS_ISA", "JAX_PLATFORMS", "JAX_ENABLE_X64", "XLA_FLAGS")


def installation() -> list[str]:
    return [
        f"jax_gradops {__version__} (jax {jax.__version__})",
        f"instruction set: {cpu.isa()} (this host can run {', '.join(cpu.isas())})",
        f"CUDA: {_cuda_state()}",
    ]


def machine() -> list[str]:
    device = jax.local_devices()[0]
    runtime = "" if device.platform == "cpu" else f", {device.client.platform_version}"
    settings = [f"{name}={os.environ[name]!r}" for name in _SETTINGS if os.environ.get(name)]
    return [
        f"Python {platform.python_version()}, jaxlib {jaxlib.__version__}, NumPy {np.__version__}",
        f"system: {platform.platform()}",
        f"processor: {_processor()}, {count_cores()} cores available",
        " ".join(f"device: {device.device_kind}{runtime}".split()),
        f"settings: {' '.join(settings) or 'none'}",
    ]


def _cuda_state() -> str:
    if cuda is None:
        return f"no kernels in this build, so GPUs take the XLA route; {HOW_TO_BUILD_CUDA}"
    default = jax.export.default_export_platform()
    if default != "cuda":
        return f"kernels built, but JAX's default platform is {default}"
    if obstacle := Cuda(cuda).obstacle():
        return f"kernels built, but GPUs take the XLA route, since {obstacle}"
    return f"kernels built, for use on {jax.devices()[0].device_kind}"


def _processor() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if platform.system() == "Darwin":
            line = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(line, text=True).strip()
        fields = dict(re.findall(r"(.+?)\s*: (.+)", Path("/proc/cpuinfo").read_text("utf-8")))
        # Linux gives Arm processors numbers, and no name.
        numbers = [
            f"{key} {fields[key]}" for key in ("CPU implementer", "CPU part") if key in fields
        ]
        return fields.get("model name") or ", ".join(numbers) or platform.machine()
    return platform.machine()
