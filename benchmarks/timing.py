"""Times contenders that share the same cores, on a machine that may be noisy.

They take turns for several rounds, so that a slow spell hits them all. A turn is a pause, a
warm-up and a short burst of calls. A contender's time is the median, over the rounds, of the
fastest call in each burst.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from benchmarks.contenders import PEERS, STOCK, Contender

ROUNDS = 5
# OpenMP's and XLA's threads spin after a call, and would take cores from the next contender.
PAUSE_SECONDS = 0.03
BURST_SECONDS = 0.03
# Brief turns, for many small layers, take this part of the pause and of the burst.
BRIEF_SHARE = 1 / 3
# In longer calls, cold caches and sleeping threads no longer show.
NO_WARM_UP_SECONDS = 0.1
# A peer this slow is timed once: stock JAX by its first call, PyTorch by its second, as its first
# can spend this long on one-off set-up.
TIME_ONCE_SECONDS = 1.0
# A library's contender leaves the race once it trails its best by this factor after two rounds.
OUTPACED_FACTOR = 1.5

Result = TypeVar("Result")


def timed(call: Callable[[], Result]) -> tuple[Result, float]:
    """What it returns, and the seconds that it takes."""
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def take_turn(call: Callable[[], object], warm_up: bool = False, share: float = 1) -> float:
    """The seconds of the fastest call in the burst."""
    time.sleep(share * PAUSE_SECONDS)
    if warm_up:
        call()
    burst: list[float] = []
    while sum(burst) < share * BURST_SECONDS:
        burst.append(timed(call)[1])
    return min(burst)


def in_rounds(turns: Sequence[Callable[[], float]], rounds: int = ROUNDS) -> list[list[float]]:
    """The seconds that each turn reports in each round. Every other round runs backwards."""
    seconds: list[list[float]] = [[] for _ in turns]
    for done in range(rounds):
        for turn, own in list(zip(turns, seconds, strict=True))[:: -1 if done % 2 else 1]:
            own.append(turn())
    return seconds


def time_alternately(
    first_call_seconds: Mapping[Contender, float], rounds: int = ROUNDS, brief: bool = False
) -> dict[Contender, float]:
    """Seconds per call. Where stock JAX is very slow, its first call is the measurement."""
    turns: dict[Contender, list[float]] = {
        contender: []
        for contender, seconds in first_call_seconds.items()
        if contender.library != STOCK or seconds < TIME_ONCE_SECONDS
    }
    for _ in range(rounds):
        for contender, seconds in turns.items():
            timed_once = contender.library in PEERS and min(seconds, default=0) >= TIME_ONCE_SECONDS
            if not timed_once and not _is_outpaced(contender, turns):
                warm_up = min([first_call_seconds[contender], *seconds]) < NO_WARM_UP_SECONDS
                seconds.append(take_turn(contender.call, warm_up, BRIEF_SHARE if brief else 1))
    medians = {contender: statistics.median(seconds) for contender, seconds in turns.items()}
    return {**first_call_seconds, **medians}


def _is_outpaced(contender: Contender, turns: Mapping[Contender, list[float]]) -> bool:
    if len(turns[contender]) < 2:
        return False
    best = min(min(turns[other]) for other in turns if other.competes_with(contender))
    return min(turns[contender]) > OUTPACED_FACTOR * best
