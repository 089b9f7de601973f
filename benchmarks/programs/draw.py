"""Draws programs at random."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from benchmarks.programs.kinds import (
    Program,
    Shape,
    conv,
    laid_out,
    patches,
    reduction,
    signal_filter,
    stencil,
    transposed,
)
from benchmarks.programs.surroundings import SURROUNDINGS, surrounded

DTYPES = ("float32",) * 5 + ("float64",) * 3 + ("bfloat16", "float16")
# Multiply-adds, or cells of windows. Stock JAX's slowest loops take about a second for this many.
MOST_WORK = 100_000_000
MOST_ELEMENTS = 4_000_000


def _between(rng: random.Random, low: int, high: int) -> int:
    """Evenly spread over orders of magnitude, and often a power of two."""
    power = rng.uniform(math.log2(low), math.log2(high))
    return max(low, min(high, round(2 ** (round(power) if rng.random() < 0.4 else power))))


def _size(rng: random.Random, rank: int) -> Shape:
    side = _between(rng, *[(64, 500_000), (16, 1024), (8, 96)][rank - 1])
    return tuple(side if rng.random() < 0.8 else _between(rng, 8, 2 * side) for _ in range(rank))


def _flip(rng: random.Random) -> bool:
    return rng.random() < 0.5


def _padding(rng: random.Random) -> str:
    return rng.choice(["SAME", "VALID"])


def _reduction(rng: random.Random) -> str:
    return rng.choice(["max", "max", "min", "sum", "average", "average"])


def _draw_stencil(rng: random.Random) -> Program:
    size, fields = _size(rng, rng.choice([1, 2, 2, 2, 3])), rng.choice([1, 1, 1, 2, 3])
    taps, steps = rng.choice([3, 3, 3, 5, 7]), rng.choice([10, 20, 50])
    return stencil(_flip(rng), size, fields, taps, _flip(rng), steps)


def _draw_few_channels(rng: random.Random) -> Program:
    size, channels = _size(rng, rng.choice([1, 2, 2, 2, 3])), rng.randint(1, 4)
    groups = rng.choice([1, 1, channels])
    filters = rng.randint(1, 4) if groups == 1 else channels * rng.choice([1, 1, 2])
    window = (rng.choice([1, 2, 3, 3, 3, 5, 7]),) * len(size)
    if len(size) == 2 and rng.random() < 0.2:  # One half of a separable blur.
        window = rng.choice([(1, rng.randint(3, 15)), (rng.randint(3, 15), 1)])
    x = (rng.choice([1, 1, 1, 2, 4, 16]), size, channels)
    stride = rng.choice([1, 1, 1, 2])
    return conv("filter", _flip(rng), x, window, filters, _padding(rng), stride, groups)


def _draw_long_filter(rng: random.Random) -> Program:
    (length,), mode = _size(rng, 1), rng.choice(["valid", "same", "full"])
    taps = _between(rng, 4, min(length, 4096))
    if _flip(rng):
        return signal_filter((length,), (taps,), mode)
    x, filters = (rng.choice([1, 1, 4, 32]), (length,), rng.choice([1, 1, 2])), rng.randint(1, 4)
    stride = rng.choice([1, 1, 2, 4, max(1, taps // 2)])
    return conv("long filter", _flip(rng), x, (taps,), filters, _padding(rng), stride)


def _draw_image_filter(rng: random.Random) -> Program:
    size = _size(rng, 2)
    taps = _between(rng, 3, min(31, *size))
    return signal_filter(size, (taps, taps), rng.choice(["valid", "same", "full"]))


def _draw_template(rng: random.Random) -> Program:
    taps = _between(rng, 8, 128)
    x = (1, (taps + _between(rng, 1, 128) - 1,) * 2, rng.choice([1, 3]))
    return conv("template", _flip(rng), x, (taps, taps), rng.choice([1, 1, 2, 4]), "VALID")


def _draw_patches(rng: random.Random) -> Program:
    taps, side = rng.choice([2, 3, 3, 4, 5, 8, 16]), _between(rng, 16, 256)
    x = (rng.choice([1, 2, 8]), (side, side), rng.choice([1, 3, 3, 8]))
    return patches(_flip(rng), x, taps, rng.choice([1, taps, taps]))


def _draw_tiny_map(rng: random.Random) -> Program:
    side, batch = rng.choice([1, 2, 4, 4, 7, 8]), rng.choice([1, 1, 2, 8, 64])
    channels, filters = _between(rng, 32, 512), _between(rng, 32, 512)
    if rng.random() < 0.25:
        x = (batch, side, side, channels)
        return transposed(x, rng.choice([2, 3, 4]), filters, rng.choice([1, 2]), _padding(rng))
    window = (rng.choice([1, 3, 3]),) * 2
    return conv("tiny map", _flip(rng), (batch, (side, side), channels), window, filters, "SAME")


def _draw_moving_window(rng: random.Random) -> Program:
    """Along one axis of a signal or a table."""
    shape = (
        _size(rng, 1) if rng.random() < 0.3 else (_between(rng, 2, 200_000), _between(rng, 2, 4096))
    )
    axis = rng.randrange(len(shape))
    taps = _between(rng, 2, min(256, shape[axis]))
    window = tuple(taps if place == axis else 1 for place in range(len(shape)))
    strides = window if rng.random() < 0.4 else (1,) * len(shape)
    return reduction(_reduction(rng), shape, window, strides, _padding(rng))


def _draw_image_window(rng: random.Random) -> Program:
    size, first = _size(rng, rng.choice([2, 2, 2, 3])), _flip(rng)
    if rng.random() < 0.15:
        window, strides, padding = size, size, "VALID"
    else:
        taps = rng.choice([2, 2, 3, 3, 4, 5, 7, 8, 11, 17])
        window, padding = (taps,) * len(size), _padding(rng)
        strides = (rng.choice([1, 1, 2, taps, taps]),) * len(size)
    shape = laid_out(first, rng.choice([1, 1, 2, 4, 16]), size, rng.choice([1, 1, 2, 3, 3, 4]))
    window, strides = (laid_out(first, 1, steps, 1) for steps in (window, strides))
    return reduction(_reduction(rng), shape, window, strides, padding)


def _draw_surrounded(kind: str, rng: random.Random) -> Program:
    name = rng.choice([name for name, own in SURROUNDINGS.items() if own.kind == kind])
    side, channels = _between(rng, 8, 512), rng.choice([1, 2, 3, 8, 16, 24, 32, 64, 128])
    shape = (_between(rng, 1, 32), side, side if _flip(rng) else _between(rng, 8, 512), channels)
    return surrounded(name, shape, _between(rng, 4, 256), is_beside=rng.random() < 0.3)


KINDS: dict[str, tuple[Callable[[random.Random], Program], int]] = {
    "stencil": (_draw_stencil, 3),
    "few-channels": (_draw_few_channels, 4),
    "long-filter": (_draw_long_filter, 2),
    "image-filter": (_draw_image_filter, 1),
    "template": (_draw_template, 1),
    "patches": (_draw_patches, 1),
    "tiny-map": (_draw_tiny_map, 2),
    "moving-window": (_draw_moving_window, 3),
    "image-window": (_draw_image_window, 3),
    **{own.kind: (partial(_draw_surrounded, own.kind), 2) for own in SURROUNDINGS.values()},
}


def _is_affordable(program: Program) -> bool:
    return 0 < program.work <= MOST_WORK and max(map(math.prod, program.shapes)) <= MOST_ELEMENTS


def draw_programs(seed: int, kinds: Sequence[str] = ()) -> Iterator[Program]:
    """Without end. A seed always gives the same ones."""
    rng = random.Random(seed)
    drawers, weights = zip(*(KINDS[kind] for kind in kinds or KINDS), strict=True)
    while True:
        (draw,) = rng.choices(drawers, weights)
        program = next(filter(_is_affordable, iter(partial(draw, rng), None)))
        program = replace(program, dtype=rng.choice(DTYPES))
        yield program.differentiated() if _flip(rng) else program
