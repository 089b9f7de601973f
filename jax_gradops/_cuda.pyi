"""The CUDA extension, built from xla_ffi/cuda/module.cc. Importing it needs no GPU."""

from collections.abc import Sequence
from typing import Any

version: str
ffi_api_version: tuple[int, int]

def targets() -> dict[str, object]:
    """FFI target name -> capsule of its handler, for the targets that this backend has."""

def plan(
    target: str,
    operands: Sequence[tuple[Sequence[int], str]],
    results: Sequence[tuple[Sequence[int], str]],
    attributes: dict[str, Any],
    threads: int = 1,
) -> tuple[str, int | None, int, int, float, dict[str, float]]:
    """As in `_cpu.pyi`: the kernel, the bytes of workspace that it wants, and no more.

    The workspace is a last result of that many uint8, left out of `results`; None means that the
    target takes none. Any size gives right answers.
    """

def probe(device: int) -> str:
    """Why the GPU of this ordinal cannot run the kernels; empty if it can."""

def kernel_runs() -> dict[str, int]:
    """How many handler calls each kernel has served, keyed "<target>/<kernel>"."""
