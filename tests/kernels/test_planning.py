"""What the CPU planners make of real layers: enough tasks for many cores, and bounded scratch."""

import math
from dataclasses import replace

import pytest
from support.backends import using_isa
from support.cases import dense

from jax_gradops import _cpu


def conv(batch, size, window, channels, filters, **options):
    return dense(size, window, channels, filters, batch=batch, precision="default", **options)


LAYERS = {
    "resnet_56": conv(8, (56, 56), 3, 64, 64, padding=1),
    "resnet_28": conv(16, (28, 28), 3, 128, 128, padding=1),
    "resnet_14": conv(16, (14, 14), 3, 256, 256, padding=1),
    "resnet_7": conv(16, (7, 7), 3, 512, 512, padding=1),
    "unet_128": conv(4, (128, 128), 3, 64, 32, padding=1),
    "cifar_32": conv(64, (32, 32), 3, 32, 32, padding=1),
    "resnet_stem": conv(8, (224, 224), 7, 3, 64, stride=2, padding=3),
    "resnet_down": conv(8, (56, 56), 3, 128, 128, stride=2, padding=1),
    "resnet_reduce": conv(16, (28, 28), 1, 512, 128),
    "resnet_shortcut": conv(16, (28, 28), 1, 256, 512, stride=2),
    "mobilenet_expand": conv(8, (56, 56), 1, 24, 144),
    "deeplab_atrous": conv(4, (33, 33), 3, 256, 256, padding=2, dilation=2),
    "vit_patches": conv(8, (224, 224), 16, 3, 384, stride=16),
    "mnist_first": conv(128, (28, 28), 3, 1, 32, padding=1),
    "atari_first": conv(64, (84, 84), 8, 4, 32, stride=4),
    "wavenet_1d": conv(8, (4096,), 3, 64, 128, padding=8, dilation=8),
    "unet_3d": conv(2, (32, 32, 32), 3, 16, 32, padding=1),
    "resnext_56": conv(4, (56, 56), 3, 128, 128, padding=1, groups=32),
    "resnext_28": conv(4, (28, 28), 3, 256, 256, padding=1, groups=32),
    "regnet_down": conv(8, (28, 28), 3, 160, 160, stride=2, padding=1, groups=10),
    "mobilenet_56": conv(8, (56, 56), 3, 144, 144, padding=1, groups=144),
    "mobilenet_down": conv(8, (112, 112), 3, 96, 96, stride=2, padding=1, groups=96),
    "mobilenet_14": conv(16, (14, 14), 3, 576, 576, padding=1, groups=576),
    "thin_depthwise": conv(8, (256, 256), 3, 12, 12, padding=1, groups=12),
    "efficientnet_5x5": conv(8, (28, 28), 5, 240, 240, padding=2, groups=240),
    "convnext_56": conv(8, (56, 56), 7, 96, 96, padding=3, groups=96),
    "convnext_14": conv(16, (14, 14), 7, 384, 384, padding=3, groups=384),
    "conformer_1d": conv(16, (512,), 31, 256, 256, padding=15, groups=256),
    "x3d_3d": conv(2, (8, 28, 28), 3, 108, 108, padding=1, groups=108),
}
CORES = 64
# Multiply-adds that take about as long as waking a thread does.
LEAST_TASK = 2_500_000
# Scratch is allocated in multiples of this.
SCRATCH_BLOCK = 2**21

each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def plans(layer, threads):
    """That of each pass, for each layout and instruction set."""
    found = []
    for first in (False, True):
        for isa in _cpu.isas():
            with using_isa(isa):
                found += replace(layer, first=first).cpu_plans(threads)
    return found


@each_layer
def test_one_image_gives_every_core_a_task_that_is_worth_waking_it_for(layer):
    layer = replace(layer, batch=1)
    products = math.prod(layer.y_shape(layer.filters)) * math.prod(layer.shapes[1][:-1])
    tasks = [plan.tasks for plan in plans(layer, CORES)]
    # Winograd's planner leaves a few cores idle where smaller tasks would repeat more transforms.
    assert min(tasks) >= min(CORES * 3 // 4, products // LEAST_TASK), tasks


@each_layer
def test_a_batch_gives_every_core_a_task(layer):
    tasks = [plan.tasks for plan in plans(replace(layer, batch=256), CORES)]
    assert min(tasks) >= CORES, tasks


@each_layer
def test_the_kernel_does_not_depend_on_the_threads(layer):
    one, many = ([plan.kernel for plan in plans(layer, n)] for n in (1, CORES))
    assert one == many


@each_layer
def test_scratch_stops_growing_with_the_batch(layer):
    own, large, vast = (
        max(plan.scratch_bytes for plan in plans(replace(layer, batch=batch), 2))
        for batch in (layer.batch, 1024, 102400)
    )
    assert max(own, large) < 64e6
    # Past this it would be freed after each call, and its pages faulted in again.
    assert max(plan.scratch_bytes for plan in plans(layer, CORES)) < 2**28
    assert math.ceil(vast / SCRATCH_BLOCK) <= math.ceil(large / SCRATCH_BLOCK)
