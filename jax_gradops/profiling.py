"""Measures where a function's time goes."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax

from jax_gradops._backend.ffi import PREFIX
from jax_gradops._tools import categories, hlo, scopes, tables
from jax_gradops._tools.stopwatch import Stopwatch
from jax_gradops._tools.timeline import Spent, time_each_step, typical, unstalled
from jax_gradops._tools.work import work_of

_WARM_UPS = 2
# A short step is repeated for about this long, untraced and then traced.
_SECONDS, _FEWEST_STEPS, _MOST_STEPS = 1.0, 5, 20
# How far the rows may be from adding up to the step.
_MOST_DISTORTION = 0.2
_OUR_ROWS, _XLA_ROWS = 20, 10
_NUMBERS = ("ms", "share", "ms in XLA", "rate")
_PASSES = {"forward": "fwd", "backward": "bwd", "recomputed": "redo", "update": "opt", "": ""}
_CONVOLUTIONS = {"conv_forward": "y", "conv_input_grad": "dx", "conv_weight_grad": "dw"}
# Memory sets the speed of a depthwise layer, and of most with few channels.
_BOUND_BY_MEMORY = ("depthwise", "depthwise_rows", "depthwise_stencil", "along_width", "chain")
_UNRELIABLE = (
    "UNRELIABLE: the operations add up to {:.0%} of the step, so their shares may mislead. Either "
    "the machine is busy, or they are so short that calling and tracing them dominates."
)


@dataclass(frozen=True)
class Timing:
    """The time of one pass of one layer, or of one of XLA's operations, in a step.

    Attributes:
        layer: From JAX's name stack, such as "Net/Block_0/Conv_1"; empty outside any scope.
        direction: "backward", "recomputed" by `jax.checkpoint`, the optimiser's "update", or else
            "forward"; empty for communication, and for what XLA leaves nameless.
        operation: Ours as `explain` names it. For XLA's, the `lax` primitive that it came from, or
            one of those that were fused; or "random_bits"; or XLA's word, such as "copy".
        route: "native" or "xla".
        kernel: The native kernel. For XLA's operations their kind, such as "reductions".
        dtype: The type of its largest array.
        shape: The shape of that array, on one device.
        calls: How often it runs in a step: in a loop, on many devices, or in layers that have the
            same name and shapes.
        ms: Milliseconds for all those calls. Operations that overlap divide the time among them.
        share: That as a fraction of the step.
        gflops: GFLOP/s of our convolutions and chains, counted as the direct method's; or None.
        gbytes: GB/s of our kernels, counting each operand and result once; None for XLA's.
        category: The total that it counts in, such as "dense layers" or "optimiser".
        links: What a "chain" holds: the operation and the kernel of each link.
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
    category: str = ""
    links: tuple[tuple[str, str], ...] = ()


class Profile(tuple[Timing, ...]):
    """A tuple of `Timing`s, slowest first, which prints as a report.

    Attributes:
        ms: The median time of a step, without the profiler.
        traced_ms: The sum of the rows and of the time between operations, each the lower quartile
            under the profiler. The rows are shares of it.
        page_faults: The median count in a step, for the whole process.
    """

    ms: float
    traced_ms: float
    page_faults: int

    @property
    def reliable(self) -> bool:
        """Whether the rows add up to `ms`, within 20%. If not, their shares may mislead."""
        return abs(self._covered - 1) <= _MOST_DISTORTION

    @property
    def _covered(self) -> float:
        return sum(row.ms for row in self) / self.ms

    def table(self) -> str:
        """The report with every row, and with whole names however wide."""
        return self._report(None, None)

    def __repr__(self) -> str:
        return self._report(_OUR_ROWS, _XLA_ROWS)

    def _report(self, our_rows: int | None, xla_rows: int | None) -> str:
        ours, theirs = ([row for row in self if row.route == r] for r in ("native", "xla"))
        parts = [
            f"{self.ms:.2f} ms a step; {self.traced_ms:.2f} ms under the profiler, divided below.",
            "" if self.reliable else tables.paragraph(_UNRELIABLE.format(self._covered)),
            self._totals(),
            _section("Our kernels", ours, our_rows)
            or "None of our kernels ran. For lax's convolutions and pools, see enable and explain.",
            _section("XLA's operations", theirs, xla_rows),
            f"{self.page_faults} page faults a step.",
        ]
        return "\n\n".join(filter(None, parts))

    def _totals(self) -> str:
        totals: dict[str, float] = defaultdict(float)
        in_xla: dict[str, float] = defaultdict(float)
        for row in self:
            totals[row.category] += row.ms
            in_xla[row.category] += row.ms * (row.route == "xla")
        parts = sorted(totals.items(), key=lambda part: -part[1])
        parts.append(("between operations", max(0, self.traced_ms - sum(totals.values()))))
        rows = [
            (name, f"{ms:.2f}", f"{ms / self.traced_ms:.1%}", f"{xla:.2f}" if xla else "")
            for name, ms in parts
            for xla in [in_xla[name]]
        ]
        return tables.table(("all layers", "ms", "share", "ms in XLA"), rows, _NUMBERS)


def _section(title: str, rows: list[Timing], most: int | None) -> str:
    if not rows:
        return ""
    header = ("ms", "share", "layer", "pass", "operation", "category", "array", "rate")
    layout = tables.table if most is None else tables.narrow_table
    titles, *texts = layout(header, list(map(_cells, rows[:most])), _NUMBERS).split("\n")
    lines = [f"{title}:", titles]
    for row, text in zip(rows, texts, strict=False):
        lines.append(text)
        if row.links:
            links = ", ".join(_operation(*link) for link in row.links)
            lines.append(tables.paragraph(f"holds {links}", titles.index("share") + 7))
    if rest := rows[len(texts) :]:
        ms = sum(row.ms for row in rest)
        lines.append(f"... and {len(rest)} more, with {ms:.2f} ms; print .table() for all.")
    return "\n".join(lines)


def _cells(row: Timing) -> tuple[str, ...]:
    rate = "" if row.gbytes is None else f"{row.gbytes:.1f} GB/s"
    if row.gflops is not None and row.kernel not in _BOUND_BY_MEMORY:
        rate = f"{row.gflops:.0f} GFLOP/s"
    operation = _operation(row.operation, row.kernel) + f" ({row.calls})" * (row.calls > 1)
    dtype = "" if row.dtype == "float32" else row.dtype.replace("float", "f")
    array = f"{dtype} {tables.shape_text(row.shape)}".strip()
    layer, direction = row.layer.replace("\n", " "), _PASSES[row.direction]
    category = row.category.partition(" ")[0] if row.route == "xla" else ""
    return f"{row.ms:.2f}", f"{row.share:.1%}", layer, direction, operation, category, array, rate


def _operation(name: str, kernel: str | None) -> str:
    return f"{kernel or 'conv'} {_CONVOLUTIONS[name]}" if name in _CONVOLUTIONS else name


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Compiles `fn`, warms it up and times it, by layer and pass, on the default backend.

    `fn` runs 12 to 42 times, always on the same arguments. A function from `jax.jit` runs as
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
    fastest = min(lap.seconds for lap in step.laps)
    steps = min(max(int(_SECONDS / fastest), _FEWEST_STEPS), _MOST_STEPS)
    known = hlo.parse_instructions(step.program)
    for _ in range(steps):
        step()
    each = time_each_step(step, hlo.module_name(step.program), known, steps)
    untraced, traced = step.laps[_WARM_UPS:-steps], step.laps[-steps:]
    between = unstalled(
        max(lap.seconds - sum(own.seconds for own in spent.values()), 0)
        for lap, spent in zip(traced, each, strict=True)
    )
    spent = typical(each, known)
    seconds = between + sum(own.seconds for own in spent.values())
    rows = _rows(spent, known, seconds)
    report = Profile(sorted(rows, key=lambda row: -row.ms))
    report.ms = 1e3 * statistics.median(lap.seconds for lap in untraced)
    report.traced_ms = 1e3 * seconds
    report.page_faults = statistics.median_low(lap.page_faults for lap in untraced)
    return report


def _rows(
    spent: Mapping[hlo.Instruction, Spent],
    known: Mapping[str, hlo.Instruction],
    step_seconds: float,
) -> Iterator[Timing]:
    platform = jax.export.default_export_platform()
    category_of, groups = categories.categorise(known), defaultdict(list)
    for instruction, (seconds, calls) in spent.items():
        work = work_of(instruction, platform) if instruction.target else None
        category = category_of.get(instruction.name, categories.OTHER)
        row = _untimed(instruction, category, known.get(instruction.caller))
        if work:
            operation = row.operation if category == categories.RANDOM else instruction.kind
            row = replace(row, operation=operation, route="native")
            row = replace(row, kernel=work.kernel, links=work.links)
        flops, size = (calls * (work.flops or 0), calls * work.bytes) if work else (0, 0)
        # Nameless layers of different shapes stay apart.
        weights = instruction.operands[:2] + instruction.results if work and work.flops else ()
        groups[row, weights].append((seconds, calls, flops, size))
    for (row, _), members in groups.items():
        seconds, calls, flops, size = map(sum, zip(*members, strict=True))
        yield replace(
            row,
            calls=calls,
            ms=1e3 * seconds,
            share=seconds / step_seconds,
            gflops=flops / seconds / 1e9 if flops else None,
            gbytes=size / seconds / 1e9 if size else None,
        )


def _untimed(instruction: hlo.Instruction, category: str, caller: hlo.Instruction | None) -> Timing:
    """As one of XLA's operations."""
    arrays = (*instruction.results, *instruction.operands)
    shape, dtype = max(arrays, key=lambda array: math.prod(array.shape), default=((), ""))
    stack, operation = instruction.stack, instruction.primitive
    if category == categories.RANDOM:
        stack = caller.stack if caller and scopes.is_random(caller.stack) else stack
        stack, operation = scopes.before_random(stack), "random_bits"
    # What XLA adds has no name, or that of an argument or an operation nearby.
    elif category in (categories.COPIES, categories.COMMUNICATION):
        operation = categories.main_opcode(instruction)
    elif not (stack and operation) or operation.startswith(PREFIX):
        operation = re.sub(r"^wrapped_|_fusion.*|\..*", "", instruction.name)
    direction = scopes.direction_of(stack) if stack and category != categories.COMMUNICATION else ""
    return Timing(
        layer=scopes.layer_of(stack),
        direction="update" if category == categories.OPTIMISER else direction,
        operation=operation,
        route="xla",
        kernel=instruction.kind,
        dtype=dtype,
        shape=shape,
        category=category,
    )
