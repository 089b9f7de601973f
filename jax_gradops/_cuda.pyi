"""The CUDA extension, built from xla_ffi/cuda/module.cc. Importing it needs no GPU."""

from collections.abc import Sequence
from typing import Any

version: str
ffi_api_version: tuple[int, int]

def targets() -> dict[str, object]:
    """FFI target name -> capsule of its handler."""

def plan(
    target: str,
    operands: Sequence[tuple[Sequence[int], str]],
    results: Sequence[tuple[Sequence[int], str]],
    attributes: dict[str, Any],
) -> tuple[str, int | None]:
    """The kernel of a call on arrays of these shapes and dtypes, and the workspace that it wants.

    Attributes are plain Python values. The workspace is a last result of that many uint8, left out
    of `results`; None means that the target takes none. Any size gives right answers.
    """

def kernel_runs() -> dict[str, int]:
    """How many handler calls each kernel has served, keyed "<target>/<kernel>"."""
