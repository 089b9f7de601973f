"""Measures where a function's time goes."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax

from jax_gradops._tools import scopes, tables
from jax_gradops._tools.hlo import Instruction
from jax_gradops._tools.stopwatch import Stopwatch
from jax_gradops._tools.timeline import Spent, time_instructions
from jax_gradops._tools.work import work_of

_WARM_UPS = 2
# A short step is repeated for about this long, untraced and then traced.
_SECONDS, _FEWEST_STEPS, _MOST_STEPS = 0.5, 3, 20
_OUR_ROWS, _XLA_ROWS = 20, 10
_NUMBERS = ("ms", "share", "calls", "rate")
# Memory sets the speed of a depthwise layer, and of most with few channels.
_BOUND_BY_MEMORY = ("depthwise", "depthwise_stencil", "along_width")


@dataclass(frozen=True)
class Timing:
    """The time of one pass of one layer, or of one of XLA's operations, in a step.

    Attributes:
        layer: From JAX's name stack, such as "Net/Block_0/Conv_1"; empty outside any scope.
        direction: "backward", "recomputed" by `jax.checkpoint`, or else "forward"; empty for what
            XLA adds itself, such as copies.
        operation: Ours as `explain` names it. For XLA's, the `lax` primitive that it came from, or
            one of those that were fused.
        route: "native" or "xla".
        kernel: The native kernel. For XLA's operations their kind, such as "reductions".
        dtype: The type of its largest array.
        shape: The shape of that array, on one device.
        calls: How often it runs in a step: in a loop, on many devices, or in layers that have the
            same name and shapes.
        ms: Milliseconds for all those calls. Operations that overlap divide the time among them.
        share: That as a fraction of the step.
        gflops: GFLOP/s of our convolutions, counted as the direct method's; otherwise None.
        gbytes: GB/s of our kernels, counting each operand and result once; None for XLA's.
    """

    layer: str
    direction: str
    operation: str
    route: str
    kernel: str | None
    dtype: str
    shape: tuple[int, ...]
    calls: int = 0
    ms: float = 0.0
    share: float = 0.0
    gflops: float | None = None
    gbytes: float | None = None


class Profile(tuple[Timing, ...]):
    """A tuple of `Timing`s, slowest first, which prints as a report.

    Attributes:
        ms: The median time of a step, without the profiler.
        traced_ms: The mean time under the profiler, of which the rows are shares.
        page_faults: The median count in a step, for the whole process.
    """

    ms: float
    traced_ms: float
    page_faults: int

    def table(self) -> str:
        """The report with every row."""
        return self._report(None, None)

    def __repr__(self) -> str:
        return self._report(_OUR_ROWS, _XLA_ROWS)

    def _report(self, our_rows: int | None, xla_rows: int | None) -> str:
        ours, theirs = ([row for row in self if row.route == r] for r in ("native", "xla"))
        parts = [
            f"{self.ms:.2f} ms a step; {self.traced_ms:.2f} ms under the profiler, divided below.",
            self._totals(),
            _section("Our kernels", "kernel", ours, our_rows)
            or "None of our kernels ran. For lax's convolutions and pools, see enable and explain.",
            _section("XLA's operations", "kind", theirs, xla_rows),
            f"{self.page_faults} page faults a step.",
        ]
        return "\n\n".join(filter(None, parts))

    def _totals(self) -> str:
        totals: dict[str, float] = defaultdict(float)
        for row in self:
            totals[row.operation if row.route == "native" else f"XLA: {row.kernel}"] += row.ms
        parts = sorted(totals.items(), key=lambda part: -part[1])
        parts.append(("between operations", max(0, self.traced_ms - sum(totals.values()))))
        rows = [(name, f"{ms:.2f}", f"{ms / self.traced_ms:.1%}") for name, ms in parts]
        return tables.table(("all layers", "ms", "share"), rows, _NUMBERS)


def _section(title: str, detail: str, rows: list[Timing], most: int | None) -> str:
    if not rows:
        return ""
    header = ("ms", "share", "layer", "pass", "operation", detail, "array", "calls", "rate")
    lines = [f"{title}:", tables.table(header, map(_cells, rows[:most]), _NUMBERS)]
    if rest := rows[len(rows) if most is None else most :]:
        ms = sum(row.ms for row in rest)
        lines.append(f"... and {len(rest)} more, with {ms:.2f} ms; print .table() for all.")
    return "\n".join(lines)


def _cells(row: Timing) -> tuple[str, ...]:
    rate = "" if row.gbytes is None else f"{row.gbytes:.1f} GB/s"
    if row.gflops is not None and row.kernel not in _BOUND_BY_MEMORY:
        rate = f"{row.gflops:.1f} GFLOP/s"
    return (
        *(f"{row.ms:.2f}", f"{row.share:.1%}", row.layer, row.direction, row.operation),
        *(row.kernel or "", f"{row.dtype} {tables.shape_text(row.shape)}"),
        *("" if row.calls == 1 else str(row.calls), rate),
    )


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Compiles `fn`, warms it up and times it, by layer and pass, on the default backend.

    `fn` runs at least eight times, always on the same arguments. A function from `jax.jit` runs as
    it is, and gets copies if it donates any. Another is jitted here: arrays among its arguments
    are traced, and everything else is passed as it is. It uses `jax.profiler`, so it cannot run
    inside another trace.

    >>> import jax, jax.numpy as jnp, jax_gradops as jg
    >>> def loss(w, x):
    ...     with jax.named_scope("stem"):
    ...         return (jg.depthwise_conv(x, w) ** 2).sum()
    >>> report = jg.profile(jax.grad(loss), jnp.ones((3, 3, 32, 1)), jnp.ones((2, 16, 16, 32)))
    >>> sorted((row.layer, row.operation) for row in report if row.route == "native")
    [('stem', 'conv_forward'), ('stem', 'conv_weight_grad')]

    Raises:
        TypeError: If an argument is a tracer or a `jax.ShapeDtypeStruct`.
    """
    step = Stopwatch(fn, args, kwargs)
    for _ in range(_WARM_UPS):
        step()
    steps = min(max(int(_SECONDS / step.laps[-1].seconds), _FEWEST_STEPS), _MOST_STEPS)
    for _ in range(steps):
        step()
    spent = time_instructions(step, step.program, steps)
    untraced, traced = step.laps[_WARM_UPS:-steps], step.laps[-steps:]
    seconds = statistics.mean(lap.seconds for lap in traced)
    report = Profile(sorted(_rows(spent, seconds), key=lambda row: -row.ms))
    report.ms = 1e3 * statistics.median(lap.seconds for lap in untraced)
    report.traced_ms = 1e3 * seconds
    report.page_faults = statistics.median_low(lap.page_faults for lap in untraced)
    return report


def _rows(spent: Mapping[Instruction, Spent], step_seconds: float) -> Iterator[Timing]:
    platform = jax.export.default_export_platform()
    groups = defaultdict(list)
    for instruction, (seconds, calls) in spent.items():
        work = work_of(instruction, platform) if instruction.target else None
        row = _untimed(instruction)
        if work:
            row = replace(row, operation=instruction.kind, route="native", kernel=work.kernel)
        flops, size = (calls * (work.flops or 0), calls * work.bytes) if work else (0, 0)
        # Nameless layers of different shapes stay apart.
        weights = instruction.operands[:2] + instruction.results if work and work.flops else ()
        groups[row, weights].append((seconds, calls, flops, size))
    for (row, _), members in groups.items():
        seconds, calls, flops, size = map(sum, zip(*members, strict=True))
        yield replace(
            row,
            calls=max(1, round(calls)),
            ms=1e3 * seconds,
            share=seconds / step_seconds,
            gflops=flops / seconds / 1e9 if flops else None,
            gbytes=size / seconds / 1e9 if size else None,
        )


def _untimed(instruction: Instruction) -> Timing:
    """As one of XLA's operations."""
    arrays = (*instruction.results, *instruction.operands)
    shape, dtype = max(arrays, key=lambda array: math.prod(array.shape), default=((), ""))
    return Timing(
        layer=scopes.layer_of(instruction.stack),
        direction=scopes.direction_of(instruction.stack) if instruction.primitive else "",
        operation=instruction.primitive or instruction.name.partition(".")[0],
        route="xla",
        kernel=instruction.kind,
        dtype=dtype,
        shape=shape,
    )
