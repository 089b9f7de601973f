"""The sweep of programs that are not networks."""

from dataclasses import replace
from functools import partial
from itertools import islice

import jax
import pytest

import jax_gradops as jg
from benchmarks import timing
from benchmarks.check import WrongResultError
from benchmarks.programs.__main__ import Outcome, measure, summarise
from benchmarks.programs.draw import KINDS, draw_programs
from benchmarks.programs.listed import LISTED
from benchmarks.programs.surroundings import SURROUNDINGS, surrounded


@pytest.fixture(autouse=True)
def brief_turns(monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "BURST_SECONDS", 1e-9)


def test_both_routes_of_a_program_have_the_same_types_and_one_has_our_kernels():
    drawn = [program for kind in KINDS for program in islice(draw_programs(0, [kind]), 3)]
    for program in (*LISTED, *drawn):
        types = [jax.ShapeDtypeStruct(shape, program.dtype) for shape in program.shapes]
        stock, ours = (partial(program.function, ops) for ops in (jax.lax, jg.lax))
        with jax.enable_x64(program.dtype == "float64"):
            assert jax.eval_shape(stock, *types) == jax.eval_shape(ours, *types)
            assert {step.route for step in jg.explain(ours, *types)} == {"native"}, program.name


def test_a_wrong_route_is_not_timed():
    program = next(draw_programs(0, ["template"]))
    wrong = replace(program, function=lambda ops, x, w: x * (1 + (ops is jg.lax)), dtype="float32")
    with pytest.raises(WrongResultError):
        measure(wrong, rounds=1)


def test_the_summary_counts_each_kind_of_loss():
    outcomes = [
        Outcome("", 2, 1, 2),
        Outcome("", 2, 2, 1),
        Outcome("", 1, 4, 1, 23_000_000, 10_000_000),
        Outcome("", 1, 1, 4, 24_000_000, 10_000_000),
    ]
    assert "1 take over 1.25" in summarise(outcomes)
    assert "50.0% are within" in summarise(outcomes)
    assert "1 take over 1.5 times its temporaries" in summarise(outcomes)


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize("name", SURROUNDINGS)
def test_no_array_is_made_that_xla_would_stream(name, differentiated):
    sides = (surrounded(name, (8, side, side, 32), 64) for side in (256, 128, 64, 32, 16))
    program = next(own for own in sides if own.work <= 2**28)
    program = program.differentiated() if differentiated else program
    types = [jax.ShapeDtypeStruct(shape, "float32") for shape in program.shapes]

    def temporaries():
        compiled = jax.jit(partial(program.function, jax.lax)).lower(*types).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    with jg.enabled():
        enabled = temporaries()
    assert not Outcome("", 1, 1, 1, enabled, temporaries()).is_larger
