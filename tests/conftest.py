"""Markers, and what changes when JAX's default platform is a GPU."""

import os

import pytest
from backends import cuda_kernels, on_gpu

MARKERS = {
    "gpu": "runs the CUDA kernels when JAX's default platform is a GPU, which skips the rest",
    "sanitize": "a few gpu tests that touch every CUDA kernel, for compute-sanitizer",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    # Workers and subprocesses share the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # A replayed command buffer calls no handler, and the tests count those calls.
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_enable_command_buffer="


def pytest_runtest_setup(item):
    if on_gpu() and not item.get_closest_marker("gpu"):
        pytest.skip("needs the CPU as JAX's default platform: set JAX_PLATFORMS=cpu")


@pytest.fixture
def cuda():
    """Makes "native" mean the CUDA kernels: on the GPU, or else emulated."""
    with cuda_kernels():
        yield
