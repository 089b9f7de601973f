"""An opt-in change to the process's allocator, which saves a training step all page faults."""

import ctypes
import platform
import warnings

# From <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def keep_freed_memory() -> bool:
    """Makes malloc reuse freed memory, rather than hand it back to the system.

    XLA allocates a program's temporaries afresh for each call. glibc maps so large a block anew
    each time. Our kernels ask for huge pages in it, which Linux must still clear; where it has none
    to give, page faults can take half of a training step.

    Call it before JAX's first computation, and before the program starts threads of its own.
    It holds for the whole process and cannot be undone: there is one heap, and it never shrinks.

    Returns:
        False, having changed nothing, where the C library is not glibc; and, with a
        `RuntimeWarning`, when it comes too late.

    >>> import jax_gradops as jg
    >>> if __name__ == "__main__":  # A program's choice, never a library's.
    ...     jg.keep_freed_memory()
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    libc = ctypes.CDLL(None)
    # glibc gives each thread an arena, and new threads share those that exist. All arenas but the
    # first map large blocks afresh, whatever the settings.
    if _count_arenas(libc) > 1:
        warnings.warn(
            "keep_freed_memory() came too late and changed nothing: other threads have already "
            "allocated memory. Call it before JAX's first computation, or start Python with "
            "MALLOC_ARENA_MAX=1 in its environment.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    settings = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0, _M_ARENA_MAX: 1}
    return all(libc.mallopt(setting, value) for setting, value in settings.items())


def _count_arenas(libc: ctypes.CDLL) -> int:
    text, length = ctypes.c_void_p(), ctypes.c_size_t()
    libc.open_memstream.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(length)))
    libc.malloc_info(0, stream)
    libc.fclose(stream)
    report = ctypes.string_at(text, length.value)
    libc.free(text)
    return report.count(b"<heap nr=")
