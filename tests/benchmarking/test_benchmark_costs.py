"""The benchmark of what `enable()` and transformations cost, on tiny layers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import timing
from benchmarks.check import WrongResultError
from benchmarks.costs import __main__ as command_line
from benchmarks.costs import comparison, small_programs, winograd_comparisons
from benchmarks.costs.comparison import ENABLED, JG, Comparison, compare, program
from benchmarks.layers import Layer

LAYER = Layer("tiny", "depthwise", "conv", 4, (12, 12), 16, 16, window=3, padding=1, groups=16)


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "BURST_SECONDS", 1e-9)
    monkeypatch.setattr(command_line, "read_layers", lambda: [LAYER])

    def rows(section):
        command_line.main(
            [section, "--layers", "tiny", "--rounds", "1", "--page-faults", "--markdown"]
        )
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]

    return rows


@pytest.mark.parametrize(
    ("section", "subjects"),
    [
        ("enable", [ENABLED] * 4),
        ("per-example", [JG, ENABLED] * 2),
        ("ensemble", [JG, ENABLED] * 2),
        ("batch", [JG] * 2),
        ("padding", [JG, ENABLED] * 2),
    ],
)
def test_each_section_checks_and_times_our_kernels(run, section, subjects):
    rows = run(section)
    assert [row[1] for row in rows] == subjects
    assert {row[-1] for row in rows} == {"depthwise_rows"}


def test_winograd_rows_run_the_method(monkeypatch):
    monkeypatch.setattr(comparison, "time_alternately", lambda calls, _: dict.fromkeys(calls, 1))
    layer = Layer("wide", "dense3x3", "conv", 2, (16, 16), 48, 48, window=3, padding=1)
    rows = [
        row for each in winograd_comparisons.on_structured_data(layer) for row in compare(each, 1)
    ]
    assert [row.kernels for row in rows] == [["winograd"]] * 5


def test_small_programs_trace_and_say_who_ran_them(run, monkeypatch):
    for function, *shapes in small_programs.PROGRAMS.values():
        jax.eval_shape(function, *(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes))
    monkeypatch.setattr(small_programs, "PROGRAMS", {"sums": (jnp.cumsum, (5,))})
    ((name, _, baseline, *_, kernels),) = run("small")
    assert (name, baseline, kernels) == ("sums", "stock JAX", "XLA's")


def test_ratio_takes_off_the_allowance_and_uses_the_fastest_baseline(monkeypatch):
    subject, slow, fast, writing = (program(label, lambda: np.ones(2)) for label in "abcd")
    seconds = {subject: 14, slow: 5, fast: 3, writing: 2}
    monkeypatch.setattr(comparison, "time_alternately", lambda *args: seconds)
    pair = Comparison("pair", [subject], [slow, fast], baseline_calls=2, allowance=writing)
    assert [outcome.ratio for outcome in compare(pair, rounds=1)] == [2]
    wrong = dataclasses.replace(pair, subjects=[program("wrong", lambda: np.ones(2) * 1.001)])
    with pytest.raises(WrongResultError, match="pair, wrong against b"):
        compare(wrong, rounds=1)
