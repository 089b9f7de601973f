"""Compiles for an H100 with XLA's real GPU compiler, which needs its plugin but no GPU."""

import functools
import re
from collections import Counter

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_gradops._backend import route

# What the compiler asks of a device, for the SXM card.
_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "memory_bandwidth": 3350 * 10**9,
    "device_memory_size": 80 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    **dict(zip((f"block_dim_limit_{a}" for a in "xyz"), (2**31 - 1, 65535, 65535), strict=True)),
    **dict(zip((f"thread_dim_limit_{a}" for a in "xyz"), (1024, 1024, 64), strict=True)),
    "cuda_compute_capability": "{major: 9}",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "dnn_version": '"9.12.0"',
}
_TARGET = (
    f"gpu_device_info {{{' '.join(f'{name}: {value}' for name, value in _LIMITS.items())}}} "
    'dnn_version_info {major: 9 minor: 12} platform_name: "CUDA" device_description_str: "H100"'
)


@functools.cache
def _mesh(count):
    machine = topologies.get_topology_desc(
        "", "cuda", target_config=_TARGET, topology=f"1x1x{count}"
    )
    return Mesh(np.array(machine.devices), ("data",))


def on_h100(shape, dtype="float32", devices=1, sharded=False):
    """The type of an array on that many GPUs; if `sharded`, its first axis is split among them."""
    spec = PartitionSpec("data") if sharded else PartitionSpec()
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(_mesh(devices), spec))


def tracing_for_cuda():
    """Tracing goes by the default platform, which here is the CPU."""
    return route.expecting("cuda")


def compile_for_h100(function, *types, **options):
    with tracing_for_cuda():
        return jax.jit(function).lower(*types).compile(options)


def our_targets(compiled):
    return Counter(re.findall(r'custom_call_target="gradops_(\w+)_v\d+"', compiled.as_text()))


def cudnn_calls(compiled):
    """Each call's target, result type, window and order of axes."""
    calls = Counter()
    for line in compiled.as_text().splitlines():
        if target := re.search(r'custom_call_target="(__cudnn[^"]+)"', line):
            details = re.findall(r"window=\{[^}]*\}|dim_labels=[^,]+|\w+_group_count=\d+", line)
            calls[target[1], re.search(r" = \((\S+),", line)[1], *details] += 1
    return calls


def bytes_moved(compiled, *operations):
    """The size of the results of such operations, inside fusions or not."""
    found = re.findall(
        rf" = [a-z]+(\d+)\[([\d,]*)\]\S* (?:{'|'.join(operations)})\(", compiled.as_text()
    )
    return sum(
        int(bits) // 8 * np.prod([int(n) for n in shape.split(",") if n], dtype=int)
        for bits, shape in found
    )
