"""Plays a step's recorded calls out on many cores, as `xla_ffi/cpu/runtime/parallel_for.cc` would.

All times are in nanoseconds.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_gradops._backend.native import cpu

# To hand a job to a thread that is awake, or to learn that the last task has ended: each is a few
# cache lines that move between cores. To claim a task is one.
HAND_OVER, CLAIM = 500, 100


class Loop(NamedTuple):
    workers: int
    before: float
    tasks: Sequence[float]


class Call(NamedTuple):
    """See `RecordedCall` in `xla_ffi/cpu/runtime/recording.h`."""

    target: str
    kernel: str
    shapes: Sequence[Sequence[int]]
    bytes: int
    scratch_bytes: int
    before: float
    loops: Sequence[Loop]
    after: float

    @property
    def serial(self) -> float:
        return self.after + sum(loop.before for loop in self.loops)

    @property
    def work(self) -> float:
        return self.serial + sum(sum(loop.tasks) for loop in self.loops)


def recorded(step: Callable[[], object], threads: int) -> list[Call]:
    """Our calls in it, as planned for so many threads and run on one."""
    cpu.start_recording(threads)
    try:
        step()
    finally:
        calls = [Call(*own) for own in cpu.stop_recording()[0]]
    return [call._replace(loops=[Loop(*own) for own in call.loops]) for call in calls]


class Waking(NamedTuple):
    cost: float  # for the thread that wakes another
    delay: float  # until that one starts


class Crew:
    """The workers, of which those that have just finished are still awake."""

    def __init__(self, threads: int, waking: Waking) -> None:
        self.waking, self.now, self.wakes = waking, 0.0, 0
        self._awake_until: list[float] = []
        self._spin, self._stay = cpu.waits(threads)

    def play(self, call: Call) -> float:
        """Returns the call's time."""
        start = self.now = self.now + call.before
        for loop in call.loops:
            self.now += loop.before
            self._play_loop(loop)
        self.now += call.after
        return self.now - start

    def _bring_in(self, now: float) -> tuple[float, float]:
        """When the thread that does so can go on, and when the new one starts."""
        self._awake_until = sorted(time for time in self._awake_until if time >= now)
        if self._awake_until:
            self._awake_until.pop(0)
            return now + CLAIM, now + HAND_OVER
        self.wakes += 1
        return now + self.waking.cost, now + self.waking.delay

    def _play_loop(self, loop: Loop) -> None:
        count, tasks = loop.workers, list(loop.tasks)
        edges = [share * len(tasks) // count for share in range(count + 1)]
        shares = [tasks[edges[i] : edges[i + 1]][::-1] for i in range(count)]
        # When a worker next wants a task, its number, and how many others it may yet bring in.
        waiting, started, end, idle = [(self.now, 0, 1)], 1, self.now, []
        while waiting:
            now, worker, recruits = heapq.heappop(waiting)
            if not (share := next(filter(None, shares[worker:] + shares[:worker]), None)):
                idle += [now] * (worker > 0)
                continue
            task = share.pop()
            for _ in range(min(recruits, count - started) if any(shares) else 0):
                now, start = self._bring_in(now)
                heapq.heappush(waiting, (start, started, 2))
                started += 1
            end = max(end, now := now + CLAIM + task)
            heapq.heappush(waiting, (now, worker, 0))
        self._awake_until += (min(max(time, end), time + self._spin) + self._stay for time in idle)
        self.now = end + HAND_OVER


def within_bandwidth(call: Call, time: float, gigabytes_a_second: float) -> float:
    """As if each of its arrays moved once between memory and the cores."""
    return max(time, call.bytes / gigabytes_a_second)


def fastest(recordings: Sequence[Sequence[Call]]) -> list[Call]:
    """Each time is the least of several steps', since noise only ever adds to one."""

    def of_loops(*loops: Loop) -> Loop:
        tasks = [min(own) for own in zip(*(loop.tasks for loop in loops), strict=True)]
        return Loop(loops[0].workers, min(loop.before for loop in loops), tasks)

    def of_calls(*calls: Call) -> Call:
        before, after = min(call.before for call in calls), min(call.after for call in calls)
        loops = [of_loops(*own) for own in zip(*(call.loops for call in calls), strict=True)]
        return calls[0]._replace(before=before, loops=loops, after=after)

    return [of_calls(*own) for own in zip(*recordings, strict=True)]


def largest_shape(call: Call) -> Sequence[int]:
    return max(call.shapes, key=math.prod)
