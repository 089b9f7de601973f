"""Installs as a user would, into new environments. These use the network: `make test-installs`."""

import email
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from support.paths import ROOT

NVCC = shutil.which(os.environ.get("CUDACXX", "nvcc"))
GIT_URL = f"git+{ROOT.as_uri()}"
STABLE_ABI_PYTHONS = ["3.12", "3.13"]
TRAINING_STEP = """
import sys, jax, jax.numpy as jnp, jax_gradops as jg

assert jg.__file__.startswith(sys.prefix), jg.__file__

def loss(w, x):
    return jg.max_pool(jg.conv(x, w, implementation="native"), 2, implementation="native").sum()

w, x = jnp.ones((3, 3, 2, 4)), jnp.ones((5, 6, 6, 2))
w = jax.jit(lambda w, x: w - jax.grad(loss)(w, x) / 40)(w, x)
# Each weight meets the winners of 2 x 2 windows in each of 5 images.
assert jnp.allclose(w, 0.5), w
"""

pytestmark = pytest.mark.install


def run(*command, cwd, **changes):
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "XLA_FLAGS")}
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=inherited | changes, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz"))


def assert_holds_only_the_package(wheel):
    names = [Path(name) for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    files = [name for name in names if name.suffix]
    assert {name.parts[0] for name in files} == {"jax_gradops"}
    assert {name.suffix for name in files} == {".py", ".pyi", ".typed", ".so", ".csv"}
    assert {name.name.split(".")[0] for name in files if name.suffix == ".so"} <= {"_cpu", "_cuda"}
    assert [name for name in files if "test" in str(name)] == []


def building_in(folder, nvcc=None):
    # CMake also looks beyond the PATH, unless it is told where to look.
    nvcc = nvcc or str(folder / "no-nvcc")
    return {"CUDACXX": nvcc, "TMPDIR": str(folder), "CCACHE_BASEDIR": str(folder)}


def install_and_train(python, requirement, folder, building=None):
    """The package's report on itself. Only `building`, pip's environment, can reach a compiler."""
    programs = folder / "venv" / "bin"
    no_compiler = {"PATH": str(programs)}
    run(python, "-m", "venv", "--without-pip", programs.parent, cwd=folder)
    pip = (sys.executable, "-m", "pip", "--python", programs / "python")
    run(*pip, "install", requirement, cwd=folder, **(building or no_compiler))
    run("python", "-c", TRAINING_STEP, cwd=folder, **no_compiler)
    report = run("python", "-m", "jax_gradops", cwd=folder, **no_compiler)
    shutil.rmtree(programs.parent)
    return report


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
@pytest.mark.parametrize("compiler", ["without_nvcc", "with_nvcc"])
def test_a_training_step_runs(source, compiler, sdist, tmp_path):
    if compiler == "with_nvcc" and not NVCC:
        pytest.skip("there is no nvcc")
    building = building_in(tmp_path, NVCC if compiler == "with_nvcc" else None)
    requirement = GIT_URL if source == "git" else sdist
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", sdist, cwd=tmp_path, **building)
        (requirement,), building = tmp_path.glob("*.whl"), None
        assert_holds_only_the_package(requirement)
    report = install_and_train(sys.executable, requirement, tmp_path, building)
    assert ("CUDA: kernels built" if compiler == "with_nvcc" else "CUDA: no kernels") in report


def find_python(version):
    return run(ROOT / ".ci" / "find-python", version, cwd=ROOT).strip()


@pytest.fixture(scope="module")
def portable_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("make", "wheel", f"DIST={folder}", "GRADOPS_CUDA=OFF", cwd=ROOT)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.mark.parametrize("version", STABLE_ABI_PYTHONS)
def test_one_portable_wheel_trains_with_no_compiler(version, portable_wheel, tmp_path):
    assert "-cp312-abi3-manylinux" in portable_wheel.name
    assert "jax_gradops/_cpu.abi3.so" in zipfile.ZipFile(portable_wheel).namelist()
    assert_holds_only_the_package(portable_wheel)
    install_and_train(find_python(version), portable_wheel, tmp_path)


@pytest.mark.parametrize("version", STABLE_ABI_PYTHONS)
def test_a_git_url_trains_on_the_stable_abi(version, tmp_path):
    install_and_train(find_python(version), GIT_URL, tmp_path, building_in(tmp_path))


def test_python_3_15_builds_a_wheel_that_needs_its_jaxlib(sdist, tmp_path):
    python = find_python("3.15")
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "wheel", "--no-deps", sdist, cwd=tmp_path, **building_in(tmp_path))
    (wheel,) = tmp_path.glob("*.whl")
    archive = zipfile.ZipFile(wheel)
    (metadata,) = (archive.read(name) for name in archive.namelist() if name.endswith("/METADATA"))
    # With no marker, since the wheel also fits Pythons that have older jaxlibs.
    assert "jaxlib>=0.11.1" in email.message_from_bytes(metadata).get_all("Requires-Dist")
    install_and_train(python, wheel, tmp_path)


def test_the_sdist_leaves_the_dependencies_to_the_build(sdist):
    with tarfile.open(sdist) as archive:
        metadata = archive.extractfile(f"{sdist.name.removesuffix('.tar.gz')}/PKG-INFO").read()
    assert re.search(rb"(?im)^Dynamic: Requires-Dist$", metadata)
