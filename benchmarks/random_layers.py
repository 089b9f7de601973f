"""Seeded layers of the shapes that layers.csv lacks, each a few milliseconds of work."""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from benchmarks.layers import Layer
from benchmarks.limits import Limits

# Sizes follow from a fixed machine, so that a seed means the same layers everywhere.
NOMINAL_LIMITS = Limits(cores=2, flops_per_second=200e9, bytes_per_second=25e9)
FORWARD_SECONDS = (0.3e-3, 1e-3)  # At those limits.
CHANNELS = (6, 8, 12, 16, 17, 24, 32, 40, 58, 64, 72, 96, 116, 128, 184, 256, 384, 728)
BATCHES = (1, 1, 2, 3, 8, 32)
LEAST_OUTPUTS, MOST_OUTPUTS = 4, {1: 50_000, 2: 400, 3: 48}  # Along an axis, by rank.

Fields = dict[str, Any]


def random_layers(count: int, seed: int) -> list[Layer]:
    """The kinds take turns. A larger `count` only adds to the list."""
    rng = random.Random(seed)
    return [_draw(rng, f"sweep{seed}_{index}", KINDS[index % len(KINDS)]) for index in range(count)]


def _dense3x3(rng: random.Random) -> Fields:
    return _dense(rng) | {"family": "dense3x3", "rank": 2, "window": 3, "stride": 1, "dilation": 1}


def _dense(rng: random.Random) -> Fields:
    rank = rng.choice((1, 1, 2, 2, 2, 3))
    window = rng.choice((2, 3) if rank == 3 else (1, 2, 3, 4, 5, 5, 7, 13))
    stride = rng.choice((1, 1, 1, 2, 2, 3, 5))
    return {
        "family": "dense",
        "rank": rank,
        "in_channels": rng.choice(CHANNELS),
        "out_channels": rng.choice(CHANNELS),
        "window": window,
        "stride": min(stride, max(window, 2)),
        "dilation": rng.choice((1, 1, 1, 2, 4)) if stride == 1 and window > 1 else 1,
    }


def _pointwise(rng: random.Random) -> Fields:
    return _dense(rng) | {"window": 1, "stride": rng.choice((1, 1, 1, 2)), "dilation": 1}


def _few_channels(rng: random.Random) -> Fields:
    side = rng.choice(("in_channels", "in_channels", "out_channels"))
    return _dense(rng) | {side: rng.choice((1, 2, 3, 4))}


def _grouped(rng: random.Random) -> Fields:
    groups, width = rng.choice((2, 3, 4, 8, 13, 32)), rng.choice((2, 4, 6, 8, 16, 24, 29, 60))
    window = rng.choice((1, 3, 3, 5))
    return {
        "family": "grouped",
        "rank": rng.choice((1, 2, 2, 2)),
        "in_channels": groups * width,
        "out_channels": groups * width * rng.choice((1, 1, 2)),
        "groups": groups,
        "window": window,
        "stride": rng.choice((1, 1, 2)) if window > 1 else 1,
    }


def _depthwise(rng: random.Random) -> Fields:
    rank, channels = rng.choice((1, 2, 2, 2, 2, 3)), rng.choice(CHANNELS)
    window = 3 if rank == 3 else rng.choice((3, 3, 3, 4, 5, 5, 7, 13))
    stride = rng.choice([n for n in (1, 1, 1, 2, 2, 5) if n <= window])
    return {
        "family": "depthwise",
        "rank": rank,
        "in_channels": channels,
        "out_channels": channels * rng.choice((1, 1, 1, 2)),
        "groups": channels,
        "window": window,
        "stride": stride,
        "dilation": rng.choice((1, 1, 2, 3)) if stride == 1 else 1,
    }


def _pool(rng: random.Random) -> Fields:
    rank, channels = rng.choice((1, 2, 2, 2, 3)), rng.choice((1, 3, *CHANNELS))
    window = rng.choice((2, 3) if rank == 3 else (2, 2, 3, 3, 5, 13))
    return {
        "family": "pool",
        "op": rng.choice(("max_pool", "avg_pool")),
        "rank": rank,
        "in_channels": channels,
        "out_channels": channels,
        "window": window,
        "stride": rng.choice((1, 2, min(window, 5))),
    }


KINDS = (
    *(_dense3x3, _dense, _depthwise, _pool, _grouped),
    *(_pointwise, _dense, _depthwise, _pool, _few_channels, _depthwise),
)


def _draw(rng: random.Random, name: str, kind: Callable[[random.Random], Fields]) -> Layer:
    """Draws all but the size, which then sets the work. Starts again if no sensible size does."""
    while True:
        fields: Fields = {"op": "conv", "batch": rng.choice(BATCHES)} | kind(rng)
        layer = Layer(name, size=(1,) * fields.pop("rank"), **fields)
        layer = replace(layer, padding=rng.choice((0, 1, 1)) * (layer.span - 1) // 2)
        pixels = rng.uniform(*FORWARD_SECONDS) / _seconds_per_output_pixel(layer) / layer.batch
        outputs = pixels ** (1 / layer.rank)
        if LEAST_OUTPUTS <= outputs <= MOST_OUTPUTS[layer.rank]:
            margin = layer.span - 1 - 2 * layer.padding
            sides = (outputs * layer.stride * rng.uniform(0.8, 1.2) for _ in range(layer.rank))
            return replace(layer, size=tuple(math.ceil(side) + margin for side in sides))


def _seconds_per_output_pixel(layer: Layer) -> float:
    summed_channels = layer.in_channels // layer.groups if layer.op == "conv" else 1
    flops = 2 * layer.taps * summed_channels * layer.out_channels
    elements = layer.in_channels * layer.stride**layer.rank + layer.out_channels
    return NOMINAL_LIMITS.seconds(flops, 4 * elements)
