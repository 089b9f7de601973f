"""The sizes of the networks, which their Flax and PyTorch versions share."""

from typing import NamedTuple

import numpy as np

CLASSES = 1000
PIXEL_CLASSES, NORM_GROUPS = 21, 8  # The U-Net's.
# ConvNeXt starts from 1e-6, which would hide its blocks from the check of the results.
LAYER_SCALE = 0.1
DROPOUT, HEAD_CHANNELS, TIME_FEATURES = 0.1, 64, 128
ASPP_CHANNELS, ASPP_RATES, DETAIL_CHANNELS = 256, (6, 12, 18), 48


class Tier(NamedTuple):
    """Consecutive blocks with the same number of channels."""

    channels: int
    blocks: int
    stride: int
    expansion: int = 1
    window: int = 3

    @property
    def strides(self) -> list[int]:
        """One for each block."""
        return [self.stride] + [1] * (self.blocks - 1)


RESNET_18 = (Tier(64, 2, 1), Tier(128, 2, 2), Tier(256, 2, 2), Tier(512, 2, 2))
MOBILENET_V2 = (
    Tier(16, 1, 1),
    Tier(24, 2, 2, 6),
    Tier(32, 3, 2, 6),
    Tier(64, 4, 2, 6),
    Tier(96, 3, 1, 6),
    Tier(160, 3, 2, 6),
    Tier(320, 1, 1, 6),
)
CONVNEXT_T = (Tier(96, 3, 4, 4), Tier(192, 3, 2, 4), Tier(384, 9, 2, 4), Tier(768, 3, 2, 4))
EFFICIENTNET_B0 = (
    Tier(16, 1, 1),
    Tier(24, 2, 2, 6),
    Tier(40, 2, 2, 6, window=5),
    Tier(80, 3, 2, 6),
    Tier(112, 3, 1, 6, window=5),
    Tier(192, 4, 2, 6, window=5),
    Tier(320, 1, 1, 6),
)
UNET = (Tier(32, 2, 1), Tier(64, 2, 2), Tier(128, 2, 2), Tier(256, 2, 2))
# A ViT's stride is its patch, and a DenseNet's channels are what each block adds.
VIT_TI = (Tier(192, 12, 16, 4),)
DENSENET_121 = (Tier(32, 6, 1, 4), Tier(32, 12, 2, 4), Tier(32, 24, 2, 4), Tier(32, 16, 2, 4))
DIFFUSION_UNET = (Tier(64, 2, 1), Tier(128, 2, 2), Tier(192, 2, 2))
RESNET_50 = (Tier(64, 3, 1, 4), Tier(128, 4, 2, 4), Tier(256, 6, 2, 4), Tier(512, 3, 1, 4))


def time_features(batch: int) -> np.ndarray:
    """A diffusion step for each example, as sines and cosines."""
    angles = np.outer(np.linspace(0, 999, batch), np.geomspace(1, 1e-4, TIME_FEATURES // 2))
    return np.concatenate([np.sin(angles), np.cos(angles)], 1, dtype=np.float32)
