"""Keeps page faults out of the timings.

Whether glibc hands a large freed buffer back to the system depends on everything allocated before
it. Faulting the pages in again can triple a layer's time, for whichever library is unlucky.
"""

import ctypes
import platform

# From <malloc.h>.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8


def keep_freed_memory() -> bool:
    """Makes malloc reuse one heap that never shrinks. False where that cannot be done.

    Call it before any thread pool starts: threads keep the arena that they first get.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    settings = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0, M_ARENA_MAX: 1}
    mallopt = ctypes.CDLL(None).mallopt
    return all(mallopt(setting, value) for setting, value in settings.items())
