"""The networks of flax_networks.py in PyTorch, each listing its layers in the order they run."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from benchmarks.steps.sizes import CLASSES, LAYER_SCALE, NORM_GROUPS, PIXEL_CLASSES, Tier

LAYER_NORM_EPSILON = 1e-6  # Flax's default, and ConvNeXt's.


class Residual(nn.Module):
    def __init__(self, branch: Sequence[nn.Module], shortcut: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x) + self.shortcut(x)


class Gated(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x)


class Skipped(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, super().forward(x)], dim=1)


class AlongChannels(nn.Sequential):
    """Layers that act on the last axis."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class LayerScale(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels,), LAYER_SCALE))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.weight


def stem() -> list[nn.Module]:
    return [conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, padding=1)]


def resnet(tiers: Sequence[Tier]) -> nn.Module:
    width, layers = 64, stem()
    for tier in tiers:
        for stride in tier.strides:
            branch = [
                conv_norm(width, tier.channels, 3, stride),
                nn.ReLU(inplace=True),
                conv_norm(tier.channels, tier.channels, 3),
            ]
            keeps_shape = stride == 1 and width == tier.channels
            shortcut = [] if keeps_shape else [conv_norm(width, tier.channels, 1, stride)]
            layers += [Residual(branch, shortcut), nn.ReLU(inplace=True)]
            width = tier.channels
    return nn.Sequential(*layers, global_mean(), nn.Linear(width, CLASSES))


def _squeeze_excite(channels: int, squeezed: int) -> nn.Module:
    squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(channels, squeezed, 1), nn.SiLU(inplace=True)
    return Gated(*squeeze, nn.Conv2d(squeezed, channels, 1), nn.Sigmoid())


def _inverted_residuals(tiers: Sequence[Tier], activation: type, is_gated: bool) -> nn.Module:
    width = 32
    layers = [conv_norm(3, width, 3, 2), activation(inplace=True)]
    for tier in tiers:
        for stride in tier.strides:
            wide = width * tier.expansion
            branch = [
                *([conv_norm(width, wide, 1), activation(inplace=True)] if wide > width else []),
                conv_norm(wide, wide, tier.window, stride, groups=wide),
                activation(inplace=True),
                *([_squeeze_excite(wide, width // 4)] if is_gated else []),
                conv_norm(wide, tier.channels, 1),
            ]
            layers += [Residual(branch)] if stride == 1 and width == tier.channels else branch
            width = tier.channels
    layers += [conv_norm(width, 1280, 1), activation(inplace=True)]
    return nn.Sequential(*layers, global_mean(), nn.Linear(1280, CLASSES))


mobilenet_v2 = partial(_inverted_residuals, activation=nn.ReLU6, is_gated=False)
efficientnet = partial(_inverted_residuals, activation=nn.SiLU, is_gated=True)


def unet(tiers: Sequence[Tier]) -> nn.Module:
    def level(width: int, tier: Tier) -> list[nn.Module]:
        layers = []
        for inputs in [width] + [tier.channels] * (tier.blocks - 1):
            norm = nn.GroupNorm(NORM_GROUPS, tier.channels, eps=LAYER_NORM_EPSILON)
            layers += [nn.Conv2d(inputs, tier.channels, 3, padding=1), norm, nn.SiLU(inplace=True)]
        return layers

    def down_and_up(width: int, tier: Tier, *deeper: Tier) -> list[nn.Module]:
        down = level(width, tier)
        if not deeper:
            return down
        inner = down_and_up(tier.channels, *deeper)
        skip = Skipped(nn.MaxPool2d(2), *inner, nn.Upsample(scale_factor=2))
        return [*down, skip, *level(tier.channels + deeper[0].channels, tier)]

    return nn.Sequential(*down_and_up(3, *tiers), nn.Conv2d(tiers[0].channels, PIXEL_CLASSES, 1))


def convnext(tiers: Sequence[Tier]) -> nn.Module:
    width, layers = 3, []
    for index, tier in enumerate(tiers):
        shrink = nn.Conv2d(width, tier.channels, tier.stride, tier.stride)
        norm = AlongChannels(layer_norm(width if index else tier.channels))
        layers += [norm, shrink] if index else [shrink, norm]
        width = tier.channels
        for _ in range(tier.blocks):
            mix = AlongChannels(
                layer_norm(width),
                nn.Linear(width, width * tier.expansion),
                nn.GELU(),
                nn.Linear(width * tier.expansion, width),
                LayerScale(width),
            )
            layers.append(Residual([nn.Conv2d(width, width, 7, padding=3, groups=width), mix]))
    return nn.Sequential(*layers, global_mean(), layer_norm(width), nn.Linear(width, CLASSES))


def conv_norm(
    inputs: int, outputs: int, window: int, stride: int = 1, groups: int = 1, dilation: int = 1
) -> nn.Module:
    padding = window // 2 * dilation
    conv = nn.Conv2d(inputs, outputs, window, stride, padding, dilation, groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def layer_norm(channels: int) -> nn.Module:
    return nn.LayerNorm(channels, eps=LAYER_NORM_EPSILON)


def global_mean() -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
