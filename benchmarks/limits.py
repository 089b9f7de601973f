"""Measures how fast this machine can multiply and copy, with probe.cc."""

import os
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from jax_gradops._backend.thread_pool import count_cores

PROBE_SOURCE = Path(__file__).with_name("probe.cc")
# A noisy spell can outlast one run of the probe, and would flatter every layer.
PROBE_RUNS = 3


@dataclass(frozen=True)
class Limits:
    cores: int
    flops_per_second: float  # In float32, which half types compute in too.
    bytes_per_second: float  # Read plus written.

    def seconds(self, flops: float, least_bytes: float, dtype: str = "float32") -> float:
        """The least time for direct-method arithmetic on data that is not in a cache."""
        peak = self.flops_per_second / (2 if dtype == "float64" else 1)
        return max(flops / peak, least_bytes / self.bytes_per_second)


def measure_limits() -> Limits:
    cores = count_cores()
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++17", "-O3", "-ffp-contract=fast", "-pthread"]
    with tempfile.TemporaryDirectory() as directory:
        probe = Path(directory, "probe")
        subprocess.run([*compiler, *flags, PROBE_SOURCE, "-o", probe], check=True)
        runs = [subprocess.check_output([probe, str(cores)], text=True) for _ in range(PROBE_RUNS)]
    speeds = zip(*(map(float, run.split()) for run in runs), strict=True)
    return Limits(cores, *map(max, speeds))
