"""Shows which pixels of a photograph decide the answer of a pretrained ResNet-18.

The network is written with plain `lax`, and runs under `jg.enabled()`. The first run downloads
47 MB of weights from Hugging Face.
"""

import argparse
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import lax
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_image

import jax_gradops as jg

MODEL = "timm/resnet18.a1_in1k"
SIZE = 224
# One gradient is mostly speckle, so those of several noisy copies are averaged (SmoothGrad).
COPIES, NOISE = 8, 0.6
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
# Of the gradients' norm. Rounding flips a few ReLUs, and each changes a patch of a gradient.
TOLERANCE = 1e-2

Weights = Mapping[str, jax.Array]


def resnet18(weights: Weights, image: jax.Array) -> jax.Array:
    """The logits of one (3, height, width) image, from weights as PyTorch stores them."""

    def conv_norm(x: jax.Array, conv: str, norm: str, stride: int = 1) -> jax.Array:
        w = weights[f"{conv}.weight"]
        x = lax.conv_general_dilated(x, w, (stride, stride), [(w.shape[-1] // 2,) * 2] * 2)
        scale, bias, mean, variance = (
            weights[f"{norm}.{name}"][:, None, None]
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        return (x - mean) * (scale * lax.rsqrt(variance + 1e-5)) + bias

    x = jax.nn.relu(conv_norm(image[None], "conv1", "bn1", stride=2))
    padding = [(0, 0), (0, 0), (1, 1), (1, 1)]
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = jax.nn.relu(conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride=2 if shrinks else 1))
        y = conv_norm(y, f"{block}.conv2", f"{block}.bn2")
        if shrinks:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride=2)
        x = jax.nn.relu(x + y)
    return weights["fc.weight"] @ x.mean(axis=(0, 2, 3)) + weights["fc.bias"]


@jax.jit
def gradients_of_score(weights: Weights, images: jax.Array, label: jax.Array) -> jax.Array:
    return jax.vmap(jax.grad(lambda image: resnet18(weights, image)[label]))(images)


def timed_gradients(
    weights: Weights, images: jax.Array, label: jax.Array
) -> tuple[np.ndarray, float]:
    """`gradients_of_score`, and the milliseconds of its second call. The first compiles."""
    gradients_of_score(weights, images, label).block_until_ready()
    start = time.perf_counter()
    gradients = np.asarray(gradients_of_score(weights, images, label))
    return gradients, 1e3 * (time.perf_counter() - start)


def draw(photo: Image.Image, gradients: np.ndarray) -> Image.Image:
    """The photograph, its saliency, and the photograph dimmed where that is low."""
    saliency = np.square(gradients).mean(axis=(0, 1))[..., None]
    saliency = np.asarray(jg.avg_pool(saliency, (7, 7), stride=1, padding="SAME"))
    low, high = np.percentile(saliency, [1, 99.5])
    saliency = np.clip((saliency - low) / (high - low), 0, 1)
    heat = 255 * np.clip(3 * saliency - [0, 1, 2], 0, 1)  # Black, red, yellow, white.
    pixels = np.asarray(photo)
    return Image.fromarray(np.hstack([pixels, heat, pixels * saliency]).astype(np.uint8))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("photo", nargs="?", type=Path, help="an image file (default: one of scikit-learn's)")
    add("--output", type=Path, default="saliency.png", help="(default: %(default)s)")
    add("--weights", type=Path, help=f"a copy of model.safetensors from {MODEL}")
    options = parser.parse_args(argv)

    try:
        photo = (
            Image.open(options.photo)
            if options.photo
            else Image.fromarray(load_sample_image("china.jpg"))
        )
        weights = load_file(options.weights or hf_hub_download(MODEL, "model.safetensors"))
    except OSError as error:
        parser.error(str(error))
    photo = ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (SIZE, SIZE))
    image = ((np.asarray(photo) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1).astype(np.float32)
    noise = NOISE * np.random.default_rng(0).standard_normal((COPIES, *image.shape), np.float32)
    weights, copies = jax.device_put((weights, image + noise))

    with jg.enabled():
        probabilities = jax.nn.softmax(jax.jit(resnet18)(weights, image))
        label = probabilities.argmax()
        gradients, our_ms = timed_gradients(weights, copies, label)
    expected, stock_ms = timed_gradients(weights, copies, label)

    difference = np.linalg.norm(gradients - expected) / np.linalg.norm(expected)
    print(f"ImageNet class {label}, with probability {probabilities[label]:.2f}")
    print(f"{COPIES} gradients: {our_ms:.0f} ms; stock JAX: {stock_ms:.0f} ms")
    print(f"They differ by {difference:.1e} of their norm")
    if not difference <= TOLERANCE:
        sys.exit(f"The difference should be at most {TOLERANCE:g}.")
    draw(photo, gradients).save(options.output)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
