"""MobileNetV2 in ordinary Equinox: channels first, for one example, under `vmap`."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from benchmarks.steps.model import Model
from benchmarks.steps.sizes import CLASSES, Tier


class ConvNorm(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    activates: bool = eqx.field(static=True)

    def __init__(
        self, inputs: int, outputs: int, window: int, stride: int = 1, activates: bool = True
    ) -> None:
        groups, key = inputs if inputs == outputs and window > 1 else 1, jax.random.key(0)
        self.conv = eqx.nn.Conv2d(
            inputs, outputs, window, stride, window // 2, groups=groups, use_bias=False, key=key
        )
        self.norm = eqx.nn.BatchNorm(outputs, "batch", momentum=0.9, mode="batch")
        self.activates = activates

    def __call__(self, x: jax.Array, state: eqx.nn.State) -> tuple[jax.Array, eqx.nn.State]:
        x, state = self.norm(self.conv(x), state)
        return jax.nn.relu6(x) if self.activates else x, state


class MobileNetV2(eqx.Module):
    blocks: list[list[ConvNorm]]
    head: eqx.nn.Linear

    def __init__(self, tiers: Sequence[Tier]) -> None:
        width = 32
        self.blocks = [[ConvNorm(3, width, 3, 2)]]
        for tier in tiers:
            for stride in tier.strides:
                wide = width * tier.expansion
                block = [ConvNorm(width, wide, 1)] if wide > width else []
                block += [
                    ConvNorm(wide, wide, 3, stride),
                    ConvNorm(wide, tier.channels, 1, 1, False),
                ]
                self.blocks.append(block)
                width = tier.channels
        self.blocks.append([ConvNorm(width, 1280, 1)])
        self.head = eqx.nn.Linear(1280, CLASSES, key=jax.random.key(0))

    def __call__(self, x: jax.Array, state: eqx.nn.State) -> tuple[jax.Array, eqx.nn.State]:
        for block in self.blocks:
            y = x
            for layer in block:
                y, state = layer(y, state)
            x = x + y if x.shape == y.shape else y
        return self.head(x.mean(axis=(1, 2))), state


def mobilenet_v2(tiers: Sequence[Tier], weights: Sequence[np.ndarray]) -> Model:
    network, statistics = eqx.nn.make_with_state(MobileNetV2)(tiers)
    params, rest = eqx.partition(network, eqx.is_inexact_array)
    own = [weight.transpose(3, 2, 0, 1) if weight.ndim == 4 else weight.T for weight in weights]

    def apply(params: Any, state: eqx.nn.State, images: jax.Array) -> Any:
        model = eqx.combine(params, rest)
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(images, state)

    def in_flax_form(tree: Any) -> list[np.ndarray]:
        arrays = map(np.array, jax.tree.leaves(tree))
        return [array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T for array in arrays]

    params = jax.tree.unflatten(jax.tree.structure(params), own)
    return Model(params, statistics, apply, in_flax_form, channels_first=True)
