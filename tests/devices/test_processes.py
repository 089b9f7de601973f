"""What needs several processes: `jax.distributed`, and programs that one saves for another."""

import contextlib
import io
import json
import runpy
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jaxlib._jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.compare import assert_equal
from support.devices import DEVICES, exchanges, handler_inputs, make_mesh
from support.inputs import arrays
from support.paths import ROOT
from support.runs import run_counting, run_python

import jax_gradops as jg
from jax_gradops import _cpu

LOOPBACK = "127.0.0.1"
PROCESSES = 2
X, W = arrays((8, 32, 32, 8), (2, 2, 4, 16))


def with_operators(x, w):
    return jg.max_pool(jg.conv(x, w, padding="SAME", groups=2), 2)


def with_lax(x, w):
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 2)
    return lax.reduce_window(y, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def gradients(model):
    return jax.jit(jax.grad(lambda x, w: model(x, w).sum(), (0, 1)))


def sharded(mesh):
    """Each process makes only its own shards."""
    return [
        jax.make_array_from_callback(a.shape, NamedSharding(mesh, spec), a.__getitem__)
        for a, spec in ((X, P("data")), (W, P()))
    ]


def check_on_shards(function, inputs, want):
    compiled = function.lower(*inputs).compile()
    assert exchanges(compiled) == [("all-reduce", W.size)]
    got, runs = run_counting(compiled, *inputs)
    assert sum(runs.values()) == jax.local_device_count() * len(handler_inputs(compiled)) > 0
    for array, whole in zip(got, want, strict=True):
        for shard in array.addressable_shards:
            assert_equal(shard.data, whole[shard.index])


def in_child(function, *arguments, devices=DEVICES, **environment):
    """What `function` returns in a fresh process."""
    environment |= {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    result = run_python(__file__, function.__name__, *map(str, arguments), **environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def train_together(port, process):
    # Left alone, Gloo listens on whatever address the host's name has.
    make = jaxlib._jax.make_gloo_tcp_collectives
    jaxlib._jax.make_gloo_tcp_collectives = partial(make, hostname=LOOPBACK)
    address = f"{LOOPBACK}:{port}"
    jax.distributed.initialize = partial(
        jax.distributed.initialize,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    main = runpy.run_path(str(ROOT / "examples/data_parallel.py"))["main"]
    options = f"--coordinator {address} --processes {PROCESSES} --process {process} --steps 8"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(options.split())
    jg.disable()
    assert _cpu.kernel_runs()["gradops_fused_loop_v1/loop"] > 0
    losses = [float(line.split()[-1]) for line in printed.getvalue().splitlines() if "loss" in line]
    want = jax.device_get(gradients(with_lax)(X, W))
    for kind in ("Auto", "Explicit"):
        inputs = sharded(make_mesh(kind))
        check_on_shards(gradients(with_operators), inputs, want)
        with jg.enabled():
            check_on_shards(gradients(with_lax), inputs, want)
    mesh = make_mesh("Auto")
    mapped = jax.shard_map(
        with_operators, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data")
    )
    check_on_shards(gradients(mapped), sharded(mesh), want)
    return jax.process_index(), jax.device_count(), losses


def test_two_processes_train_the_example_and_share_a_batch():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    direct = {"no_proxy": LOOPBACK, "no_grpc_proxy": LOOPBACK}
    start = partial(in_child, train_together, port, devices=DEVICES // PROCESSES, **direct)
    with ThreadPoolExecutor(PROCESSES) as pool:
        (*first, losses), second = pool.map(start, range(PROCESSES))
    assert first == [0, DEVICES] and second == [1, DEVICES, losses]
    assert losses[-1] < 0.9 * losses[0]


def save_or_load(folder):
    """Counts the cache's hits and misses, for compiled programs and a serialized one."""
    want = jax.device_get(gradients(with_lax)(X, W))
    auto, explicit = (sharded(make_mesh(kind)) for kind in ("Auto", "Explicit"))
    saved = Path(folder, "exported")
    if not saved.exists():
        export = jax.export.export(gradients(with_operators), disabled_checks=jg.export_checks())
        saved.write_bytes(export(*auto).serialize())

    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    assert_equal(gradients(with_operators)(X, W), want)
    check_on_shards(jax.jit(jax.export.deserialize(bytearray(saved.read_bytes())).call), auto, want)
    for inputs in (auto, explicit):
        check_on_shards(gradients(with_operators), inputs, want)
    with jg.enabled():
        check_on_shards(gradients(with_lax), auto, want)
    return [events.count(f"/jax/compilation_cache/cache_{kind}") for kind in ("hits", "misses")]


def test_another_process_loads_an_export_and_hits_the_persistent_cache(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert in_child(save_or_load, tmp_path, **settings) == [0, 5]
    assert in_child(save_or_load, tmp_path, **settings) == [5, 0]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
