"""Image classifiers and a U-Net in ordinary Flax. Nothing here knows of jax_gradops."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn

from benchmarks.steps.sizes import CLASSES, LAYER_SCALE, NORM_GROUPS, PIXEL_CLASSES, Tier


class ConvNorm(nn.Module):
    channels: int
    window: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Conv(
            self.channels,
            (self.window, self.window),
            self.stride,
            padding=self.window // 2 * self.dilation,
            kernel_dilation=self.dilation,
            feature_group_count=self.groups,
            use_bias=False,
        )(x)
        return nn.BatchNorm(use_running_average=False, momentum=0.9)(x)


def stem(images: jax.Array) -> jax.Array:
    x = nn.relu(ConvNorm(64, 7, stride=2)(images))
    return nn.max_pool(x, (3, 3), (2, 2), padding=[(1, 1), (1, 1)])


class ResNet(nn.Module):
    tiers: Sequence[Tier]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = stem(x)
        for tier in self.tiers:
            for stride in tier.strides:
                y = nn.relu(ConvNorm(tier.channels, 3, stride)(x))
                y = ConvNorm(tier.channels, 3)(y)
                if x.shape != y.shape:
                    x = ConvNorm(tier.channels, 1, stride)(x)
                x = nn.relu(x + y)
        return nn.Dense(CLASSES)(x.mean(axis=(1, 2)))


class SqueezeExcite(nn.Module):
    squeezed: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        gate = nn.silu(nn.Conv(self.squeezed, (1, 1))(x.mean(axis=(1, 2), keepdims=True)))
        return x * nn.sigmoid(nn.Conv(x.shape[-1], (1, 1))(gate))


def _inverted_residuals(
    x: jax.Array, tiers: Sequence[Tier], activate: Callable[..., jax.Array], is_gated: bool
) -> jax.Array:
    x = activate(ConvNorm(32, 3, stride=2)(x))
    for tier in tiers:
        for stride in tier.strides:
            wide = x.shape[-1] * tier.expansion
            y = activate(ConvNorm(wide, 1)(x)) if tier.expansion > 1 else x
            y = activate(ConvNorm(wide, tier.window, stride, groups=wide)(y))
            y = SqueezeExcite(x.shape[-1] // 4)(y) if is_gated else y
            y = ConvNorm(tier.channels, 1)(y)
            x = x + y if x.shape == y.shape else y
    x = activate(ConvNorm(1280, 1)(x))
    return nn.Dense(CLASSES)(x.mean(axis=(1, 2)))


class MobileNetV2(nn.Module):
    tiers: Sequence[Tier]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return _inverted_residuals(x, self.tiers, nn.relu6, is_gated=False)


class EfficientNet(nn.Module):
    tiers: Sequence[Tier]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return _inverted_residuals(x, self.tiers, nn.silu, is_gated=True)


class LayerScale(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.param("scale", nn.initializers.constant(LAYER_SCALE), x.shape[-1:])


class ConvNeXt(nn.Module):
    tiers: Sequence[Tier]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index, tier in enumerate(self.tiers):
            channels = tier.channels
            shrink = nn.Conv(channels, (tier.stride, tier.stride), tier.stride, padding="VALID")
            x = shrink(nn.LayerNorm()(x)) if index else nn.LayerNorm()(shrink(x))
            for _ in range(tier.blocks):
                y = nn.Conv(channels, (7, 7), feature_group_count=channels)(x)
                y = nn.Dense(channels * tier.expansion)(nn.LayerNorm()(y))
                y = nn.Dense(channels)(nn.gelu(y, approximate=False))
                x = x + LayerScale()(y)
        return nn.Dense(CLASSES)(nn.LayerNorm()(x.mean(axis=(1, 2))))


class UNet(nn.Module):
    tiers: Sequence[Tier]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def level(x: jax.Array, tier: Tier) -> jax.Array:
            for _ in range(tier.blocks):
                x = nn.Conv(tier.channels, (3, 3))(x)
                x = nn.silu(nn.GroupNorm(NORM_GROUPS)(x))
            return x

        skips = []
        for tier in self.tiers[:-1]:
            skips.append(level(x, tier))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = level(x, self.tiers[-1])
        for tier in self.tiers[-2::-1]:
            doubled = x.repeat(2, axis=1).repeat(2, axis=2)
            x = level(jnp.concatenate([skips.pop(), doubled], axis=-1), tier)
        return nn.Conv(PIXEL_CLASSES, (1, 1))(x)
