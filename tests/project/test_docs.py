"""The code in the README and the manual runs, and the commands and files that they name exist."""

import ast
import contextlib
import doctest
import importlib
import inspect
import operator
import re
import subprocess
import sys

import pytest
from support.paths import ROOT
from support.runs import run_python

import jax_gradops as jg

PAGES = sorted(
    str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)
on_every_page = pytest.mark.parametrize("page", PAGES)


def read(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page):
    """The language and the code of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", read(page), re.MULTILINE | re.DOTALL)


def python_blocks(page):
    return [(language, code) for language, code in blocks(page) if language.startswith("py")]


def nnx_imports():
    """It uses JAX's private API, so it may lag behind the newest release."""
    with contextlib.suppress(ImportError):
        return importlib.import_module("flax.nnx")


def run_page(page):
    """Its blocks share their names, as they would in a reader's session."""
    names = {"__name__": "__main__"}
    for language, code in python_blocks(page):
        if "import nnx" in code and not nnx_imports():
            continue
        if language != "pycon":
            exec(compile(code, page, "exec"), names)
            continue
        example = doctest.DocTestParser().get_doctest(code, names, page, None, None)
        failed, attempted = doctest.DocTestRunner(verbose=False).run(example, clear_globs=False)
        assert attempted and not failed
        names = example.globs


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)))
def test_python_snippets_run(page):
    # In a process of its own, since a snippet may call enable().
    result = run_python(__file__, page, JAX_NUM_CPU_DEVICES="4", KERAS_BACKEND="jax")
    assert result.returncode == 0, result.stdout + result.stderr


@on_every_page
def test_every_block_names_its_language(page):
    assert {language for language, _ in blocks(page)} <= {"python", "pycon", "sh", "text"}


@on_every_page
def test_make_targets_exist(page):
    code = re.findall(r"`([^`\n]+)`", read(page))
    code += [
        line for language, text in blocks(page) if language == "sh" for line in text.split("\n")
    ]
    named = {match[1] for line in code if (match := re.match(r"make ([a-z][a-z0-9-]*)( |$)", line))}
    rules = subprocess.run(["make", "-qp", "Makefile"], cwd=ROOT, capture_output=True, text=True)
    assert named <= set(re.search(r"^\.PHONY:(.*)", rules.stdout, re.MULTILINE)[1].split())


@on_every_page
def test_links_and_paths_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", read(page), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = (ROOT / page).parent / target if target else ROOT / page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(linked), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    # A page may give a path from the folder that it is describing.
    folders = ["benchmarks", "examples", "jax_gradops", "tests", "xla_ffi"]
    for path in re.findall(r"\b[\w/]+\.(?:py|pyi|cc|cu|h)(?=[` \n])", read(page)):
        if "/" in path or f"`{path}`" in read(page):
            found = (any((ROOT / name).rglob(path.removeprefix(f"{name}/"))) for name in folders)
            assert any(found), path


def test_the_api_manual_names_every_function():
    functions = [name for name in jg.__all__ if name[0].islower() and callable(getattr(jg, name))]
    assert [name for name in functions if f"{name}(" not in read("docs/api.md")] == []


def test_the_names_that_the_docs_show_exist():
    names = {name for page in PAGES for name in re.findall(r"\bjg\.(\w+(?:\.\w+)*)", read(page))}
    assert {name.split(".")[0] for name in names} <= set(jg.__all__)
    assert all(operator.attrgetter(*names)(jg))


def test_the_api_manuals_tables_have_the_functions_own_defaults():
    rows = re.findall(r"^\| `(\w+)(\(.*)", read("docs/api.md"), re.MULTILINE)
    assert rows
    for name, row in rows:
        parameters = inspect.signature(getattr(jg, name)).parameters
        for option, default in re.findall(r'(\w+)=("\w+"|\(.*?\)|\w+)', row):
            assert parameters[option].default == ast.literal_eval(default), (name, option)


if __name__ == "__main__":
    run_page(sys.argv[1])
