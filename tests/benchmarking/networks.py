"""The benchmark's networks, cut down to a block or two."""

import dataclasses

from benchmarks.steps.sizes import Tier
from benchmarks.steps.training import NETWORKS

# Each has every kind of block of its network.
SHORT_TIERS = {
    "resnet18": [Tier(8, 2, 2)],
    "mobilenetv2": [Tier(8, 1, 1), Tier(8, 1, 1, 2), Tier(4, 1, 2, 2)],
    "efficientnet_b0": [Tier(8, 1, 1), Tier(8, 1, 1, 2, window=5)],
    "convnext_t": [Tier(4, 1, 4, 2), Tier(8, 1, 2, 2)],
    "unet": [Tier(8, 1, 1), Tier(16, 1, 2)],
}
MODERN_TIERS = {
    "diffusion": [Tier(16, 1, 1), Tier(64, 1, 2)],
    "vit": [Tier(64, 1, 8, 2)],
    "densenet121": [Tier(16, 2, 1, 2), Tier(16, 1, 2, 2)],
    "deeplab": [Tier(8, 1, 1, 2), Tier(8, 1, 2, 2)],
}


def shortened(name):
    return dataclasses.replace(NETWORKS[name], tiers=(SHORT_TIERS | MODERN_TIERS)[name])
