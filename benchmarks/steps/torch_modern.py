"""The networks of flax_modern.py in PyTorch, each listing its layers in the order they run."""

from collections.abc import Sequence
from itertools import count

import jax
import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.steps import sizes
from benchmarks.steps.flax_modern import dropout_key
from benchmarks.steps.sizes import CLASSES, HEAD_CHANNELS, NORM_GROUPS, PIXEL_CLASSES, Tier
from benchmarks.steps.torch_networks import (
    LAYER_NORM_EPSILON,
    Residual,
    Skipped,
    conv_norm,
    global_mean,
    layer_norm,
    stem,
)


class Dropout(nn.Module):
    """Its first mask is Flax's, so that the first gradients can be compared."""

    def __init__(self, layer: int) -> None:
        super().__init__()
        self.layer, self.is_first = layer, True

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.is_first:
            return functional.dropout(x, sizes.DROPOUT)
        self.is_first, axis, chance = False, 1 if x.ndim == 4 else -1, 1 - sizes.DROPOUT
        kept = jax.random.bernoulli(dropout_key(0, self.layer), chance, x.movedim(axis, -1).shape)
        return x * torch.from_numpy(np.array(kept)).movedim(-1, axis) / chance


class Attention(nn.Module):
    """Over tokens, or over an image's pixels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(nn.Linear(channels, channels) for _ in range(3))
        self.output = nn.Linear(channels, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.ndim == 4:
            pixels = x.movedim(1, -1)
            return self.forward(pixels.flatten(1, 2)).view(pixels.shape).movedim(-1, 1)
        heads = (own(x).unflatten(2, (-1, HEAD_CHANNELS)).transpose(1, 2) for own in self.inputs)
        return self.output(
            functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        )


class Tokens(nn.Module):
    def __init__(self, tier: Tier) -> None:
        super().__init__()
        self.patch, self.first = tier.stride, nn.Parameter(torch.randn(tier.channels) / 50)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        x = torch.cat([self.first.expand(len(patches), 1, -1), patches.flatten(2).mT], dim=1)
        return x + self.positions.view(x.shape[1:])


def fit_to_images(model: nn.Module, size: int) -> None:
    """Adds the weights whose number depends on the images' size."""
    for tokens in (own for own in model.modules() if isinstance(own, Tokens)):
        weights = ((size // tokens.patch) ** 2 + 1) * len(tokens.first)
        tokens.positions = nn.Parameter(torch.randn(weights) / 50)


class FirstToken(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, 0]


class AddTimes(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        times = torch.from_numpy(sizes.time_features(len(x)))
        return x + super().forward(times)[:, :, None, None]


class Branches(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([own(x).expand(-1, -1, *x.shape[2:]) for own in self], dim=1)


class Resized(nn.Sequential):
    """Its result has its input's size."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.interpolate(super().forward(x), x.shape[2:], mode="bilinear")


def vit(tiers: Sequence[Tier]) -> nn.Module:
    (tier,), dropouts = tiers, map(Dropout, count())
    width, wide = tier.channels, tier.channels * tier.expansion
    layers = [nn.Conv2d(3, width, tier.stride, tier.stride), Tokens(tier), next(dropouts)]
    for _ in range(tier.blocks):
        layers.append(Residual([layer_norm(width), Attention(width), next(dropouts)]))
        widen = [layer_norm(width), nn.Linear(width, wide), nn.GELU(), next(dropouts)]
        layers.append(Residual([*widen, nn.Linear(wide, width), next(dropouts)]))
    return nn.Sequential(*layers, FirstToken(), layer_norm(width), nn.Linear(width, CLASSES))


def diffusion_unet(tiers: Sequence[Tier]) -> nn.Module:
    dropouts = map(Dropout, count())

    def norm(channels: int) -> nn.Module:
        return nn.GroupNorm(NORM_GROUPS, channels, eps=LAYER_NORM_EPSILON)

    def conv_of_norm(inputs: int, outputs: int, *dropout: nn.Module) -> list[nn.Module]:
        return [norm(inputs), nn.SiLU(inplace=True), *dropout, nn.Conv2d(inputs, outputs, 3, 1, 1)]

    def level(width: int, tier: Tier) -> list[nn.Module]:
        layers: list[nn.Module] = []
        for inputs in [width] + [own := tier.channels] * (tier.blocks - 1):
            branch = [*conv_of_norm(inputs, own), AddTimes(sizes.TIME_FEATURES, own)]
            branch += conv_of_norm(own, own, next(dropouts))
            layers.append(Residual(branch, [nn.Conv2d(inputs, own, 1)] * (inputs != own)))
            layers += [Residual([norm(own), Attention(own)])] * (tier.stride > 1)
        return layers

    def down_and_up(width: int, tier: Tier, *deeper: Tier) -> list[nn.Module]:
        down, own = level(width, tier), tier.channels
        if not deeper:
            return down
        inner = [nn.Conv2d(own, own, 3, 2, 1), *down_and_up(own, *deeper)]
        skip = Skipped(*inner, nn.Upsample(scale_factor=2))
        return [*down, skip, *level(own + deeper[0].channels, tier)]

    width = tiers[0].channels
    first = nn.Conv2d(3, width, 3, padding=1)
    return nn.Sequential(first, *down_and_up(width, *tiers), *conv_of_norm(width, 3))


def densenet(tiers: Sequence[Tier]) -> nn.Module:
    def layer(inputs: int, outputs: int, window: int) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, window, padding=window // 2, bias=False)
        return [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), conv]

    width, layers = 64, stem()
    for tier in tiers:
        if tier.stride > 1:
            layers += [*layer(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
        for _ in range(tier.blocks):
            wide = tier.channels * tier.expansion
            layers.append(Skipped(*layer(width, wide, 1), *layer(wide, tier.channels, 3)))
            width += tier.channels
    layers += [nn.BatchNorm2d(width), nn.ReLU(inplace=True), global_mean()]
    return nn.Sequential(*layers, nn.Linear(width, CLASSES))


def deeplab(tiers: Sequence[Tier]) -> nn.Module:
    def relu(*layers: nn.Module) -> nn.Module:
        return nn.Sequential(*layers, nn.ReLU(inplace=True))

    width, levels = 64, []
    for tier in tiers:
        blocks, own, wide = [], tier.channels, tier.channels * tier.expansion
        for stride in tier.strides:
            middle = conv_norm(own, own, 3, stride, dilation=1 + (tier is tiers[-1]))
            branch = [relu(conv_norm(width, own, 1)), relu(middle), conv_norm(own, wide, 1)]
            keeps_shape = stride == 1 and width == wide
            shortcut = [] if keeps_shape else [conv_norm(width, wide, 1, stride)]
            blocks.append(relu(Residual(branch, shortcut)))
            width = wide
        levels.append(nn.Sequential(*blocks))
    own, detail = sizes.ASPP_CHANNELS, sizes.DETAIL_CHANNELS
    branches = [conv_norm(width, own, 1)]
    branches += [conv_norm(width, own, 3, dilation=rate) for rate in sizes.ASPP_RATES]
    branches.append(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, own, 1)))
    pyramid = Branches(map(relu, branches)), relu(conv_norm(len(branches) * own, own, 1))
    fine = relu(conv_norm(tiers[0].channels * tiers[0].expansion, detail, 1))
    decoder = [relu(conv_norm(own + detail, own, 3)), relu(conv_norm(own, own, 3))]
    joined = Branches([Resized(*levels[1:], *pyramid), fine])
    return Resized(*stem(), levels[0], joined, *decoder, nn.Conv2d(own, PIXEL_CLASSES, 1))
