"""Networks with attention, dropout, concatenation and resizing, in ordinary Flax."""

from collections.abc import Sequence
from itertools import count

import jax
import jax.numpy as jnp
from flax import linen as nn

from benchmarks.steps import sizes
from benchmarks.steps.flax_networks import ConvNorm, stem
from benchmarks.steps.sizes import CLASSES, HEAD_CHANNELS, NORM_GROUPS, PIXEL_CLASSES, Tier


def dropout_key(step: jax.Array | int, layer: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(step), layer)


class Dropout(nn.Module):
    """Flax's, with a key that PyTorch's twin can know."""

    layer: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        step = self.variable("batch_stats", "step", jnp.zeros, (), jnp.int32)
        key, step.value = dropout_key(step.value, self.layer), step.value + 1
        return nn.Dropout(sizes.DROPOUT, deterministic=False)(x, rng=key)


def _attention(tokens: jax.Array) -> jax.Array:
    return nn.MultiHeadDotProductAttention(tokens.shape[-1] // HEAD_CHANNELS)(tokens)


def _resized(x: jax.Array, like: jax.Array, method: str) -> jax.Array:
    return jax.image.resize(x, (*like.shape[:-1], x.shape[-1]), method)


def _relu_of_norm(x: jax.Array) -> jax.Array:
    return nn.relu(nn.BatchNorm(use_running_average=False, momentum=0.9)(x))


class Tokens(nn.Module):
    @nn.compact
    def __call__(self, patches: jax.Array) -> jax.Array:
        batch, channels = len(patches), patches.shape[-1]
        first = self.param("first", nn.initializers.zeros, (channels,))
        x = patches.reshape(batch, -1, channels)
        x = jnp.concatenate([jnp.broadcast_to(first, (batch, 1, channels)), x], axis=1)
        return x + self.param("positions", nn.initializers.zeros, x.shape[1:])


class ViT(nn.Module):
    tiers: Sequence[Tier]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        (tier,), layers = self.tiers, count()
        x = nn.Conv(tier.channels, (tier.stride,) * 2, tier.stride, padding="VALID")(x)
        x = Dropout(next(layers))(Tokens()(x))
        for _ in range(tier.blocks):
            x = x + Dropout(next(layers))(_attention(nn.LayerNorm()(x)))
            y = nn.LayerNorm()(x)
            y = nn.gelu(nn.Dense(tier.channels * tier.expansion)(y), approximate=False)
            y = Dropout(next(layers))(y)
            x = x + Dropout(next(layers))(nn.Dense(tier.channels)(y))
        x = nn.LayerNorm()(x[:, 0])
        return nn.Dense(CLASSES)(x)


class DiffusionUNet(nn.Module):
    """All levels but the first have attention."""

    tiers: Sequence[Tier]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        times, layers = sizes.time_features(len(x)).astype(x.dtype), count()

        def conv_of_norm(x: jax.Array, channels: int, drops: bool = False) -> jax.Array:
            x = nn.silu(nn.GroupNorm(NORM_GROUPS)(x))
            return nn.Conv(channels, (3, 3))(Dropout(next(layers))(x) if drops else x)

        def level(x: jax.Array, tier: Tier) -> jax.Array:
            for _ in range(tier.blocks):
                y = conv_of_norm(x, tier.channels)
                y = y + nn.Dense(tier.channels)(times)[:, None, None]
                y = conv_of_norm(y, tier.channels, drops=True)
                x = y + (x if x.shape == y.shape else nn.Conv(tier.channels, (1, 1))(x))
                if tier.stride > 1:
                    tokens = nn.GroupNorm(NORM_GROUPS)(x).reshape(len(x), -1, tier.channels)
                    x = x + _attention(tokens).reshape(x.shape)
            return x

        x, skips = nn.Conv(self.tiers[0].channels, (3, 3))(x), []
        for tier in self.tiers[:-1]:
            skips.append(level(x, tier))
            x = nn.Conv(tier.channels, (3, 3), 2, padding=1)(skips[-1])
        x = level(x, self.tiers[-1])
        for tier in self.tiers[-2::-1]:
            skip = skips.pop()
            x = level(jnp.concatenate([skip, _resized(x, skip, "nearest")], axis=-1), tier)
        return conv_of_norm(x, 3)


class DenseNet(nn.Module):
    tiers: Sequence[Tier]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, channels: int, window: int) -> jax.Array:
            x = _relu_of_norm(x)
            return nn.Conv(channels, (window, window), use_bias=False)(x)

        x = stem(x)
        for tier in self.tiers:
            if tier.stride > 1:
                x = nn.avg_pool(layer(x, x.shape[-1] // 2, 1), (2, 2), (2, 2))
            for _ in range(tier.blocks):
                y = layer(layer(x, tier.channels * tier.expansion, 1), tier.channels, 3)
                x = jnp.concatenate([x, y], axis=-1)
        x = _relu_of_norm(x).mean(axis=(1, 2))
        return nn.Dense(CLASSES)(x)


class DeepLab(nn.Module):
    """DeepLabV3+ on a ResNet with bottlenecks, whose last tier is dilated."""

    tiers: Sequence[Tier]

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x, levels, width = stem(images), [], sizes.ASPP_CHANNELS
        for tier in self.tiers:
            for stride in tier.strides:
                dilation = 1 + (tier is self.tiers[-1])
                y = nn.relu(ConvNorm(tier.channels, 1)(x))
                y = nn.relu(ConvNorm(tier.channels, 3, stride, dilation=dilation)(y))
                y = ConvNorm(tier.channels * tier.expansion, 1)(y)
                x = nn.relu(y + (x if x.shape == y.shape else ConvNorm(y.shape[-1], 1, stride)(x)))
            levels.append(x)
        branches = [ConvNorm(width, 1)(x)]
        branches += [ConvNorm(width, 3, dilation=rate)(x) for rate in sizes.ASPP_RATES]
        whole = nn.Conv(width, (1, 1))(x.mean(axis=(1, 2), keepdims=True))
        branches.append(jnp.broadcast_to(whole, branches[0].shape))
        x = nn.relu(ConvNorm(width, 1)(jnp.concatenate(list(map(nn.relu, branches)), axis=-1)))
        detail = nn.relu(ConvNorm(sizes.DETAIL_CHANNELS, 1)(levels[0]))
        x = jnp.concatenate([_resized(x, detail, "bilinear"), detail], axis=-1)
        for _ in range(2):
            x = nn.relu(ConvNorm(width, 3)(x))
        return _resized(nn.Conv(PIXEL_CLASSES, (1, 1))(x), images, "bilinear")
