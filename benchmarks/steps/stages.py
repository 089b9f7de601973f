"""The sizes of the networks, which their Flax and PyTorch versions share."""

from typing import NamedTuple

CLASSES = 1000
PIXEL_CLASSES, NORM_GROUPS = 21, 8  # The U-Net's.
# ConvNeXt starts from 1e-6, which would hide its blocks from the check of the results.
LAYER_SCALE = 0.1


class Stage(NamedTuple):
    channels: int
    blocks: int
    stride: int
    expansion: int = 1
    window: int = 3

    @property
    def strides(self) -> list[int]:
        """One for each block."""
        return [self.stride] + [1] * (self.blocks - 1)


RESNET_18 = (Stage(64, 2, 1), Stage(128, 2, 2), Stage(256, 2, 2), Stage(512, 2, 2))
MOBILENET_V2 = (
    Stage(16, 1, 1),
    Stage(24, 2, 2, 6),
    Stage(32, 3, 2, 6),
    Stage(64, 4, 2, 6),
    Stage(96, 3, 1, 6),
    Stage(160, 3, 2, 6),
    Stage(320, 1, 1, 6),
)
CONVNEXT_T = (Stage(96, 3, 4, 4), Stage(192, 3, 2, 4), Stage(384, 9, 2, 4), Stage(768, 3, 2, 4))
EFFICIENTNET_B0 = (
    Stage(16, 1, 1),
    Stage(24, 2, 2, 6),
    Stage(40, 2, 2, 6, window=5),
    Stage(80, 3, 2, 6),
    Stage(112, 3, 1, 6, window=5),
    Stage(192, 4, 2, 6, window=5),
    Stage(320, 1, 1, 6),
)
UNET = (Stage(32, 2, 1), Stage(64, 2, 2), Stage(128, 2, 2), Stage(256, 2, 2))
