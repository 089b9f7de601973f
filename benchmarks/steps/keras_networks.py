"""MobileNetV2 in ordinary Keras, on its JAX backend."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from benchmarks.steps.model import Model
from benchmarks.steps.sizes import CLASSES, Tier


def mobilenet_v2(tiers: Sequence[Tier], weights: Sequence[np.ndarray]) -> Model:
    os.environ["KERAS_BACKEND"] = "jax"  # Read as it is imported.
    import keras
    from keras import layers

    def normalised(x: Any, activates: bool = True) -> Any:
        x = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)
        return layers.ReLU(6.0)(x) if activates else x

    def pointwise(x: Any, channels: int) -> Any:
        return layers.Conv2D(channels, 1, use_bias=False)(x)

    images = keras.Input((None, None, 3))
    x = normalised(layers.Conv2D(32, 3, 2, use_bias=False)(layers.ZeroPadding2D()(images)))
    for tier in tiers:
        for stride in tier.strides:
            y = normalised(pointwise(x, x.shape[-1] * tier.expansion)) if tier.expansion > 1 else x
            y, padding = (y, "same") if stride == 1 else (layers.ZeroPadding2D()(y), "valid")
            y = normalised(layers.DepthwiseConv2D(3, stride, padding, use_bias=False)(y))
            y = normalised(pointwise(y, tier.channels), activates=False)
            x = x + y if stride == 1 and x.shape == y.shape else y
    x = layers.GlobalAveragePooling2D()(normalised(pointwise(x, 1280)))
    network = keras.Model(images, layers.Dense(CLASSES)(x))

    def apply(params: Any, statistics: Any, images: jax.Array) -> Any:
        return network.stateless_call(params, statistics, images, training=True)

    def in_flax_form(arrays: Any) -> list[np.ndarray]:
        return [np.reshape(a, w.shape) for a, w in zip(arrays, weights, strict=True)]

    # Only the depthwise kernels differ, by the place of an axis of size 1.
    params = [w.reshape(v.shape) for w, v in zip(weights, network.trainable_variables, strict=True)]
    return Model(params, [v.value for v in network.non_trainable_variables], apply, in_flax_form)
