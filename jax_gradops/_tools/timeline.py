"""Divides a compiled program's time among its instructions, from the JAX profiler's trace."""

import tempfile
import warnings
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import jax

from jax_gradops._tools import hlo

_STEP = "jax_gradops.profile"


class Span(NamedTuple):
    name: str
    start: float
    handed_out: float  # When it left its thread, and its remaining tasks to the pool.
    end: float
    encloses: bool = False  # A loop or a branch, whose body has spans of its own.


class Spent(NamedTuple):
    """In one step."""

    seconds: float
    calls: int


def time_instructions(
    step: Callable[[], object], program: str, steps: int
) -> dict[hlo.Instruction, Spent]:
    """Calls `step`, which runs the program with this text and waits for it, `steps` times."""
    known = hlo.parse_instructions(program)
    return typical(time_each_step(step, hlo.module_name(program), known, steps), known)


def time_each_step(
    step: Callable[[], object], module: str, known: Mapping[str, hlo.Instruction], steps: int
) -> list[dict[str, Spent]]:
    enclosing = {name for name, own in known.items() if own.kind == "control flow"}

    def divide(spans: list[Span]) -> dict[str, Spent]:
        calls = Counter(span.name for span in spans)
        shares = share_out([span._replace(encloses=span.name in enclosing) for span in spans])
        return {name: Spent(seconds, calls[name]) for name, seconds in shares.items()}

    return list(map(divide, _trace(step, module, steps)))


def typical(
    steps: Sequence[Mapping[str, Spent]], known: Mapping[str, hlo.Instruction]
) -> dict[hlo.Instruction, Spent]:
    """The `unstalled` time of each instruction."""
    found = {}
    for name in {name: None for step in steps for name in step}:
        seconds, calls = zip(*(step.get(name, Spent(0, 0)) for step in steps), strict=True)
        if own := unstalled(seconds):
            found[known.get(name, hlo.Instruction(name, hlo.OTHER_KIND))] = Spent(own, max(calls))
    return found


def unstalled(times: Iterable[float]) -> float:
    """The lower quartile: stalls only add time, and on a busy machine most steps have some."""
    ordered = sorted(times)
    return ordered[len(ordered) // 4]


def share_out(spans: Sequence[Span]) -> dict[str, float]:
    """XLA runs independent operations at once, so each moment is split evenly among them.

    Those that have handed out their tasks count only while no other holds a thread: their tasks
    may well be waiting for it. A loop counts only while nothing else runs.
    """
    shares: dict[str, float] = defaultdict(float)
    times = sorted({time for span in spans for time in (span.start, span.handed_out, span.end)})
    waiting, running = sorted(spans, key=lambda span: -span.start), []
    for now, then in pairwise(times):
        while waiting and waiting[-1].start <= now:
            running.append(waiting.pop())
        running = [span for span in running if span.end > now]
        inner = [span for span in running if not span.encloses]
        working = [span for span in inner if span.handed_out > now] or inner or running
        for span in working:
            shares[span.name] += (then - now) / len(working)
    return shares


def _trace(step: Callable[[], object], module: str, steps: int) -> list[list[Span]]:
    """The spans of each step."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as directory:
        jax.profiler.start_trace(directory, profiler_options=options)
        try:
            for _ in range(steps):
                with jax.profiler.TraceAnnotation(_STEP):
                    step()
        finally:
            jax.profiler.stop_trace()
        (path,) = Path(directory).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    with warnings.catch_warnings():
        # Newer jaxlibs warn about a type of their own here, and abort if warnings are errors.
        warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
        planes = {
            plane.name: [
                (event, dict(event.stats)) for line in plane.lines for event in line.events
            ]
            for plane in profile.planes
        }
    # Beside an accelerator, the host only launches the work.
    on_devices = [e for name, own in planes.items() if name.startswith("/device:") for e in own]
    events = on_devices or [event for own in planes.values() for event in own]
    ends = {
        stats["_c"]: event.end_ns
        for event, stats in events
        if event.name.startswith("end: ") and "_c" in stats
    }
    starts = sorted(e.start_ns for own in planes.values() for e, _ in own if e.name == _STEP)
    spans: list[list[Span]] = [[] for _ in range(steps)]
    for event, stats in events:
        if "hlo_op" in stats and stats.get("hlo_module", module) == module:
            end = max(event.end_ns, ends.get(stats.get("_p"), 0))
            span = Span(stats["hlo_op"], event.start_ns / 1e9, event.end_ns / 1e9, end / 1e9)
            spans[bisect(starts[1:], event.start_ns)].append(span)
    return spans
