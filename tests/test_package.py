"""Importing the package, choosing the instruction set, the command line and the docstrings."""

import doctest
import tomllib
from pathlib import Path

import pytest
from support import run_python

import jax_gradops as jg
from jax_gradops import _cpu

PUBLIC_FUNCTIONS = [name for name in jg.__all__ if name[0].islower()]


def import_with_extension(replacement):
    code = f"""
import sys
from types import SimpleNamespace
sys.modules["jax_gradops._cpu"] = {replacement}
import jax_gradops
"""
    return run_python("-c", code).stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("replacement", "cause"),
    [
        ("None", "cannot load its compiled extension"),
        ("SimpleNamespace(version='0.0.0')", "built for version 0.0.0"),
        (f"SimpleNamespace(version='{jg.__version__}', ffi_api_version=(9, 1))", "FFI API 9.1"),
    ],
    ids=["missing", "other version", "newer FFI"],
)
def test_an_unfit_extension_is_an_import_error_with_a_remedy(replacement, cause):
    message = import_with_extension(replacement)
    assert message.startswith("ImportError")
    assert cause in message
    assert "pip install" in message


def test_the_api_manual_runs_and_names_every_function():
    manual = Path(__file__).parents[1] / "docs" / "api.md"
    text = manual.read_text("utf-8")
    # A closing fence would be read as part of the last output.
    example = doctest.DocTestParser().get_doctest(text.replace("```", ""), {}, "api", None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted
    assert not failed
    assert [name for name in PUBLIC_FUNCTIONS if f"{name}(" not in text] == []


def test_versions_agree():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert jg.__version__ == _cpu.version == project["version"]


@pytest.mark.parametrize("chosen", ["", _cpu.isas()[-1]])
def test_command_line_reports_the_chosen_instruction_set(chosen):
    result = run_python("-m", "jax_gradops", JAX_GRADOPS_ISA=chosen)
    assert result.returncode == 0, result.stderr
    version, isa, cuda = result.stdout.splitlines()
    assert version.startswith(f"jax_gradops {jg.__version__}")
    assert isa.startswith(f"instruction set: {chosen or _cpu.isas()[0]} ")
    assert cuda.startswith("CUDA:")


@pytest.mark.parametrize("name", ["sse9", "avx2" if "neon" in _cpu.isas() else "neon"])
def test_an_instruction_set_that_cannot_run_is_refused(name):
    message = run_python("-c", "import jax_gradops", JAX_GRADOPS_ISA=name).stderr.splitlines()[-1]
    assert f"JAX_GRADOPS_ISA='{name}'" in message
    assert ", ".join(_cpu.isas()) in message


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_docstring_example(name):
    example = doctest.DocTestParser().get_doctest(getattr(jg, name).__doc__, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted
    assert not failed
