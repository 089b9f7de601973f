"""The sizes of the networks, which their Flax and PyTorch versions share."""

from typing import NamedTuple

CLASSES = 1000
PIXEL_CLASSES, NORM_GROUPS = 21, 8  # The U-Net's.
# ConvNeXt starts from 1e-6, which would hide its blocks from the check of the results.
LAYER_SCALE = 0.1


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
