"""Which GPUs a build is for, and what it does with a toolkit that is too old."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import ROOT

PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
NVCC = """case $1 in
--version) echo "Cuda compilation tools, release {release}, V{release}.1";;
--list-gpu-code) printf 'sm_%s\\n' 50 70 75 80 86 89 90;;
esac"""


def configure(folder, release="12.4", gpus="", environment=None, **options):
    """Runs toolkit.cmake as a script, with stand-ins for nvcc and nvidia-smi."""
    programs = {"nvcc": NVCC.format(release=release), "nvidia-smi": f"printf '{gpus}'"}
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    (folder / "script.cmake").write_text(
        "cmake_minimum_required(VERSION 3.26)\n"
        f'include("{ROOT}/xla_ffi/cuda/toolkit.cmake")\n'
        'message(STATUS "${build_cuda} ${CMAKE_CUDA_ARCHITECTURES}")\n'
    )
    options = {"GRADOPS_CUDA": "AUTO", "CMAKE_CUDA_COMPILER": folder / "nvcc"} | options
    command = ["cmake", *(f"-D{name}={value}" for name, value in options.items())]
    return subprocess.run(
        [*command, "-P", folder / "script.cmake"],
        env=os.environ | {"PATH": f"{folder}:{PATH}", "CUDAARCHS": ""} | (environment or {}),
        capture_output=True,
        text=True,
    )


def decision(result):
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1].removeprefix("-- ").strip()


@pytest.mark.parametrize(
    ("setting", "architectures"),
    [
        ({}, "75;90"),
        ({"gpus": "NVIDIA-SMI has failed: driver 580.1 is not loaded\\n"}, "75;90"),
        ({"gpus": "7.5\\n"}, "75"),
        ({"gpus": "8.9\\n8.0\\n8.9\\n"}, "89;80"),
        ({"gpus": "12.0\\n"}, "90"),
        ({"gpus": "7.5\\n", "environment": {"CUDAARCHS": "80;86"}}, "80;86"),
        ({"environment": {"CUDAARCHS": "80"}, "CMAKE_CUDA_ARCHITECTURES": "89"}, "89"),
        (
            {"gpus": "7.5\\n", "release": "12.8", "GRADOPS_CUDA_RELEASE": "ON"},
            "75-real;80-real;86-real;89-real;90;100-real;120",
        ),
    ],
    ids=str,
)
def test_the_architectures(setting, architectures, tmp_path):
    assert decision(configure(tmp_path, **setting)) == f"ON {architectures}"


def test_an_old_toolkit_gives_a_cpu_build_unless_cuda_was_asked_for(tmp_path):
    unasked, asked = (configure(tmp_path, "11.8", GRADOPS_CUDA=s) for s in ("auto", "ON"))
    assert decision(unasked) == "OFF"
    assert asked.returncode != 0
    for result in (unasked, asked):
        assert "CUDA 11.8, and they need 12.0 or later" in " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"environment": {"CUDAARCHS": "80;61-real"}}, "need sm_70 or later"),
        ({"GRADOPS_CUDA_RELEASE": "ON"}, "needs CUDA 12.8 or later, not 12.4"),
    ],
)
def test_architectures_that_cannot_be_built_are_refused(setting, cause, tmp_path):
    result = configure(tmp_path, **setting)
    assert result.returncode != 0
    assert cause in " ".join(result.stderr.split())


def test_off_means_off(tmp_path):
    result = configure(tmp_path, GRADOPS_CUDA="OFF")
    assert (decision(result), result.stderr) == ("OFF", "")
