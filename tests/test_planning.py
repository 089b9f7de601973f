"""What the CPU planners make of real layers: enough tasks for many cores, and bounded scratch."""

import math
from dataclasses import replace

import pytest
from backends import using_isa

from benchmarks.layers import read_layers
from jax_gradops import _cpu

LAYERS = [layer for layer in read_layers() if layer.op == "conv" and layer.dtype == "float32"]
CORES = 64
# Multiply-adds that take about as long as waking a thread does.
LEAST_TASK = 2_500_000
# Scratch is allocated in multiples of this.
SCRATCH_BLOCK = 2**21

each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.name)


def plans(layer, threads):
    """The kernel, tasks and scratch bytes of each pass, for each layout and instruction set."""
    inputs, window = layer.in_channels // layer.groups, layer.per_axis(layer.window)
    steps = [layer.per_axis(n) for n in (layer.stride, layer.dilation, *[layer.padding] * 2)]
    last = (layer.x_shape, (*window, inputs, layer.out_channels), layer.y_shape)
    x, y = ((shape[0], shape[-1], *shape[1:-1]) for shape in (layer.x_shape, layer.y_shape))
    for is_first, shapes in enumerate([last, (x, (layer.out_channels, inputs, *window), y)]):
        problem = [*((1, *shape) for shape in shapes), *steps, layer.groups, threads]
        flags = {"channels_first": bool(is_first), "filters_first": bool(is_first)}
        for isa in _cpu.isas():
            with using_isa(isa):
                for name in ("forward", "input_grad", "weight_grad"):
                    yield _cpu.plan_conv(name, "float32", *problem, **flags, winograd=True)


@each_layer
def test_one_image_gives_every_core_a_task_that_is_worth_waking_it_for(layer):
    layer = replace(layer, batch=1)
    products = math.prod(layer.y_shape) * layer.taps * layer.in_channels // layer.groups
    tasks = [count for _, count, _ in list(plans(layer, CORES))]
    assert min(tasks) >= min(CORES, products // LEAST_TASK), tasks


@each_layer
def test_a_batch_gives_every_core_a_task(layer):
    tasks = [count for _, count, _ in list(plans(replace(layer, batch=256), CORES))]
    assert min(tasks) >= CORES, tasks


@each_layer
def test_the_kernel_does_not_depend_on_the_threads(layer):
    one, many = ([kernel for kernel, _, _ in list(plans(layer, n))] for n in (1, CORES))
    assert one == many


@each_layer
def test_scratch_stops_growing_with_the_batch(layer):
    own, large, vast = (
        max(scratch for _, _, scratch in list(plans(replace(layer, batch=batch), 2)))
        for batch in (layer.batch, 1024, 102400)
    )
    assert max(own, large) < 64e6
    # Past this it would be freed after each call, and its pages faulted in again.
    assert max(scratch for _, _, scratch in list(plans(layer, CORES))) < 2**28
    assert math.ceil(vast / SCRATCH_BLOCK) <= math.ceil(large / SCRATCH_BLOCK)
