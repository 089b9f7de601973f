"""The CPU extension, built from xla_ffi/cpu/module.cc."""

from collections.abc import Sequence
from typing import Any

version: str
ffi_api_version: tuple[int, int]

def targets() -> dict[str, object]:
    """FFI target name -> capsule of its handler, for the targets that this backend has."""

def isas() -> list[str]:
    """The instruction sets that this host can run, best first."""

def isa() -> str: ...
def vector_bytes() -> int: ...
def set_isa(name: str) -> None:
    """Selects the kernels of later calls; ValueError unless `name` is in `isas()`."""

def plan(
    target: str,
    operands: Sequence[tuple[Sequence[int], str]],
    results: Sequence[tuple[Sequence[int], str]],
    attributes: dict[str, Any],
    threads: int = 1,
) -> tuple[str, int | None, int, int, float, dict[str, float]]:
    """What the handler would do with arrays of these shapes and dtype names.

    Attributes are plain Python values.

    Returns:
        kernel: The name that `explain` shows.
        workspace_bytes: None, since the CPU's handlers allocate their own scratch.
        tasks: How many pieces of work a convolution's threads draw from; otherwise 0.
        scratch_bytes: What a convolution allocates; otherwise 0.
        nanoseconds: An estimate of its time on that many threads.
        work: The amounts, by kind, which that is the time of: see `cpu/runtime/estimate.h`.
    """

def work_rates() -> dict[str, float]:
    """The nanoseconds that a plan's estimate gives to each kind of work."""

def conv_kernels() -> list[str]:
    """The kernels of convolution, in the order in which they are considered."""

def force_conv_kernel(name: str | None) -> None:
    """For tests: later convolutions use this kernel if it can serve them. None undoes it."""

def kernel_runs() -> dict[str, int]:
    """How many handler calls each kernel has served, keyed "<target>/<kernel>"."""

def describe_loop(
    operands: Sequence[tuple[Sequence[int], str]],
    results: Sequence[tuple[Sequence[int], str]],
    attributes: dict[str, Any],
) -> tuple[str, bytes, list[tuple[str, list[int]]]]:
    """The present instruction set, and the key and the steps of a fused loop's body."""

def has_loop_function(key: bytes) -> bool: ...
def add_loop_function(key: bytes, address: int) -> None: ...
def keep_loop_functions(count: int) -> list[bytes]:
    """Drops those that have not run for the longest, and returns their keys."""

def take_scratch_peak() -> int:
    """The most scratch bytes that one handler call has used since this was last called."""

def waits(threads: int, /) -> tuple[int, int]:
    """In nanoseconds, how long a worker waits awake for a call's last tasks, and for the next."""

def start_recording(threads: int, /) -> None:
    """See `cpu/runtime/recording.h`."""

def stop_recording() -> tuple[list[Any], list[float], list[float]]:
    """The fields of each `RecordedCall`, and of the `Wakes`."""
