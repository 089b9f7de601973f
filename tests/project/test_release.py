"""Programs that were exported with a release keep running.

`tests/released/record.py` recorded the programs and their results with each release. Never record
them again with later code.
"""

import functools
import math
import re

import jax
import numpy as np
import pytest
from support.backends import emulator
from support.compare import assert_close, assert_equal, assert_within, differing_bits
from support.devices import make_mesh, on_four_devices, place
from support.inputs import allowing
from support.paths import ROOT, TESTS
from support.runs import calls_per_pass, run_counting
from support.winograd_layers import WINOGRAD, Layer, each_isa

from jax_gradops import _cpu
from jax_gradops._backend import native
from jax_gradops._ops.chain.primitives import TARGET as CHAIN
from jax_gradops._ops.loop.code import Op
from jax_gradops._ops.loop.primitives import TARGET as LOOP
from jax_gradops._ops.product_chain.primitives import TARGET as PRODUCT_CHAIN

RECORDED = {}
for path in sorted((TESTS / "released").glob("*.npz")):
    with np.load(path) as archive:
        RECORDED |= {f"{path.stem}/{key}": array for key, array in archive.items()}
NAMES = [key.removesuffix("/program") for key in RECORDED if key.endswith("/program")]
SHARDED = [name for name in NAMES if name.endswith("-sharded")]
BY_WINOGRAD = [name for name in NAMES if name.endswith("/winograd")]
FUNCTIONS = [name for name in NAMES if "/functions-" in name]
ON_ONE_DEVICE = [name for name in NAMES if name not in (*SHARDED, *BY_WINOGRAD, *FUNCTIONS)]

NATIVE = ROOT / "xla_ffi"


@functools.cache
def program(name):
    return jax.export.deserialize(bytearray(RECORDED[f"{name}/program"]))


def recorded(name):
    """The program's inputs, and the results that the release gave."""
    return [
        [RECORDED[f"{name}/{kind}{i}"].astype(array.dtype) for i, array in enumerate(types)]
        for kind, types in (("input", program(name).in_avals), ("result", program(name).out_avals))
    ]


@functools.cache
def handler_calls(name):
    """The target of each call in the program, and the text of its attributes and types."""
    return re.findall(r"custom_call @(gradops_\w+)\((.*)", program(name).mlir_module())


def calls_of(*targets):
    return [text for name in NAMES for target, text in handler_calls(name) if target in targets]


def source(path):
    return (NATIVE / path).read_text("utf-8")


def run_program(name, to_devices=list):
    inputs = recorded(name)[0]
    with allowing(inputs[0].dtype.name):
        got, runs = run_counting(jax.jit(program(name).call), *to_devices(inputs))
    passes = {re.sub(r"^gradops_|_v\d+$", "", target) for target, _ in handler_calls(name)}
    assert set(calls_per_pass(runs)) == passes != set()
    return got


def check_program(name, to_devices=list):
    got, want = (list(own) for own in (run_program(name, to_devices), recorded(name)[1]))
    if "/two_layers-" in name:  # Its dw needs more bits than float32 has, so the sums' order shows.
        assert_close(got.pop(), want.pop(), 1e-6)
    assert_equal(got, want)


@pytest.mark.parametrize("name", ON_ONE_DEVICE)
def test_a_program_gives_its_recorded_results(name):
    check_program(name)


@pytest.mark.parametrize("name", SHARDED)
@on_four_devices
def test_a_sharded_program_gives_its_recorded_results(name):
    def to_devices(inputs):
        return place(make_mesh("Auto"), inputs, [["data"], *[[]] * (len(inputs) - 2), ["data"]])

    check_program(name, to_devices)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_program_of_functions_stays_within_their_errors(name):
    (x,), _ = recorded(name)
    y = np.float64(abs(x) / 4 + 0.5)
    logistic, erf, erfc = map(np.vectorize, (lambda y: 1 / (1 + math.exp(-y)), math.erf, math.erfc))
    ulps = dict.fromkeys((np.exp, np.expm1, np.log, np.log1p, logistic, np.tanh, erf), 4)
    ulps[erfc] = 8
    for isa in each_isa():
        pooled, *results = run_program(name)
        assert_equal(pooled, recorded(name)[1][0])
        for got, (function, most) in zip(results, ulps.items(), strict=True):
            want = function(y)
            assert (
                abs(np.float64(got) - want) <= most * np.spacing(np.float32(abs(want)))
            ).all(), isa


def test_cuda_serves_the_programs_targets():
    called = {target for name in NAMES for target, _ in handler_calls(name)}
    cpu_only = {LOOP, CHAIN, PRODUCT_CHAIN, "gradops_resize_v1"}
    cpu_only |= {"gradops_pad_repeat_v1", "gradops_pad_repeat_grad_v1"}
    assert called - cpu_only <= set((native.cuda or emulator()).targets())


# What the next four miss is new since the last release: give record.py a program that uses it,
# and record the coming release.
def test_the_programs_call_every_target():
    assert {target for name in NAMES for target, _ in handler_calls(name)} == set(_cpu.targets())
    for target in set(_cpu.targets()) - {LOOP, CHAIN, PRODUCT_CHAIN}:
        assert {"two_problem_axes = true" in text for text in calls_of(target)} == {False, True}


def test_the_programs_give_each_optional_attribute_each_value():
    modes = re.search(r"enum class PaddingMode {(.*?)}", source("common/padding_mode.h"), re.S)[1]
    values = {"optional_flag": {"true"}, "padding_mode": set(re.findall(r"= ([1-9]\d*)", modes))}
    values["has"], checked = set(), set()
    for parser in NATIVE.glob("ops/*/parse.cc"):
        calls = calls_of(*re.findall(r'"(gradops_\w+)"', source(parser)))
        for kind, name in re.findall(
            r'call\.(optional_\w+|padding_mode|has)\("(\w+)', source(parser)
        ):
            found = {value for text in calls for value in re.findall(rf"\b{name} = (\w+)", text)}
            assert found >= values[kind] and found, (parser, name)
            checked.add(kind)
    assert checked == set(values)


def test_the_programs_use_every_loop_operation():
    used = set()
    for text in calls_of(LOOP):
        code = re.search(r"\bcode = dense<(.*?)>", text)[1]
        if code.startswith('"0x'):  # As MLIR prints a long array.
            used.update(np.frombuffer(bytes.fromhex(code[3:-1]), "<i8")[::4])
        else:
            used.update(map(int, code.strip("[]").split(",")[::4]))
    assert set(map(Op, used)) == set(Op)


def test_the_programs_loops_take_every_type():
    spelling = {
        "Float32": "f32",
        "BFloat16": "bf16",
        "Float16": "f16",
        "Int32": "i32",
        "Bool": "i1",
    }
    accepted = {spelling[t] for t in re.findall(r"DType::k(\w+)", source("ops/loop/parse.cc"))}
    signatures = [text.rpartition("} : ")[2] for text in calls_of(LOOP)]
    assert set(re.findall(r"[<x]([a-z]+\d+)>", " ".join(signatures))) == accepted


@pytest.mark.parametrize("name", NAMES)
def test_a_program_names_no_file(name):
    assert not re.search(rb"\w\.py\b|site-packages", RECORDED[f"{name}/program"].tobytes())
    assert not re.search(r'":\d+:\d+', program(name).mlir_module())


@pytest.mark.parametrize("name", BY_WINOGRAD)
def test_a_program_that_uses_winograds_method_runs_without_noise(name):
    layer = Layer((12, 12), channels=32, filters=32)
    (x, w, dy), noisy = recorded(name)
    inputs = x, w, np.zeros(32, np.float32), dy
    for before, reached in zip(noisy, layer.reach(x, dy), strict=True):
        # The first release left noise in blank regions, which shows that these inputs provoke it.
        assert before[~reached].any() == name.startswith("0.1.0/")
    function = jax.jit(program(name).call)
    for isa in each_isa():
        results, runs = run_counting(function, x, w, dy)
        assert set(runs) == WINOGRAD
        others = layer.expect(*inputs), layer.run_directly(*inputs)
        for got, expected, direct in zip(results, *others, strict=True):
            assert_within(got, *expected, isa)
            assert differing_bits(got, direct).any()
