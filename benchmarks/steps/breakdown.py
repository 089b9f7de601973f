"""Divides a compiled step's time among its operations, from the JAX profiler's trace."""

import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import jax

OUR_PREFIX = "gradops_"
# An operation, fused or not, is of the first kind that has one of its opcodes.
KINDS_BY_OPCODES = {
    "XLA convolutions": {"convolution"},
    "XLA matrix products": {"dot"},
    "XLA reductions": {"reduce", "reduce-window"},
    "XLA element-wise": {"add", "subtract", "multiply", "divide", "maximum", "compare", "select"},
}
OTHER_KIND = "XLA copies and the rest"

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*?^}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (.+?) ([a-z-]+)\((.*)")


class Operation(NamedTuple):
    name: str
    kind: str  # One of the above, or the name of our handler.
    result: str


class Span(NamedTuple):
    name: str
    start: float
    handed_out: float  # When it left its thread, and its remaining tasks to the pool.
    end: float


def seconds_by_operation(
    step: Callable[[], object], program: str, calls: int
) -> dict[Operation, float]:
    operations = parse_operations(program)
    shares = share_out(list(_trace(step, calls)))
    return {operations[name]: seconds / calls for name, seconds in shares.items()}


def share_out(spans: Sequence[Span]) -> dict[str, float]:
    """XLA runs independent operations at once, so each moment is split evenly among them.

    Those that have handed out their tasks count only while no other holds a thread: their tasks
    may well be waiting for it.
    """
    shares: dict[str, float] = defaultdict(float)
    times = sorted({time for span in spans for time in (span.start, span.handed_out, span.end)})
    waiting, running = sorted(spans, key=lambda span: -span.start), []
    for now, then in pairwise(times):
        while waiting and waiting[-1].start <= now:
            running.append(waiting.pop())
        running = [span for span in running if span.end > now]
        working = [span for span in running if span.handed_out > now] or running
        for span in working:
            shares[span.name] += (then - now) / len(working)
    return shares


def parse_operations(program: str) -> dict[str, Operation]:
    bodies = {match[1]: _INSTRUCTION.findall(match[0]) for match in _COMPUTATION.finditer(program)}

    def kind_of(opcode: str, rest: str) -> str:
        if target := re.search(rf'custom_call_target="({OUR_PREFIX}\w+?)_v\d+"', rest):
            return target[1]
        fused = re.search(r"calls=%([^\s,]+)", rest)
        opcodes = {inner[2] for inner in bodies[fused[1]]} if fused else {opcode}
        return next((kind for kind, own in KINDS_BY_OPCODES.items() if own & opcodes), OTHER_KIND)

    return {
        name: Operation(name, kind_of(opcode, rest), re.sub(r"{.*?}", "", result))
        for body in bodies.values()
        for name, result, opcode, rest in body
    }


def _trace(step: Callable[[], object], calls: int) -> Iterator[Span]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            for _ in range(calls):
                step()
        (path,) = Path(directory).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    lines = (line for plane in profile.planes for line in plane.lines)
    with warnings.catch_warnings():
        # Newer jaxlibs warn about a type of their own here, and abort if warnings are errors.
        warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
        events = [(event, dict(event.stats)) for line in lines for event in line.events]
    ends = {stats["_c"]: event.end_ns for event, stats in events if event.name.startswith("end: ")}
    for event, stats in events:
        if "hlo_op" in stats:
            end = max(event.end_ns, ends.get(stats.get("_p"), 0))
            yield Span(stats["hlo_op"], event.start_ns / 1e9, event.end_ns / 1e9, end / 1e9)
