"""The package as a commit or the working tree has it, and processes that import that one."""

import hashlib
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "jax_gradops"
# Commits that agree in these share their compiled kernels.
EXTENSION_SOURCES = ("CMakeLists.txt", "xla_ffi", f"{PACKAGE}/_version.py")


def of_commit(commit: str, folder: Path) -> Path:
    """Puts the commit's package into `folder`, and returns that."""
    _extract(commit, folder, PACKAGE)
    shutil.copy(_extension_of(commit), folder / PACKAGE)
    return folder


def of_working_tree(folder: Path) -> Path:
    """The same for the working tree. As it is a copy, editing can go on meanwhile."""
    shutil.copytree(ROOT / PACKAGE, folder / PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(_extension(), folder / PACKAGE)
    return folder


def short_name(commit: str) -> str:
    """Raises `ValueError` if there is no such commit, as an argument's type should."""
    try:
        return _git("rev-parse", "--short", "--verify", f"{commit}^{{commit}}").decode().strip()
    except subprocess.CalledProcessError as error:
        raise ValueError(commit) from error


def start(
    folder: Path, module: str, arguments: Sequence[str], pass_fds: Sequence[int] = ()
) -> subprocess.Popen:
    """Runs one of the working tree's modules on the CPU, with the package in `folder`."""
    path = os.pathsep.join(map(str, [folder, ROOT, ROOT / "tests", *sys.path]))
    environment = {**os.environ, "PYTHONPATH": path, "JAX_PLATFORMS": "cpu"}
    # -S leaves out an editable install's import hook, and -P the current folder. Both would win.
    command = [sys.executable, "-S", "-P", "-m", module, *arguments]
    return subprocess.Popen(command, env=environment, pass_fds=pass_fds)


def check_imports() -> None:
    """In a process that `start` made: exits unless the whole package came from its folder."""
    folder = os.environ["PYTHONPATH"].split(os.pathsep)[0]
    own = [module for name, module in sys.modules.items() if name.split(".")[0] == PACKAGE]
    for file in (_extension(), *(module.__file__ for module in own)):
        if not Path(str(file)).is_relative_to(folder):
            sys.exit(f"{file} was imported in place of the package in {folder}")


def _extension() -> Path:
    return Path(str(importlib.import_module(f"{PACKAGE}._cpu").__file__))


def _extension_of(commit: str) -> Path:
    changed = _git("diff", "--name-only", commit, "--", *EXTENSION_SOURCES)
    if not changed and not _git("ls-files", "--others", "--exclude-standard", *EXTENSION_SOURCES):
        return _extension()
    sources = hashlib.sha256(_git("ls-tree", commit, *EXTENSION_SOURCES)).hexdigest()[:12]
    built = ROOT / "build" / "commits" / f"{sources}-{sys.implementation.cache_tag}"
    if not built.exists():
        _build(commit, built)
    return next((built / PACKAGE).glob("_cpu.*so"))


def _build(commit: str, target: Path) -> None:
    print(f"Compiling the kernels of {commit}; this takes a few minutes.", file=sys.stderr)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as source:
        _extract(commit, Path(source))
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        options = ["--no-deps", "--config-settings=cmake.define.GRADOPS_CUDA=OFF"]
        subprocess.run(
            [*install, *options, "--target", f"{source}/installed", source],
            env={**os.environ, "CCACHE_BASEDIR": source},
            check=True,
        )
        Path(source, "installed").rename(target)


def _extract(commit: str, folder: Path, *paths: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=_git("archive", commit, *paths), check=True)


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=ROOT)
