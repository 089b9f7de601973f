"""Which calls get our CUDA kernels by default: the kinds that have won on hardware.

`cuda_times.csv` is the output of the GPU benchmark, which checks each result before it times it.
`make gpu-defaults` brings in a new run.
"""

import csv
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import jax

from jax_gradops._core.options import WindowOptions
from jax_gradops._core.spec import Call

TIMES = Path(__file__).with_name("cuda_times.csv")
# A smaller lead is within the noise.
_LEAST_GAIN = 1.02
_BUILT_FOR_SPEED = ("depthwise_stencil", "depthwise_line", "pool_stencil")

Row = dict[str, str]

# For the benchmark of whole steps and for tests: all that is built for speed counts as a winner.
trying_stencils = jax.make_user_context(default_value=False)


def kind_of(call: Call, kernel: str) -> str:
    """Such as "conv_forward/depthwise_stencil/3x3s2/bfloat16"."""
    parts = [call.spec.name, kernel, _window(call), call.operands[0].dtype.name]
    if getattr(call.options, "channels_first", False):
        parts.append("channels_first")
    return "/".join(parts)


def _window(call: Call) -> str:
    if not isinstance(call.options, WindowOptions):
        return "any"
    window = call.options.window
    text = "x".join(map(str, window.shape))
    for letter, steps in (("s", window.stride), ("d", window.dilation)):
        if set(steps) != {1}:
            text += letter + "x".join(map(str, steps[:1] if len(set(steps)) == 1 else steps))
    return text


def read_times(path: Path = TIMES) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def verdicts(rows: Iterable[Row]) -> dict[str, bool]:
    """For each kind that was timed, whether it won every row that it is a part of.

    It must beat stock JAX, and if it joins several passes, also our kernels for each of those.
    """
    won: dict[str, bool] = {}
    for row in rows:
        others = min(float(row[name]) for name in ("stock_us", "apart_us") if row[name])
        for kind in row["kinds"].split():
            won[kind] = won.get(kind, True) and _LEAST_GAIN * float(row["ours_us"]) <= others
    return won


@cache
def _measured() -> dict[str, bool]:
    return verdicts(read_times())


def reason_to_decline(call: Call, kernel: str) -> str | None:
    if trying_stencils.value and kernel in _BUILT_FOR_SPEED:
        return None
    won = _measured().get(kind_of(call, kernel))
    if won is None:
        return f"our {kernel} kernel has not been timed on a GPU for this window, type and layout"
    return None if won else f"our {kernel} kernel was no faster on a GPU"
