"""The size of the pool of threads on which XLA runs its own CPU code, and our handlers."""

import os
from functools import cache

_MOST_THREADS = 256


@cache
def count_threads() -> int:
    """As XLA decides it, once. It adds threads for further CPU devices, but those add no cores."""
    for name in ("PJRT_NPROC", "NPROC"):
        if (text := os.environ.get(name, "").strip()).isdecimal():
            return min(max(int(text), 1), _MOST_THREADS)
    return min(count_cores(), _MOST_THREADS)


def count_cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
