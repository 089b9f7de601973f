"""An opt-in change to the process's allocator, which saves a training step its page faults."""

import ctypes
import platform

# From <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def keep_freed_memory() -> bool:
    """Makes malloc reuse freed memory, rather than hand it back to the system.

    XLA allocates a program's temporaries afresh for each call. glibc maps so large a block anew
    each time, and faulting its pages in can take half of a training step on the CPU.

    Call it before JAX's first computation: threads that have already allocated are not affected.
    It holds for the whole process and cannot be undone: there is one heap, and it never shrinks.

    Returns:
        False, having changed nothing, where the C library is not glibc.

    >>> import jax_gradops as jg
    >>> if __name__ == "__main__":  # A program's choice, never a library's.
    ...     jg.keep_freed_memory()
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    settings = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0, _M_ARENA_MAX: 1}
    mallopt = ctypes.CDLL(None).mallopt
    return all(mallopt(setting, value) for setting, value in settings.items())
