"""Tells whether a function is the same under `enable()` as in stock JAX, and how much faster."""

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_gradops._backend.ffi import PREFIX
from jax_gradops._core.switches import Switches, switches, taking_over
from jax_gradops._tools import noise, tables
from jax_gradops._tools.stopwatch import Stopwatch
from jax_gradops.switch import enabled

# Both sides run for the noise floor, and a short step then repeats for about this long.
_FLOOR_RUNS, _SECONDS, _MOST_REPEATS = 3, 1.0, 16
# A long sum or Winograd's method errs by tens of units in the last place, and so can tip a ReLU
# that one unit does not. Before a result counts as different, the arguments move that far too.
_ROUGH_UNITS, _ROUGH_RUNS = 64, 8
# A result may differ by these multiples of its floor, and of what the rougher moves do.
_FLOORS, _ROUGH_FLOORS = 4, 2
# And in any case by this many epsilons of itself, or of its change if it updates an argument; and
# by a few of itself, which is all for a half type.
_EPSILONS, _LEAST_EPSILONS = 256, 2
_ROWS = 8

# A new value misses all of jit's caches, so that a function that has run shows its time to compile.
_comparison = jax.make_user_context(default_value=None)
_Results = dict[tuple[int, str], np.ndarray]


@dataclass(frozen=True)
class Difference:
    """How one result under `enable()` differs from stock JAX's.

    Attributes:
        path: Its place in the tree, such as "result[0]['Conv_0']['kernel']".
        difference: The norm of the difference over the larger of the two norms; for integers and
            bools, the share of the elements that differ. It is inf if NaN or inf are elsewhere.
        floor: How far stock JAX's own result moves, by the same measure, when the float arguments
            move by one unit in the last place.
        allowed: The difference that rounding is known to explain.
    """

    path: str
    difference: float
    floor: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.difference <= self.allowed


class Cost(NamedTuple):
    """A step's median time, the time to trace and compile it, and XLA's temporary memory."""

    ms: float
    compile_seconds: float
    temporary_bytes: int


class Comparison(tuple[Difference, ...]):
    """A tuple of `Difference`s, worst first, which prints as a report.

    Attributes:
        stock: The `ms`, `compile_seconds` and `temporary_bytes` of stock JAX.
        enabled: Those under `enable()`.
        remedies: If it does not agree, the options with which it does, such as "fuse=False".
    """

    stock: Cost
    enabled: Cost
    remedies: tuple[str, ...]
    _notes: list[str]

    @property
    def agrees(self) -> bool:
        """Whether every result does."""
        return all(row.agrees for row in self)

    def table(self) -> str:
        """The report with every result, and with whole paths however wide."""
        return self._report(None)

    def __repr__(self) -> str:
        return self._report(_ROWS)

    def _report(self, most: int | None) -> str:
        wrong = sum(not row.agrees for row in self)
        verdict = f"{wrong} of {len(self)} results DIFFER" if wrong else "The results agree"
        ratio = self.stock.ms / self.enabled.ms
        sides = {"stock JAX": self.stock, "enable()": self.enabled}
        titles = ("ms a step", "s to compile", "MB of temporaries")
        costs = [
            (name, f"{ms:.2f}", f"{seconds:.1f}", f"{size / 1e6:.1f}")
            for name, (ms, seconds, size) in sides.items()
        ]
        header = ("result", "difference", "noise floor", "allowed", "verdict")
        layout = tables.table if most is None else tables.narrow_table
        results = layout(header, list(map(_cells, self[:most])), header[1:4])
        if rest := len(self) - len(self[:most]):
            results += f"\n... and {rest} more; print .table() for all."
        parts = [
            f"{verdict}. Under enable() it runs {ratio:.2f} times as fast.",
            tables.table(("", *titles), costs, titles),
            results,
            *map(tables.paragraph, self._notes),
        ]
        return "\n\n".join(parts)


def _cells(row: Difference) -> tuple[str, ...]:
    difference = "NaN or inf" if math.isinf(row.difference) else f"{row.difference:.1e}"
    return (
        row.path,
        difference,
        f"{row.floor:.1e}",
        f"{row.allowed:.1e}",
        "" if row.agrees else "DIFFERS",
    )


def compare(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `fn` in stock JAX and under `enable()`, and compares the results, times and memory.

    It does so whether or not `enable()` is on, with the options in force. `fn` and its arguments
    are as for `profile`, and stay valid. Each result is judged against its noise floor: how far
    stock JAX's own moves when the float arguments move by one unit in the last place.

    >>> import jax, jax.numpy as jnp, jax_gradops as jg
    >>> def loss(w, x):
    ...     return jnp.tanh(jax.lax.conv(x, w, (1, 1), "SAME")).sum()
    >>> w, x = jnp.ones((16, 16, 3, 3)) / 100, jnp.ones((4, 16, 16, 16)) / 3
    >>> jg.compare(jax.grad(loss), w, x).agrees
    True

    Raises:
        TypeError: If `fn` is compiled already, or an argument is a tracer or a `ShapeDtypeStruct`.
        ValueError: If `fn` neither returns nor updates an array.
    """
    if isinstance(fn, jax.stages.Compiled):
        raise TypeError("compare compiles fn twice, so pass the jitted function itself")
    options = switches.value
    with enabled(**options._asdict()), _comparison(object()):
        stock, ours = (_Side(fn, args, kwargs, options, is_on) for is_on in (False, True))
        judge, got = _Judge(stock), ours.run({})
        for _ in range(_FLOOR_RUNS):
            judge.find_floors()
            ours.lap()
        for _ in range(min(int(1e3 * _SECONDS / (stock.ms + ours.ms)), _MOST_REPEATS)):
            stock.lap()
            ours.lap()
        costs = stock.cost(), ours.cost()
        report = Comparison(judge.differences(got))
        report.stock, report.enabled = costs

        def cures(*names: str) -> bool:
            side = _Side(fn, args, kwargs, options._replace(**dict.fromkeys(names, False)), True)
            return all(row.agrees for row in judge.differences(side.run({})))

        suspects = [name for name, is_on in options._asdict().items() if is_on]
        report.remedies = () if report.agrees else _remedies(suspects, cures)
    report._notes = list(_notes(report, judge, ours))
    return report


class _Side:
    """`fn` as one setting of the switches compiles it."""

    def __init__(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, options: Switches, is_on: bool
    ) -> None:
        self._options, self._is_on = options, is_on
        with self._switched():
            self.watch = Stopwatch(fn, args, kwargs)

    @contextmanager
    def _switched(self) -> Iterator[None]:
        with taking_over(self._is_on), switches(self._options):
            yield

    def run(self, changed: dict[int, jax.Array]) -> _Results:
        with self._switched():
            return self.watch.results(changed)

    def lap(self) -> None:
        with self._switched():
            self.watch()

    @property
    def ms(self) -> float:
        return 1e3 * statistics.median(lap.seconds for lap in self.watch.laps[1:])

    def cost(self) -> Cost:
        memory = self.watch.compiled.memory_analysis()
        return Cost(self.ms, self.watch.compile_seconds, memory.temp_size_in_bytes if memory else 0)


class _Judge:
    """Knows stock JAX's results, and how far rounding moves each."""

    def __init__(self, stock: _Side) -> None:
        self._stock, self._wanted = stock, stock.run({})
        if not self._wanted:
            raise ValueError("fn neither returns nor updates an array, so nothing can be compared")
        text = stock.watch.lowered.as_text()
        self.has_half_types = noise.has_half_types(text)
        # In mixed precision, a float32 weight's last place would be lost in its conversion.
        self._least_unit = noise.epsilon_of_layers(text)
        self.movable = noise.movable(stock.watch.inputs)
        # The weights in an updated result would hide a fault in the update.
        origins = {name: noise.origin_of(own, self.movable) for name, own in self._wanted.items()}
        self._origins = {name: own for name, own in origins.items() if own is not None}
        self._updates = {
            name: noise.distance(np.asarray(own), self._wanted[name])
            for name, own in self._origins.items()
        }
        self.count_not_finite = sum(
            bool(noise.epsilon(own.dtype) and own.size) and not np.isfinite(own).any()
            for own in self._wanted.values()
        )
        self._floors, self._rough = (dict.fromkeys(self._wanted, 0.0) for _ in range(2))
        self._rng, self.rough_runs = np.random.default_rng(0), 0

    def find_floors(self) -> None:
        self._move(1, self._floors)

    def differences(self, results: _Results) -> list[Difference]:
        """The worst first."""
        found = {
            name: noise.distance(wanted, results[name])
            if noise.are_finite_alike(wanted, results[name])
            else math.inf
            for name, wanted in self._wanted.items()
        }
        while self.rough_runs < _ROUGH_RUNS and any(
            self._allowed(name) < own < math.inf for name, own in found.items()
        ):
            self._move(_ROUGH_UNITS, self._rough)
            self.rough_runs += 1

        def badness(name: tuple[int, str]) -> tuple[bool, float]:
            least = noise.epsilon(self._wanted[name].dtype) or noise.epsilon(np.float32)
            return found[name] > self._allowed(name), found[name] / max(self._floors[name], least)

        return [
            Difference(name[1], found[name], self._floors[name], self._allowed(name))
            for name in sorted(found, key=badness, reverse=True)
        ]

    def _allowed(self, name: tuple[int, str]) -> float:
        dtype = self._wanted[name].dtype
        epsilons = _EPSILONS * self._updates.get(name, 1) if dtype.itemsize > 2 else 0
        least = noise.epsilon(dtype) * max(epsilons, _LEAST_EPSILONS)
        return max(_FLOORS * self._floors[name], _ROUGH_FLOORS * self._rough[name], least)

    def _move(self, units: int, farthest: dict[tuple[int, str], float]) -> None:
        def step(dtype: Any) -> float:
            """Sums are never taken in a half type, so that errs by one unit."""
            unit = max(noise.epsilon(dtype), self._least_unit)
            return max(unit, units * min(unit, noise.epsilon(np.float32)))

        changed = {id(own): noise.nudged(own, step(own.dtype), self._rng) for own in self.movable}
        for name, moved in self._stock.run(changed).items():
            if units > 1 and (origin := self._origins.get(name)) is not None:
                moved = moved - (np.asarray(changed[id(origin)]) - np.asarray(origin))
            farthest[name] = max(farthest[name], noise.distance(self._wanted[name], moved))


def _remedies(options: list[str], cures: Callable[..., bool]) -> tuple[str, ...]:
    alone = tuple(f"{name}=False" for name in options if cures(name))
    if not alone and len(options) > 1 and cures(*options):
        return (", ".join(f"{name}=False" for name in options),)
    return alone


def _notes(report: Comparison, judge: _Judge, ours: _Side) -> Iterator[str]:
    if f'custom_call_target="{PREFIX}' not in ours.watch.program:
        yield "None of our kernels ran: explain says why."
    if judge.count_not_finite:
        yield (
            f"In stock JAX, {judge.count_not_finite} of {len(report)} results hold nothing but NaN "
            "or inf, so none of their numbers were compared."
        )
    if not judge.movable:
        yield "No float argument could be moved, so there is no noise floor. Pass the weights."
    if report.agrees:
        if judge.rough_runs:
            yield (
                "Some results are well beyond their floor. But stock JAX's own move as far when "
                "its arguments move by what a long sum may err, which can tip a ReLU or a pool."
            )
        return
    if report.remedies:
        calls = " or ".join(f"enable({own})" for own in report.remedies)
        yield f"With {calls}, the results agree."
    else:
        yield "Neither fuse=False nor winograd=False removes the difference."
    if judge.has_half_types:
        yield (
            "Stock JAX may be the cause: it takes some sums in a half type, and we take them in "
            "float32. Compare again in float32."
        )
    yield (
        'The manual lists "What can differ from stock JAX". If this is not there, please report it '
        "with the output of python -m jax_gradops check."
    )
