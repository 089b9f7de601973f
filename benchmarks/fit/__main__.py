"""Times drawn convolutions and pools with XLA and with our kernels, and fits both sides' rates.

The rates belong in xla_ffi/cpu/runtime/estimate.cc and jax_gradops/_dropin/costs.py.
With PJRT_NPROC=1 the times are steadier, and tell every rate but that of waking a thread.
"""

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import jax_gradops as jg
from benchmarks.fit.equations import draw_equations
from benchmarks.fit.rates import Sample, Tables, fit
from benchmarks.fit.routes import Times, count_sliced_bytes, count_steps, time_routes
from benchmarks.options import add_shared, positive
from benchmarks.report import describe_versions
from jax_gradops import _cpu
from jax_gradops._backend.backends import CPU
from jax_gradops._backend.route import calls_among
from jax_gradops._backend.thread_pool import count_threads
from jax_gradops._dropin import costs, registry
from jax_gradops._dropin.equation import Equation, Translation
from jax_gradops._dropin.translation import timed_steps, translate
from jax_gradops._tools.tables import Table

# Nanoseconds. Equations that XLA is expected to take longer over are not timed.
LONGEST = 10e6
# A choice counts as wrong beyond this factor of the faster route's time.
WRONG = 1.25
SHOWN = 10


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    if not options.page_faults:
        jg.keep_freed_memory()
    print(describe_versions(), end="\n\n")
    samples = measure(draw_equations(options.seed, options.count), options.rounds, options.keep)
    present = Tables(_cpu.work_rates(), costs.RATES, {"ours": 5000, "xla": 5000})
    fitted = fit(list(samples.values()), present)
    present = present._replace(starts=fitted.starts)

    table = Table(
        [("side", 8), ("kind of work", 20), "present, ns", "fitted, ns"], options.markdown
    )
    print(table.header())
    for side, before, after in zip(("kernels", "XLA"), present[:2], fitted[:2], strict=True):
        for kind in before:
            print(table.row([side, kind, f"{before[kind]:.3g}", f"{after[kind]:.3g}"]))
    for name, tables in (("present", present), ("fitted", fitted)):
        print(f"\nWith the {name} rates, {summarise(list(samples.values()), tables)}")
    print("", describe_worst(samples, fitted, options.markdown), sep="\n")


def measure(equations: dict[str, Equation], rounds: int, keep: Path | None) -> dict[str, Sample]:
    times = json.loads(keep.read_text("utf-8")) if keep and keep.exists() else {}
    samples = {}
    for name, equation in equations.items():
        if name not in times:
            if costs.xla_time(_takeover(equation).xla_work(equation), count_threads()) > LONGEST:
                continue
            times[name] = time_routes(equation, rounds)
            if keep:
                keep.write_text(json.dumps(times), "utf-8")
        samples[name] = sample_of(equation, Times(*times[name]))
    return samples


def sample_of(equation: Equation, times: Times) -> Sample:
    with jax.enable_x64(equation.result.dtype == "float64"):
        translation = translate(_takeover(equation), equation)
        assert isinstance(translation, Translation)
        steps = timed_steps(translation, equation)
    kernels: Counter[str] = Counter()
    for call in calls_among(steps):
        kernels.update(CPU.plan(call).work)
    # Both routes were timed with these.
    slices = Counter(bytes=count_sliced_bytes(equation))
    works = costs.work_round_calls(steps), _takeover(equation).xla_work(equation)
    round_kernels, xla = (
        costs.share_of_one_thread(Counter(own) + slices, count_threads()) for own in works
    )
    return Sample(kernels, round_kernels, xla, *times, 1 / count_steps(equation))


def _takeover(equation: Equation) -> registry.Takeover:
    takeover = registry.ENTRIES[equation.primitive]
    assert isinstance(takeover, registry.Takeover)
    return takeover


def summarise(samples: Sequence[Sample], tables: Tables) -> str:
    ours, xla = (np.exp(np.percentile(abs(own), [50, 90])) for own in tables.errors(samples))
    regrets = tables.regrets(samples)
    return (
        f"the median estimate is off by a factor of {ours[0]:.2f} for our kernels and "
        f"{xla[0]:.2f} for XLA; nine in ten are within {ours[1]:.2f} and {xla[1]:.2f}. Of "
        f"{len(samples)} choices, {(regrets > WRONG).sum()} take over {WRONG} times the faster "
        f"route's time (worst {regrets.max():.2f}, geometric mean "
        f"{np.exp(np.log(regrets).mean()):.3f})."
    )


def describe_worst(samples: dict[str, Sample], tables: Tables, markdown: bool) -> str:
    numbers = ("kernels, us", "estimated", "XLA, us", "estimated")
    table = Table([("the worst choices with the fitted rates", 96), *numbers], markdown)
    names, values = list(samples), list(samples.values())
    ours, xla = tables.estimate(values)
    lines = [table.header()]
    for i in np.argsort(-tables.regrets(values))[:SHOWN]:
        times = values[i].ours, ours[i], values[i].xla, xla[i]
        lines.append(table.row([names[i], *(f"{time / 1e3:.0f}" for time in times)]))
    return "\n".join(lines)


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    add = parser.add_argument
    add("--count", type=positive, default=300, help="programs to draw (default: %(default)s)")
    add("--seed", type=int, default=0, help="(default: %(default)s)")
    add("--keep", type=Path, metavar="FILE", help="keep the times here, and reuse those it has")
    add_shared(parser, rounds=3)
    return parser.parse_args(argv)


if __name__ == "__main__":
    # Handing a program to another thread would take longer than the smallest equations.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    main()
