"""Draws the time of whole training steps as an SVG bar chart, on a scale for each network."""

from collections.abc import Mapping

from benchmarks.chart import BAR, BAR_GAP, FAMILY_GAP, LEFT, TOP, WIDTH, bar, document, legend, text
from benchmarks.contenders import OURS, STOCK, TORCH

COLOURS = {OURS: "#2f7de1", TORCH: "#d9730d", STOCK: "#8b949e"}
LABELS = {OURS: "jg.enable()", TORCH: "PyTorch", STOCK: "stock JAX"}
TITLES = {
    "resnet18": "ResNet-18",
    "mobilenetv2": "MobileNetV2",
    "efficientnet_b0": "EfficientNet-B0",
    "convnext_t": "ConvNeXt-T",
    "unet": "U-Net",
    "diffusion": "Diffusion U-Net",
    "vit": "ViT-Ti",
    "densenet121": "DenseNet-121",
    "deeplab": "DeepLabV3+",
}
LONGEST = WIDTH - LEFT - 130


def draw(steps: Mapping[str, Mapping[str, float]]) -> str:
    """From each network's seconds, by library."""
    parts = list(legend({LABELS[library]: colour for library, colour in COLOURS.items()}))
    top = TOP
    for name, seconds in steps.items():
        libraries = [library for library in COLOURS if library in seconds]
        middle = top + len(libraries) * (BAR + BAR_GAP) / 2 + 4
        parts.append(text(LEFT - 6, middle, TITLES[name], 'text-anchor="end"'))
        for library in libraries:
            length = LONGEST * seconds[library] / max(seconds[own] for own in libraries)
            label = f"{1e3 * seconds[library]:.0f} ms"
            if library != OURS:
                label += f", {seconds[library] / seconds[OURS]:.1f}&#215;"
            parts.append(bar(LEFT, top, length, COLOURS[library]))
            parts.append(text(LEFT + length + 6, top + BAR - 2, label))
            top += BAR + BAR_GAP
        top += FAMILY_GAP
    return document("One training step on a CPU (shorter is better)", top, parts)
