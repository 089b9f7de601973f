"""Programs on which a simpler rule would choose the wrong route."""

from dataclasses import replace

from benchmarks.programs.kinds import conv, patches, reduction, signal_filter, stencil, transposed
from benchmarks.programs.surroundings import surrounded

_STENCIL = replace(stencil(False, (128, 128), 1, 3, wrap=True, steps=50), dtype="float64")
_ONES = (1, 1, 1, 1)

LISTED = [
    _STENCIL,
    _STENCIL.differentiated(),
    conv("template", False, (1, (130, 130), 3), (128, 128), 1, "VALID"),
    patches(True, (2, (224, 224), 3), 16, 16),
    reduction("max", (200_000, 8), (1, 2), (1, 2), "VALID"),
    conv("filter", False, (1, (512, 512), 4), (1, 1), 4, "SAME"),
    reduction("average", (1, 512, 512, 3), (1, 512, 512, 1), _ONES, "VALID"),
    signal_filter((100_000,), (1000,), "valid"),
    conv("tiny map", True, (1, (4, 4), 512), (3, 3), 512, "SAME").differentiated(),
    reduction("max", (1, 256, 256, 1), (1, 7, 7, 1), _ONES, "SAME").differentiated(),
    reduction("average", (4, 256, 256, 1), (1, 11, 11, 1), _ONES, "SAME").differentiated(),
    transposed((64, 1, 1, 100), 4, 256, 1, "VALID").differentiated(),
    surrounded("nearest", (32, 32, 32, 64), 1),
    surrounded("mean distance", (8, 16, 16, 32), 1),
    surrounded("attention", (16, 64, 64, 32), 1),
    surrounded("attention", (16, 32, 32, 32), 1),
    surrounded("Laplacian", (8, 512, 512, 1), 1, is_beside=True),
    surrounded("histogram", (8, 16, 16, 32), 256),
    surrounded("Sinkhorn", (4, 16, 16, 32), 3),
    surrounded("classes", (8, 256, 256, 2), 3).differentiated(),
]
