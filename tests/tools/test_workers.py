"""`python -m jax_gradops run` reaches `multiprocessing`'s workers."""

import platform
import py_compile

import pytest
from support.runs import run_python

SCRIPT = """
import ctypes, multiprocessing, os, resource, sys
from concurrent.futures import ProcessPoolExecutor
from jax_gradops._core.switches import switches
from jax_gradops._core.switches import taking_over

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


PICKLING = """
import atexit, dataclasses, multiprocessing, pickle
from concurrent.futures import ProcessPoolExecutor

@dataclasses.dataclass
class Batch:
    size: int

if __name__ == "__main__":
    atexit.register(lambda: print(pickle.loads(pickle.dumps(Batch(2)))))
"""
FROM_A_WORKER = """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(Batch, 1).result())
"""


@pytest.mark.parametrize("form", ["script", "module", "folder", "bytecode"])
def test_the_scripts_classes_can_be_pickled_by_workers_and_at_exit(form, tmp_path):
    # Python's own workers cannot import a folder's script.
    has_worker = form != "folder"
    script = tmp_path / ("train.py" if has_worker else "__main__.py")
    script.write_text(PICKLING + FROM_A_WORKER * has_worker)
    line = {
        "script": [script],
        "module": ["-m", "train"],
        "folder": [tmp_path],
        "bytecode": [py_compile.compile(script, tmp_path / "compiled.pyc")],
    }[form]
    result = run_python("-m", "jax_gradops", "run", *line, PYTHONPATH=str(tmp_path))
    assert result.stdout == "Batch(size=1)\n" * has_worker + "Batch(size=2)\n", result.stderr
