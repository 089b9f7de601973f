"""What the families' estimates of time on a CPU share. Times are in nanoseconds.

The rates, here and in each `kernel_time.py` and `xla_time.py`, are fitted to the programs of
`python -m benchmarks.programs`. XLA's are near the best that it reached, so that a close decision
goes to XLA.
"""

from jax_gradops._backend.native import cpu
from jax_gradops._core.spec import Call

AVX512_BYTES = 64
# For each 4 bytes that a kernel reads or writes. XLA cannot fuse our calls with their neighbours.
KERNEL_MOVE = 0.13
# For each element that XLA reads or writes, unless it fuses the operation with its neighbours.
XLA_MOVE = 0.25


def narrowness() -> int:
    """The vectors of this CPU that make one of AVX-512, on which the rates were fitted."""
    return AVX512_BYTES // cpu.vector_bytes()


def count_lanes(call: Call) -> int:
    """The elements in one SIMD vector. Half types are computed in float32."""
    return cpu.vector_bytes() // max(4, call.results[0].dtype.itemsize)


def count_vectors(elements: int, lanes: int) -> int:
    return -(elements // -lanes)


def memory_time(call: Call) -> float:
    """For a kernel to read its operands and write its results."""
    arrays = (*call.operands, *call.results)
    return KERNEL_MOVE * sum(a.size * a.dtype.itemsize for a in arrays) / 4
