"""The passes that each kind of layer has."""

from collections.abc import Callable, Sequence

from benchmarks.adaptive_cases import adaptive_cases
from benchmarks.case import Case
from benchmarks.conv_cases import conv_cases
from benchmarks.layers import Layer
from benchmarks.pad_cases import pad_cases
from benchmarks.patch_cases import col2im_cases, im2col_cases
from benchmarks.pool_cases import pool_cases
from benchmarks.separable_cases import separable_cases

# The `op` column of layers.csv -> the passes of such a layer.
CASES_BY_OP: dict[str, Callable[[Layer], list[Case]]] = {
    "conv": conv_cases,
    "conv_transpose": conv_cases,
    "separable_conv": separable_cases,
    "max_pool": pool_cases,
    "avg_pool": pool_cases,
    "adaptive_max_pool": adaptive_cases,
    "adaptive_avg_pool": adaptive_cases,
    "im2col": im2col_cases,
    "col2im": col2im_cases,
    "pad": pad_cases,
}
USUAL_PASSES = ("forward", "backward", "dx+dw", "forward+backward")
GRADIENT_PASSES = ("dx+dw", "forward+backward")
SPLIT_PASSES = ("dx", "dw")


def cases_of(layer: Layer, passes: Sequence[str]) -> list[Case]:
    return [case for case in CASES_BY_OP[layer.op](layer) if case.pass_name in passes]
