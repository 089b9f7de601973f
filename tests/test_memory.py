"""`keep_freed_memory`, in processes of their own since it cannot be undone."""

import platform

import pytest
from support import run_python

ALLOCATE_TWICE = """
import ctypes, resource
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    block = libc.malloc(2**27)
    ctypes.memset(block, 1, 2**27)
    libc.free(block)
print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it changes glibc alone")
@pytest.mark.parametrize(
    ("flags", "first_line", "keeps"),
    [
        ([], "", False),
        (["--keep-memory"], "", True),
        ([], "import jax_gradops; assert jax_gradops.keep_freed_memory()", True),
    ],
)
def test_freed_memory_is_kept_only_on_request(tmp_path, flags, first_line, keeps):
    script = tmp_path / "script.py"
    script.write_text(first_line + ALLOCATE_TWICE)
    result = run_python("-m", "jax_gradops", "run", *flags, script)
    assert result.returncode == 0, result.stderr
    # Even with huge pages, a fresh block has 64 faults.
    assert (int(result.stdout) < 32) == keeps
