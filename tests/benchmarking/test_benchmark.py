"""The benchmark of layers refuses wrong results and compares fairly. Nothing here is timed."""

import dataclasses
from types import SimpleNamespace
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jax_gradops as jg
from benchmarks import __main__ as command_line
from benchmarks import chart, limits, report, timing
from benchmarks.case import CHANNELS_FIRST, CHANNELS_LAST
from benchmarks.check import WrongResultError, check_results
from benchmarks.contenders import (
    OURS,
    OURS_FLOAT32,
    STOCK,
    TORCH,
    Contender,
    jax_inputs,
    torch_contender,
)
from benchmarks.conv_cases import conv_cases
from benchmarks.gpu import contenders as gpu_contenders
from benchmarks.gpu import defaults
from benchmarks.gpu import report as gpu_report
from benchmarks.gpu.device import Device
from benchmarks.gpu.measure import measure_on
from benchmarks.layers import Layer, read_layers, to_csv
from benchmarks.limits import Limits, measure_limits
from benchmarks.measure import Measurement, measure
from benchmarks.pool_cases import pool_cases
from jax_gradops._backend.cuda_defaults import read_times, verdicts

LIMITS = Limits(cores=2, flops_per_second=100e9, bytes_per_second=10e9)
GROUPED = Layer("tiny", "grouped", "conv", 2, (5, 7), 4, 6, window=3, padding=1, groups=2)
TINY_LAYERS = """\
name,family,op,batch,size,in_channels,out_channels,window,stride,padding,dilation,groups
line,dense,conv,2,11,3,5,3,2,2,2,1
plane,grouped,conv,2,5x7,4,6,3,1,1,1,2
maximum,pool,max_pool,2,4x5x6,3,3,2,2,0,1,1
average,pool,avg_pool,2,5x7,3,3,3,2,1,1,1
"""


@pytest.fixture
def run_tiny(tmp_path, monkeypatch):
    """Runs the command line on tiny layers, with no probe, no waiting and malloc untouched."""
    monkeypatch.setattr(command_line, "measure_limits", lambda: LIMITS)
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "BURST_SECONDS", 1e-9)
    path = tmp_path / "layers.csv"
    options = ["--csv", str(path), "--rounds", "1", "--page-faults"]

    def run(*args):
        path.write_text(TINY_LAYERS)
        command_line.main([*args, *options])

    return run


@pytest.fixture
def stand_in(monkeypatch):
    """The CPU, as the device that --device gpu opens."""
    device = Device(
        "CPU", jax.devices("cpu")[0], "cpu", True, lambda launch: launch, lambda: None, 2**12
    )
    monkeypatch.setattr(command_line, "open_gpu", lambda tf32: device)
    monkeypatch.setattr(gpu_contenders, "MOST_COPIES", 2)
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "BURST_SECONDS", 1e-9)
    return device


def markdown_rows(text):
    lines = [line for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def test_check_allows_rounding_but_no_more():
    expected = np.array([100.0, -3.0, 0.0])
    check_results("layer", [expected + 0.009], [expected], 1e-4)
    with pytest.raises(WrongResultError, match=r"layer: result 1 is off by 0\.011"):
        check_results("layer", [expected, expected - 0.011], [expected, expected], 1e-4)


@pytest.mark.parametrize(
    "results",
    [[np.array([1, np.nan])], [np.array([1, np.inf])], [np.ones(1)], [np.ones(2, np.float32)], []],
    ids=["nan", "inf", "shape", "dtype", "missing"],
)
def test_check_rejects(results):
    with pytest.raises(WrongResultError):
        check_results("layer", results, [np.ones(2)], 1e-4)


def test_check_allows_a_half_type_one_rounding_of_each_element():
    bfloat16 = np.dtype(jnp.bfloat16)
    expected = np.array([100.2, 10.03], np.float32)
    check_results("layer", [expected.astype(bfloat16)], [expected], 1e-4, bfloat16)
    with pytest.raises(WrongResultError, match="off by"):
        check_results("layer", [np.array([100, 10.125], bfloat16)], [expected], 1e-4, bfloat16)
    with pytest.raises(WrongResultError, match=r"gave float32\[2\], expected bfloat16"):
        check_results("layer", [expected], [expected], 1e-4, bfloat16)


@pytest.mark.parametrize(
    ("dtype", "fault"),
    [
        ("bfloat16", lambda y: y * 1.01),
        ("float32", lambda y: y * (1 + 3e-5)),
        ("float64", lambda y: y.astype("float32").astype(y.dtype)),
    ],
)
def test_measure_rejects_lost_precision(dtype, fault):
    layer = dataclasses.replace(GROUPED, dtype=dtype)
    case = conv_cases(layer)[0]
    faulty = dataclasses.replace(case, ours=lambda *args: [fault(case.ours(*args)[0])])
    with pytest.raises(WrongResultError, match=r"ours \(.* off by"):
        measure(layer, faulty, LIMITS, stock=False, rounds=1)


def test_measure_allows_the_error_of_winograd():
    case = conv_cases(GROUPED)[0]
    close = dataclasses.replace(case, ours=lambda *args: [case.ours(*args)[0] * (1 + 1.8e-5)])
    (row,) = measure(GROUPED, close, LIMITS, stock=False, rounds=1)
    assert list(row.kernels) == [
        jg.explain(case.ours, CHANNELS_LAST, *jax_inputs(case, CHANNELS_LAST))[0].kernel
    ]


def test_transposed_flops_leave_out_inserted_zeros():
    layer = Layer("tiny", "transposed", "conv_transpose", 2, (5,), 3, 7, 4, stride=2, padding=1)
    x, w, y = 2 * 5 * 3, 4 * 7 * 3, 2 * 10 * 7
    forward = conv_cases(layer)[0]
    assert (forward.flops, forward.least_bytes) == (2 * x * 4 * 7, 4 * (x + w + y))


def test_conv_flops_and_bytes():
    x, w, y = 2 * 35 * 4, 9 * 2 * 6, 2 * 35 * 6
    flops = 2 * y * 9 * 2
    assert {case.pass_name: (case.flops, case.least_bytes) for case in conv_cases(GROUPED)} == {
        "forward": (flops, 4 * (x + w + y)),
        "dx": (flops, 4 * (x + w + y)),
        "dw": (flops, 4 * (x + w + y)),
        "dx+dw": (2 * flops, 4 * (2 * x + 2 * w + y)),
    }


def test_pool_bytes_leave_out_cells_that_no_window_reads():
    layer = Layer("tiny", "pool", "max_pool", 1, (5, 4), 1, 1, window=2, stride=2)
    x_read, dx, y = 16, 20, 4
    forward, both = pool_cases(layer)
    assert forward.least_bytes == pytest.approx(4 * (x_read + y))
    assert both.least_bytes == pytest.approx(4 * (x_read + 2 * y + dx))


def test_limit_is_the_slower_of_arithmetic_and_copying():
    assert LIMITS.seconds(flops=300e9, least_bytes=10e9) == 3
    assert LIMITS.seconds(flops=100e9, least_bytes=20e9) == 2
    assert LIMITS.seconds(flops=300e9, least_bytes=10e9, dtype="float64") == 6


def test_limit_is_the_best_of_several_probes(monkeypatch):
    outputs = iter(["1e9 6e9", "3e9 4e9", "2e9 5e9"])
    monkeypatch.setattr(limits.subprocess, "run", lambda *args, **options: None)
    monkeypatch.setattr(limits.subprocess, "check_output", lambda *args, **options: next(outputs))
    best = measure_limits()
    assert (best.flops_per_second, best.bytes_per_second) == (3e9, 6e9)


def test_every_charted_family_and_operator_has_layers():
    layers = read_layers()
    assert set(chart.FAMILY_TITLES) <= {layer.family for layer in layers}
    assert {layer.op for layer in layers} == set(command_line.CASES_BY_OP)


@pytest.mark.parametrize("size", [(9,), (5, 7), (3, 4, 5)])
def test_pytorch_really_runs_in_both_layouts(size):
    forward = conv_cases(dataclasses.replace(GROUPED, size=size))[0]
    (last,) = torch_contender(*forward.torch, forward, CHANNELS_LAST).call()
    (first,) = torch_contender(*forward.torch, forward, CHANNELS_FIRST).call()
    assert torch.movedim(last, 1, -1).is_contiguous()
    assert first.is_contiguous()


def test_rounds_change_who_goes_first():
    ticks = iter(range(6))
    assert timing.in_rounds([lambda: next(ticks)] * 2, rounds=3) == [[0, 3, 4], [1, 2, 5]]


def test_timing_alternates_ignores_a_spike_and_spares_the_slow(monkeypatch):
    clock = SimpleNamespace(now=0.0, sleep=lambda seconds: None)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(timing, "time", clock)
    calls = []

    def contender(name, library, durations, layout=CHANNELS_LAST):
        def call():
            calls.append(name)
            clock.now += durations.pop(0)

        return Contender(library, layout, call, to_channels_last=None)

    spiky = contender("spiky", OURS, [0.25, 8, 0.25])
    steady = contender("steady", TORCH, [0.125] * 3)
    outpaced = contender("outpaced", TORCH, [0.5] * 2, CHANNELS_FIRST)
    first = contender("first", OURS, [0.5] * 3, CHANNELS_FIRST)
    slow = contender("slow", STOCK, [])
    once = contender("once", TORCH, [4])
    first_calls = {once: 5, spiky: 0.5, steady: 2, outpaced: 0.5, slow: 7, first: 1}
    seconds = timing.time_alternately(first_calls, rounds=3)
    assert seconds == {once: 4, spiky: 0.25, steady: 0.125, outpaced: 0.5, slow: 7, first: 0.5}
    assert calls == [
        "once",
        *["spiky", "steady", "outpaced", "first"] * 2,
        "spiky",
        "steady",
        "first",
    ]


@pytest.mark.parametrize(
    ("others", "cells", "losses"),
    [
        ([{TORCH: 2}, {TORCH: 8}], ["4.00", "2.00", "-", "-"], "none"),
        ([{TORCH: 98}, {TORCH: 0.5}], ["7.00", "0.50", "-", "-"], "tiny dx+dw (0.50)"),
        ([{TORCH: 3, STOCK: 0.9}] * 2, ["3.00", "3.00", "0.90", "-"], "tiny dx+dw (0.90)"),
        ([{TORCH: 3, OURS_FLOAT32: 0.8}] * 2, ["3.00", "3.00", "-", "1.25"], "none"),
    ],
)
def test_summary_has_geometric_means_and_the_rows_that_a_peer_wins(others, cells, losses):
    rows = [Measurement(GROUPED, "dx+dw", {OURS: 1, **own}, CHANNELS_LAST, 1.25) for own in others]
    text = report.summarise(rows, markdown=True)
    assert markdown_rows(text)[-1][:-1] == ["grouped", "dx+dw", "2", *cells, "125%"]
    assert text.endswith(f"{losses}.")


def test_layers_can_be_timed_in_bfloat16(run_tiny, capsys):
    run_tiny("plane", "--no-stock", "--markdown", "--dtypes", "bfloat16")
    rows = {tuple(row[:2]): row for row in markdown_rows(capsys.readouterr().out)}
    assert float(rows["grouped bfloat16", "dx+dw"][6]) > 0  # Its time over that in float32.


def test_run_stops_at_a_wrong_result(run_tiny, monkeypatch):
    def faulty_cases(layer):
        case = conv_cases(layer)[0]
        return [dataclasses.replace(case, ours=lambda *args: [case.ours(*args)[0] * 1.01])]

    monkeypatch.setitem(command_line.CASES_BY_OP, "conv", faulty_cases)
    with pytest.raises(SystemExit, match=r"Wrong result: plane forward, ours .* off by"):
        run_tiny("plane", "--no-stock")


def test_chart_draws_the_means_of_the_gradients_to_scale():
    def row(pass_name, layout, ratio):
        seconds = {OURS: 1, TORCH: ratio}
        return Measurement(GROUPED, pass_name, seconds, CHANNELS_LAST, 1, layout=layout)

    rows = [row("dx+dw", CHANNELS_LAST, 2), row("dx+dw", CHANNELS_LAST, 8)]
    rows += [row("dx+dw", CHANNELS_FIRST, 0.5), row("forward", CHANNELS_LAST, 100)]
    svg = ElementTree.fromstring(chart.draw(chart.family_means(rows)))
    *_, last, first = (float(bar.get("width")) for bar in svg.findall("{*}rect"))
    assert last / first == pytest.approx(8, rel=0.01)
    assert {"Grouped", "4.00\xd7", "0.50\xd7"} <= set(svg.itertext())


def test_gpu_time_is_per_pass_and_each_pass_has_its_own_inputs(stand_in, monkeypatch):
    clock = SimpleNamespace(now=0.0, sleep=lambda seconds: None)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(timing, "time", clock)
    queue, addresses = [], set()

    def in_torch(x, w):
        queue.append(2**-10)
        addresses.add(x.data_ptr())
        return case.torch[0](x, w)

    def wait():
        clock.now += sum(queue)
        queue.clear()

    case = conv_cases(GROUPED)[0]
    device = dataclasses.replace(stand_in, wait_for_torch=wait)
    contender = gpu_contenders.torch_contender(device, in_torch, case, CHANNELS_LAST)
    seconds = timing.time_alternately({contender: contender.call_seconds}, rounds=1)
    assert len(addresses) == 2
    assert contender.passes_per_call == 12
    assert seconds[contender] / contender.passes_per_call == 2**-10


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.001), ("bfloat16", 1.01)])
def test_gpu_check_stops_at_our_error_and_notes_a_peers(stand_in, dtype, factor):
    layer = dataclasses.replace(GROUPED, dtype=dtype)
    case = conv_cases(layer)[0]

    def times(factor):
        return lambda *args: [case.ours(*args)[0] * factor]

    with pytest.raises(WrongResultError, match=r"ours \(.* off by"):
        measure_on(stand_in, 1e9, layer, dataclasses.replace(case, ours=times(factor)), rounds=1)
    with_peers = dataclasses.replace(case, stock=[times(factor), times(2)])
    row = measure_on(stand_in, 1e9, layer, with_peers, rounds=1)
    (note,) = row.notes
    assert STOCK in note
    assert note in gpu_report.summarise([row], markdown=True)


def test_gpu_results_are_the_table_of_defaults(stand_in, cuda, tmp_path):
    layers, path = tmp_path / "layers.csv", tmp_path / "times.csv"
    layer = Layer("tiny", "line", "conv", 1, (9,), 4, 4, 3, padding=2, groups=4, causal=1)
    layers.write_text(to_csv([layer]))
    options = ["--device", "gpu", "--csv", str(layers), "--results", str(path), "--rounds", "1"]
    options += ["--dtypes", "float32", "--layout", CHANNELS_FIRST, "--batch-factor", "2"]
    # The second run goes on from the first.
    command_line.main([*options, "--passes", "forward"])
    command_line.main(options)
    rows = read_times(path)
    kind = "conv_{}/depthwise_line/3/float32/channels_first".format
    kinds = [kind("forward"), kind("backward"), f"{kind('input_grad')} {kind('weight_grad')}"]
    assert [row["kinds"] for row in rows] == kinds
    assert [row["apart_us"] for row in rows] == ["", rows[2]["ours_us"], ""]
    assert len(verdicts(defaults.merged(read_times(), rows))) == len(verdicts(read_times())) + 4
    assert defaults.merged(rows, rows[1:]) == rows


def test_the_gpu_page_has_the_tables_of_the_defaults():
    page, rows = defaults.PAGE.read_text("utf-8"), read_times()
    assert defaults.with_tables(page, rows) == page, "run `make gpu-defaults`"
    assert tuple(rows[0]) == defaults.COLUMNS
    assert defaults.with_tables(page, rows[:4]) != page


def test_gpu_means_take_the_faster_peer():
    peers = [{TORCH: 4, STOCK: 9}, {TORCH: 9, STOCK: 1}]
    rows = [Measurement(GROUPED, "dx+dw", {OURS: 1, **own}, CHANNELS_LAST, 0.8) for own in peers]
    assert markdown_rows(gpu_report.summarise(rows, markdown=True))[2:] == [
        ["grouped", "float32", "dx+dw", "2", "2.00", "1.00", "6.00", "3.00", "80%"]
    ]


def test_gpu_run_says_when_there_is_no_gpu(run_tiny, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"No GPU: .* finds none"):
        run_tiny("--device", "gpu")
