"""Verifies and times every family of kernels on the default device."""

from collections.abc import Iterable, Sequence

import jax

from jax_gradops._backend.backends import BACKENDS, Backend
from jax_gradops._commands import report
from jax_gradops._commands.families import Case, families
from jax_gradops._commands.trial import Outcome, attempt, pose
from jax_gradops._tools.tables import Table

_DTYPES = ("float32", "bfloat16")
_NAME_WIDTH = 10
_RESULTS = [own for dtype in _DTYPES for own in ((dtype, 8), "ours, ms", "XLA, ms")]
_TABLE = Table([("family", _NAME_WIDTH), *_RESULTS, ("kernels", 7)])


def check(names: Sequence[str]) -> bool:
    """Prints a line for each of these families, or for all. False if any is wrong."""
    print(*report.installation(), *report.machine(), sep="\n")
    print("\nResults and gradients against NumPy in float64. Times are for both together.\n")
    print(_TABLE.row(_TABLE.titles))
    right, wrong, left_out = list[str](), list[str](), list[str]()
    for name, cases in families().items():
        if names and name not in names:
            continue
        # Before it runs, so that a crash shows where it happened.
        print(name.ljust(_NAME_WIDTH), end="  ", flush=True)
        backend = _backend_for(cases)
        if isinstance(backend, str):
            print(f"not run: {backend}")
            left_out.append(name)
        else:
            (right if _check_family(_served(cases, backend), backend) else wrong).append(name)
    counts = f"{len(right)} right, {len(wrong)} wrong, {len(left_out)} not run."
    advice = f" Please report {', '.join(wrong)}, with all of this output." if wrong else ""
    print(f"\n{counts}{advice}")
    return not wrong


def _backend_for(cases: Sequence[Case]) -> Backend | str:
    """Or why our kernels cannot run these on the default device."""
    platform = jax.export.default_export_platform()
    backend = BACKENDS.get(platform)
    if backend is None:
        return f"this build has no kernels for {platform}"
    if not _served(cases, backend):
        return "its kernels are for the CPU alone"
    return backend.obstacle() or backend


def _served(cases: Sequence[Case], backend: Backend) -> list[Case]:
    return [case for case in cases if backend.name == "cpu" or not case.is_cpu_only]


def _check_family(cases: Sequence[Case], backend: Backend) -> bool:
    problems = list(map(pose, cases))
    kernels, faults, cells = set[str](), [], []
    for dtype in _DTYPES:
        outcomes: list[Outcome] = [attempt(problem, dtype, backend) for problem in problems]
        for case, outcome in zip(cases, outcomes, strict=True):
            kernels |= outcome.kernels
            faults += [f"  {case.name} in {dtype}: {fault}" for fault in outcome.faults]
        verdict = "WRONG" if any(outcome.faults for outcome in outcomes) else "right"
        times = _ms(o.seconds for o in outcomes), _ms(o.xla_seconds for o in outcomes)
        cells += [verdict, *times]
    rest = _TABLE.row(["", *cells, ", ".join(sorted(kernels))]).lstrip()  # The name is there.
    print(rest, *faults, sep="\n", flush=True)
    return not faults


def _ms(times: Iterable[float | None]) -> str:
    seconds = list(times)
    return "-" if None in seconds else f"{1e3 * sum(filter(None, seconds)):.2f}"
