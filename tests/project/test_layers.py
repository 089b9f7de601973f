"""Imports point only downwards, as docs/architecture.md describes."""

import ast
import graphlib
import re
import sys

from support.paths import ROOT, TESTS

PACKAGE = ROOT / "jax_gradops"

# From the top. A module may import from its own layer and from those below.
PYTHON_LAYERS = [
    "__init__ __main__",
    "_commands",
    " ".join(path.stem for path in PACKAGE.glob("[!_]*.py")),
    "_tools",
    "_program",
    "_ops",
    "_dropin",
    "_primitives",
    "_backend",
    "_core",
    "_cpu _version",
]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def own_imports(module):
    return {name for name in imports(module) if name.split(".")[0] == PACKAGE.name}


def depth(module):
    part = [*module.split("."), "__init__"][1]
    found = [place for place, layer in enumerate(PYTHON_LAYERS) if part in layer.split()]
    assert found, f"give {module} a place in PYTHON_LAYERS"
    return found[0]


def test_python_imports_point_downwards():
    edges = [(module, name) for module in MODULES for name in own_imports(module)]
    assert edges
    assert [(module, name) for module, name in edges if depth(name) < depth(module)] == []


def test_python_imports_have_no_cycle():
    order = graphlib.TopologicalSorter({module: own_imports(module) for module in MODULES})
    assert set(order.static_order()) >= set(MODULES)


def test_the_package_needs_only_jax_numpy_and_llvmlite():
    needed = {name.split(".")[0] for module in MODULES for name in imports(module)}
    assert needed - sys.stdlib_module_names <= {"jax", "jaxlib", "numpy", "llvmlite", PACKAGE.name}


def test_private_jax_api_is_in_one_file():
    users = [name for name, path in MODULES.items() if "jax._src" in path.read_text("utf-8")]
    assert users == ["jax_gradops._core.jax_internals"]


def test_only_an_operators_own_folder_names_its_targets():
    named = [
        name
        for name, path in MODULES.items()
        if re.search(r"gradops_\w+_v\d", path.read_text("utf-8"))
    ]
    assert named
    assert all(name.startswith("jax_gradops._ops.") for name in named), named


def test_no_test_of_the_product_imports_the_benchmarks():
    pattern = re.compile(r"^\s*(from|import) benchmarks\b", re.MULTILINE)
    users = [path for path in TESTS.rglob("*.py") if pattern.search(path.read_text("utf-8"))]
    assert {path.parent.name for path in users} == {"benchmarking"}
