"""Measures how fast this machine can multiply and copy, with probe.cc."""

import os
import platform
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

PROBE_SOURCE = Path(__file__).with_name("probe.cc")


@dataclass(frozen=True)
class Limits:
    cores: int
    flops_per_second: float
    bytes_per_second: float  # Read plus written.

    def seconds(self, flops: float, least_bytes: float) -> float:
        """The least time for direct-method arithmetic on data that is not in a cache."""
        return max(flops / self.flops_per_second, least_bytes / self.bytes_per_second)


def measure_limits() -> Limits:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = ["-std=c++17", "-O3", native, "-ffp-contract=fast", "-pthread"]
    with tempfile.TemporaryDirectory() as directory:
        probe = Path(directory, "probe")
        subprocess.run([*compiler, *flags, PROBE_SOURCE, "-o", probe], check=True)
        output = subprocess.check_output([probe, str(cores)], text=True)
    return Limits(cores, *map(float, output.split()))
