"""Importing the package, choosing the instruction set, the command line and the docstrings."""

import doctest
import importlib.machinery
import importlib.metadata
import inspect
import tomllib

import jax
import pytest
from packaging.requirements import Requirement
from support.paths import ROOT
from support.runs import run_python

import jax_gradops as jg
from jax_gradops import _cpu
from jax_gradops._backend import native

PUBLIC_FUNCTIONS = [name for name in jg.__all__ if inspect.isfunction(getattr(jg, name))]


def import_with_extension(name, replacement):
    code = f"""
import sys
from types import SimpleNamespace
sys.modules["jax_gradops.{name}"] = {replacement}
import jax_gradops
"""
    return run_python("-c", code).stderr.splitlines()[-1]


OTHER_VERSION = "SimpleNamespace(version='0.0.0')"
NEWER_FFI = f"SimpleNamespace(version='{jg.__version__}', ffi_api_version=(9, 1))"


@pytest.mark.parametrize(
    ("name", "replacement", "cause"),
    [
        ("_cpu", "None", "cannot load its compiled extension"),
        ("_cpu", OTHER_VERSION, "CPU extension built for version 0.0.0"),
        ("_cpu", NEWER_FFI, "FFI API 9.1"),
        ("_cuda", OTHER_VERSION, "CUDA extension built for version 0.0.0"),
        ("_cuda", NEWER_FFI, "CUDA extension was built against XLA's FFI API 9.1"),
    ],
    ids=["missing", "other version", "newer FFI", "CUDA of another version", "CUDA with newer FFI"],
)
def test_an_unfit_extension_is_an_import_error_with_a_remedy(name, replacement, cause):
    message = import_with_extension(name, replacement)
    assert message.startswith("ImportError")
    assert cause in message
    assert "pip install" in message


# A handler that tells XLA that it was built against FFI API 0.0, as c_api.h lays that out.
TOO_OLD = """
import ctypes, jax, pytest
from jax_gradops._backend import native

@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def handler(frame):
    extension = ctypes.c_void_p.from_address(frame + 8).value
    metadata = ctypes.c_void_p.from_address(extension + 24).value
    ctypes.memset(metadata + 24, 0, 8)

native.cpu.targets = lambda: {"too_old": jax.ffi.pycapsule(handler)}
with pytest.raises(ImportError, match=r"API version \\(0.0\\).*Reinstall.*pip install"):
    native._check_that_xla_accepts(native.cpu)
assert jax.numpy.ones(2).sum() == 2
"""


def test_a_build_that_xla_no_longer_supports_says_to_reinstall():
    result = run_python("-c", TOO_OLD)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("suffix", "content", "cause"),
    [
        (importlib.machinery.EXTENSION_SUFFIXES[0], "not a library", "_cuda."),
        (".py", "import a_missing_dependency", "a_missing_dependency"),
    ],
    ids=["corrupt", "missing dependency"],
)
def test_a_cuda_extension_that_fails_to_load_is_an_error(tmp_path, suffix, content, cause):
    broken = tmp_path / f"_cuda{suffix}"
    broken.write_text(content)
    code = f"""
import sys
from importlib.util import spec_from_file_location
class Finder:
    def find_spec(name, *_):
        if name == "jax_gradops._cuda":
            return spec_from_file_location(name, {str(broken)!r})
sys.meta_path.insert(0, Finder)
import jax_gradops
"""
    message = run_python("-c", code).stderr.splitlines()[-1]
    assert message.startswith("ImportError: jax_gradops cannot load its CUDA extension")
    assert cause in message
    assert "pip install" in message


def test_versions_agree():
    assert jg.__version__ == _cpu.version == importlib.metadata.version("jax_gradops")


@pytest.mark.parametrize(
    ("python", "versions"),
    [("3.11", "==0.10.2"), ("3.14", "==0.10.2"), ("3.15", "==0.11.1"), ("3.16", "")],
)
def test_each_python_builds_with_a_jaxlib_that_it_has(python, versions):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    jaxlibs = [need for need in map(Requirement, needs) if need.name == "jaxlib"]
    chosen = [n for n in jaxlibs if not n.marker or n.marker.evaluate({"python_version": python})]
    assert [str(need.specifier) for need in chosen] == [versions]


@pytest.mark.parametrize("chosen", ["", _cpu.isas()[-1]])
def test_command_line_reports_the_chosen_instruction_set(chosen):
    result = run_python("-m", "jax_gradops", JAX_GRADOPS_ISA=chosen)
    assert result.returncode == 0, result.stderr
    version, isa, cuda = result.stdout.splitlines()
    assert version == f"jax_gradops {jg.__version__} (jax {jax.__version__})"
    assert isa.startswith(f"instruction set: {chosen or _cpu.isas()[0]} ")
    assert cuda.startswith("CUDA: kernels built" if native.cuda else "CUDA: no kernels")


@pytest.mark.parametrize("name", ["sse9", "avx2" if "neon" in _cpu.isas() else "neon"])
def test_an_instruction_set_that_cannot_run_is_refused(name):
    message = run_python("-c", "import jax_gradops", JAX_GRADOPS_ISA=name).stderr.splitlines()[-1]
    assert f"JAX_GRADOPS_ISA='{name}'" in message
    assert ", ".join(_cpu.isas()) in message


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_docstring_example(name):
    example = doctest.DocTestParser().get_doctest(getattr(jg, name).__doc__, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted, f"the docstring of {name} has no example"
    assert not failed
