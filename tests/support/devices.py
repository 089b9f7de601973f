"""Runs tests on four host devices, and reads from compiled programs what the devices exchange."""

import functools
import importlib
import math
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from support.mlir_context import share_mlir_context

DEVICES = 4
COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter")


def _start_devices():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    share_mlir_context()


@functools.cache
def _worker():
    """The number of devices is fixed when JAX starts, so they live in a process of their own."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_devices)


def _run_test(module, name, parameters):
    getattr(importlib.import_module(module), name).__wrapped__(**parameters)


def on_four_devices(test):
    """Its parameters must pickle. With JAX_NUM_CPU_DEVICES=4 it runs in place, for debugging."""

    @functools.wraps(test)
    def run(**parameters):
        if jax.device_count("cpu") == DEVICES:
            return test(**parameters)
        return _worker().submit(_run_test, test.__module__, test.__name__, parameters).result(300)

    return run


def make_mesh(*kinds):
    """The axis "data", or "data" and "model" of two devices each. Kinds name `AxisType`s."""
    shape = (DEVICES,) if len(kinds) == 1 else (2, DEVICES // 2)
    types = tuple(getattr(AxisType, kind) for kind in kinds)
    return jax.make_mesh(shape, ("data", "model")[: len(kinds)], types)


def place(mesh, arrays, specs):
    shardings = [NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs]
    return jax.device_put(list(arrays), shardings)


def _sizes(types):
    shapes = re.findall(r"\w\[([\d,]*)\]", types)
    return [math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes]


def exchanges(compiled):
    """For each collective operation, its name and the number of elements that a device gets."""
    found = re.findall(rf" = (.*) ({'|'.join(COLLECTIVES)})(?:-start)?\(", compiled.as_text())
    return [(name, sum(_sizes(types))) for types, name in found]


def handler_inputs(compiled):
    """For each call of a handler on one device, the number of elements of its first operand."""
    pattern = r'gradops_\w+", operand_layout_constraints=\{(\w+\[[\d,]*\])'
    return sorted(_sizes(first)[0] for first in re.findall(pattern, compiled.as_text()))
