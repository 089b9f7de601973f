"""The command that fits the rates of the estimates."""

import json

import numpy as np
import pytest

from benchmarks import timing
from benchmarks.fit import __main__ as command_line
from benchmarks.fit.rates import Sample, Tables, fit
from jax_gradops import _cpu
from jax_gradops._dropin import costs

STARTS = {"ours": 1000, "xla": 1000}


def test_the_fit_finds_planted_rates_and_keeps_those_that_nothing_tells():
    amounts = 10 ** np.random.default_rng(0).uniform(4, 7, (200, 2))
    samples = [
        Sample({"a": a, "b": b}, {}, {"c": a + b}, 2 * a + 3 * b, 2.5 * (a + b), 0)
        for a, b in amounts
    ]
    start = Tables({"a": 1, "b": 1, "unused": 7}, {"c": 1}, STARTS)
    fitted = fit(samples, start)
    assert fitted.kernels == pytest.approx({"a": 2, "b": 3, "unused": 7}, rel=0.01)
    assert fitted.xla == pytest.approx({"c": 2.5}, rel=0.01)
    assert fitted.regrets(samples).max() < 1.01 < start.regrets(samples).max()


def test_the_command_prints_every_rate_and_reuses_its_times(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "BURST_SECONDS", 1e-9)
    kept = tmp_path / "times.json"
    arguments = ["--count", "1", "--seed", "1", "--rounds", "1", "--page-faults", f"--keep={kept}"]
    command_line.main(arguments)
    printed = capsys.readouterr().out
    assert all(f" {kind} " in printed for kind in (*_cpu.work_rates(), *costs.RATES))
    assert f"Of {len(json.loads(kept.read_text()))} choices" in printed
    monkeypatch.setattr(command_line, "time_routes", None)
    command_line.main(arguments)
    assert capsys.readouterr().out == printed
