"""`python -m jax_gradops check` passes right kernels, and catches wrong or absent ones."""

import re

import jax
import jax.numpy as jnp
import pytest
from support.backends import using_backend

from jax_gradops.__main__ import main
from jax_gradops._backend import native
from jax_gradops._backend.backends import Cpu
from jax_gradops._commands import trial
from jax_gradops._commands.families import families


@pytest.fixture
def check(monkeypatch, capsys):
    """The exit status and the output."""
    monkeypatch.setattr(trial, "_MOST_CALLS", 1)

    def run(*names):
        monkeypatch.setattr("sys.argv", ["jax_gradops", "check", *names])
        try:
            status = main() or 0
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


def damaged(operation, damage):
    """Our kernels, with `damage` done to the result of one operation."""

    class Damaged(Cpu):
        def run(self, call, *operands):
            first, *others = super().run(call, *operands)
            return [damage(first) if call.spec.name == operation else first, *others]

    return using_backend("cpu", Damaged(native.cpu))


@pytest.mark.gpu
def test_every_family_is_right(check):
    status, text = check()
    assert status == 0, text
    is_cpu = jax.default_backend() == "cpu"
    for family in families().keys() - (set() if is_cpu else {"fusion"}):
        assert re.search(rf"^{family}( +right +[\d.]+ +[\d.]+){{2}} +\w", text, re.MULTILINE), text
    for part in ("jaxlib", "instruction set", "processor", "device", "system"):
        assert part in text
    if is_cpu:
        for family, kernel in {"dense": "dense", "winograd": "winograd", "fusion": "loop"}.items():
            assert re.search(rf"^{family} .* {kernel}", text, re.MULTILINE), text


DAMAGE = {
    "one element": ("conv_weight_grad", "gradient of w", lambda a: a.at[(0,) * a.ndim].multiply(2)),
    "a leak into blanks": ("conv_input_grad", "gradient of x", lambda a: a + 1e-12),
    "a NaN": ("conv_forward", "result", lambda a: a.at[(0,) * a.ndim].set(jnp.nan)),
}


@pytest.mark.parametrize(("operation", "array", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_a_wrong_kernel_is_caught(check, operation, array, damage):
    with damaged(operation, damage):
        status, text = check("winograd")
    assert status == 1
    assert text.count("WRONG") == text.count(f"the {array} is wrong") == text.count("is wrong") == 2


def test_a_fault_in_bfloat16_alone_is_caught(check):
    with damaged("pad", lambda a: a * 1.01 if a.dtype == jnp.bfloat16 else a):
        status, text = check("pad")
    assert status == 1
    assert re.search(r"^pad +right .* WRONG", text, re.MULTILINE)


def test_right_results_from_another_route_do_not_pass(check):
    class Bypassed(Cpu):
        def run(self, call, *operands):
            return jax.tree.leaves(call.spec.lax_route(call.options, *operands))

    with using_backend("cpu", Bypassed(native.cpu)):
        status, text = check("unpool")
    assert status == 1
    assert "our kernels did not run" in text


def test_it_says_when_there_are_no_kernels(check):
    with using_backend("cpu", None):
        status, text = check("pool")
    assert status == 0
    assert "not run: this build has no kernels for cpu" in text
    assert "0 right, 0 wrong, 1 not run" in text


def test_the_cuda_kernels(check, cuda):
    status, text = check("pad", "fusion")
    assert status == 0, text
    assert "1 right, 0 wrong, 1 not run" in text


def test_an_unknown_family(check):
    status, text = check("pools")
    assert status == 2
    assert "no family 'pools'; choose from dense" in text
