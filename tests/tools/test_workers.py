"""`python -m jax_gradops run` reaches `multiprocessing`'s workers."""

import platform

import pytest
from support.runs import run_python

SCRIPT = """
import ctypes, multiprocessing, os, resource, sys
from concurrent.futures import ProcessPoolExecutor
from jax_gradops._core.switches import switches
from jax_gradops._dropin.state import taking_over

AT_IMPORT = (taking_over.value, *switches.value)

def keeps_memory():
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        block = libc.malloc(2**27)
        ctypes.memset(block, 1, 2**27)
        libc.free(block)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 32

def state():
    assert AT_IMPORT == (taking_over.value, *switches.value)
    return (*AT_IMPORT, keeps_memory())

def with_grandchild(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return state(), pool.apply(state)

if __name__ == "__main__":
    method = sys.argv[1]
    os.chdir("/")
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        print(*pool.submit(with_grandchild, method).result())
"""
HAS_GLIBC = platform.libc_ver()[0] == "glibc"


@pytest.mark.parametrize(
    ("method", "options", "state"),
    [
        ("spawn", ["--no-winograd", "--keep-memory"], (True, False, True, True)),
        ("forkserver", ["--no-fuse", "--keep-memory", "-m"], (True, True, False, True)),
        ("fork", [], (True, True, True, False)),
    ],
)
def test_children_and_grandchildren_get_the_options(method, options, state, tmp_path):
    script = tmp_path / "train.py"
    # Only glibc's allocator is changed, or has known habits.
    script.write_text(SCRIPT if HAS_GLIBC else SCRIPT.replace("keeps_memory())", f"{state[3]})"))
    line = ["run", *options, script.stem if "-m" in options else script, method]
    result = run_python("-m", "jax_gradops", *line, PYTHONPATH=str(tmp_path))
    assert result.stdout == f"{state} {state}\n", result.stderr
