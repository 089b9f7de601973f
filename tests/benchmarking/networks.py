"""The benchmark's networks, cut down to a block or two."""

import dataclasses

from benchmarks.steps.stages import Stage
from benchmarks.steps.training import NETWORKS

# Each has every kind of block of its network.
SHORT_STAGES = {
    "resnet18": [Stage(8, 2, 2)],
    "mobilenetv2": [Stage(8, 1, 1), Stage(8, 1, 1, 2), Stage(4, 1, 2, 2)],
    "efficientnet_b0": [Stage(8, 1, 1), Stage(8, 1, 1, 2, window=5)],
    "convnext_t": [Stage(4, 1, 4, 2), Stage(8, 1, 2, 2)],
    "unet": [Stage(8, 1, 1), Stage(16, 1, 2)],
}


def shortened(name):
    return dataclasses.replace(NETWORKS[name], stages=SHORT_STAGES[name])
